"""Two passes on the host at load: one as xllm will run the model, and one of the unmodified model.

Both are in float32 whatever the engine's dtype, so that they can be held to agree closely.
"""

import inspect
from collections import defaultdict
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from transformers import DynamicCache, PreTrainedModel
from transformers.cache_utils import DynamicLayer, DynamicSlidingWindowLayer

from xllm.models.spec import CacheSpec
from xllm.models.via_transformers.attention import (
    SURVEYING,
    AttentionCall,
    Mask,
    attending,
    cache_spec,
    use_implementation,
    visible,
)
from xllm.models.via_transformers.definition import Unsupported
from xllm.models.via_transformers.recognition import is_experts, is_rotary
from xllm.models.via_transformers.routing import RouteWatcher

_SEQUENCES = 2
_TOKENS = 7
_TOLERANCE = 2e-4
_WIDENED_THROUGHOUT = (
    1 << 16
)  # elements; a parent may use a small weight without calling its module
_MIXERS = {nn.Conv1d: "convolution", nn.RNNBase: "recurrence"}


class SurveyedLayer(NamedTuple):
    """One call of the attention interface in a forward pass."""

    path: str
    """Of the module that makes it."""
    spec: CacheSpec
    sinks: Tensor | None


class Survey(NamedTuple):
    """What a model does in a forward pass. Modules are known by their paths."""

    layers: list[SurveyedLayer]
    called: set[str]
    rotary_calls: dict[str, list[dict[str, Any]]]
    """For each rotary embedding, the arguments of each call by name."""
    chosen_experts: dict[str, int]
    """For each module of experts, how many of them a token uses."""
    routers: dict[str, str]
    """For modules of experts, the router whose results nothing else computes with."""
    body: str
    """The submodel that turns tokens into hidden states."""
    body_output: type
    hidden_size: int
    tokens: Tensor
    """`[sequences, length]`."""
    expected: Tensor
    """The unmodified model's logits for each of those, or its hidden states if it has no head."""


def survey(model: Any, max_context: int, *, has_head: bool) -> Survey:
    """Raises `Unsupported` unless the model gives the same results in the way that xllm runs it."""
    vocab_size = model.config.get_text_config().vocab_size
    shape = (_SEQUENCES, min(_TOKENS, max_context))
    tokens = torch.randint(vocab_size, shape, generator=torch.Generator().manual_seed(0))
    surveyor = _Surveyor(model, tokens, max_context)

    with torch.no_grad(), _in_float32(model):
        use_implementation(model, SURVEYING)
        logits = surveyor.run()
        body = model.get_submodule(surveyor.body)
        hidden = surveyor.body_output.last_hidden_state

        use_implementation(model, "eager")
        unmodified = (model if has_head else body)(input_ids=tokens, use_cache=False)

    if has_head and logits.shape[1:] != (1, vocab_size):
        raise Unsupported("it does not give one logit for each token of its vocabulary")
    expected = (unmodified.logits if has_head else unmodified.last_hidden_state).flatten(0, 1)
    error = relative_error((logits if has_head else hidden)[:, 0], expected)
    if not error < _TOLERANCE:
        raise Unsupported(
            f"token by token its results differ from the unmodified model's by {error:.2%}, "
            "so it mixes tokens or counts positions in a way of its own"
        )

    return Survey(
        layers=surveyor.layers,
        called=surveyor.called,
        rotary_calls=surveyor.rotary_calls,
        chosen_experts=surveyor.chosen_experts,
        routers=surveyor.routers,
        body=surveyor.body,
        body_output=type(surveyor.body_output),
        hidden_size=hidden.shape[-1],
        tokens=tokens,
        expected=expected,
    )


def relative_error(got: Tensor, expected: Tensor) -> float:
    """The mean over the rows, of the error beside the spread of the expected values."""
    return float(((got.float() - expected).std(-1) / expected.std(-1)).mean())


class _Surveyor:
    """Runs a batch with each token as an entry of its own, and notes what the model does."""

    def __init__(self, model: Any, tokens: Tensor, max_context: int) -> None:
        self._model = model
        self._max_context = max_context
        self._paths = {module: path for path, module in model.named_modules()}
        self._tokens = tokens.reshape(-1, 1)
        self._sequences, self._positions = torch.unravel_index(
            torch.arange(tokens.numel())[:, None], tokens.shape
        )

        self.layers: list[SurveyedLayer] = []
        self.called: set[str] = set()
        self.rotary_calls: dict[str, list[dict[str, Any]]] = defaultdict(list)
        self.chosen_experts: dict[str, int] = {}
        self.routers: dict[str, str] = {}
        self.body = ""
        self.body_output: Any = None

    def run(self) -> Any:
        """The logits."""
        model = self._model
        cache = _WatchedCache(model.config, self.layers)
        takes_cache = "cache" in inspect.signature(model.forward).parameters
        given_cache = {"cache" if takes_cache else "past_key_values": cache}

        watcher = RouteWatcher(model)
        with ExitStack() as hooks, attending(self._attend), watcher.watching():
            for module in self._paths:
                hooks.enter_context(module.register_forward_pre_hook(self._enter, with_kwargs=True))
                hooks.enter_context(module.register_forward_hook(self._leave))
            try:
                output = model(input_ids=self._tokens, position_ids=self._positions, **given_cache)
            except (AttributeError, TypeError) as error:
                if repr(Mask.__name__) in str(error):
                    raise Unsupported("it changes its attention mask") from None
                raise

        if not self.layers:
            raise Unsupported("it has no layer that goes through the attention interface")
        if not self.body:
            raise Unsupported("its head cannot be run apart from its layers")
        for layer in cache.layers:
            if type(layer) not in (DynamicLayer, DynamicSlidingWindowLayer):
                raise Unsupported(f"it keeps a {type(layer).__name__} between steps")

        paths = self._paths
        self.routers = {paths[each]: paths[router] for each, router in watcher.routers().items()}
        return output.logits

    def _enter(self, module: nn.Module, args: Any, kwargs: Any) -> None:
        path = self._paths[module]
        self.called.add(path)
        for child in module.children():
            for kind, name in _MIXERS.items():
                if isinstance(child, kind):
                    raise Unsupported(f"{self._paths[child]} is a {name}")

        if not self.body and isinstance(module, PreTrainedModel):
            self.body = path
        if is_rotary(module):
            arguments = inspect.signature(module.forward).bind(*args, **kwargs).arguments
            self.rotary_calls[path].append(arguments)
        if is_experts(module):
            routes = [*args, *kwargs.values()][1]
            self.chosen_experts[path] = routes.shape[-1]

    def _leave(self, module: nn.Module, args: Any, output: Any) -> None:
        if self.body and self._paths[module] == self.body:
            self.body_output = output

    def _attend(self, call: AttentionCall) -> Tensor:
        """What paged attention will compute, from the spec alone."""
        spec = cache_spec(call, self._max_context)
        sinks = call.options.get("s_aux")
        sinks = None if sinks is None else sinks.detach().flatten().clone()
        self.layers.append(SurveyedLayer(self._paths[call.module], spec, sinks))

        group = spec.heads // spec.kv_heads
        keys = call.key[:, :, 0].repeat_interleave(group, dim=1)
        values = call.value[:, :, 0].repeat_interleave(group, dim=1)
        scores = torch.einsum("qhd,khd->hqk", call.query[:, :, 0], keys) * spec.scale
        if spec.soft_cap:
            scores = spec.soft_cap * torch.tanh(scores / spec.soft_cap)

        seen = visible(self._positions, self._positions.T, spec.window, chunked=spec.chunked)
        scores = scores.where(seen & (self._sequences == self._sequences.T), -torch.inf)
        total = scores.logsumexp(-1, keepdim=True)
        if sinks is not None:
            total = total.logaddexp(sinks[:, None, None])
        return torch.einsum("hqk,khd->qhd", (scores - total).exp(), values)[:, None].contiguous()


class _WatchedCache(DynamicCache):  # type: ignore[misc]
    """Refuses a layer that takes its positions from the cache, which a short batch may not show."""

    def __init__(self, config: Any, layers: list[SurveyedLayer]) -> None:
        super().__init__(config=config)
        self._surveyed = layers

    def get_seq_length(self, *args: Any, **kwargs: Any) -> Any:
        if self._surveyed:
            raise Unsupported("its layers count positions by the length of the cache")
        return super().get_seq_length(*args, **kwargs)


@contextmanager
def _in_float32(model: nn.Module) -> Iterator[None]:
    """A large weight is widened only while its module runs, so memory does not double."""
    narrow = {
        tensor: tensor.data
        for tensor in (*model.parameters(), *model.buffers())
        if tensor.dtype in (torch.float16, torch.bfloat16)
    }

    def widen(tensors: list[Tensor], *_: Any) -> None:
        for tensor in tensors:
            tensor.data = narrow[tensor].float()

    def restore(tensors: list[Tensor], *_: Any) -> None:
        for tensor in tensors:
            tensor.data = narrow[tensor]

    with ExitStack() as undo:
        undo.callback(restore, list(narrow))
        widen([tensor for tensor in narrow if tensor.numel() <= _WIDENED_THROUGHOUT])
        for module in model.modules():
            own = (*module.parameters(recurse=False), *module.buffers(recurse=False))
            if large := [each for each in own if each in narrow and each.dtype != torch.float32]:
                undo.enter_context(module.register_forward_pre_hook(partial(widen, large)))
                undo.enter_context(module.register_forward_hook(partial(restore, large)))
        yield
