"""What xllm registers with Transformers' attention interface, and what it reads from its calls."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from transformers import AttentionInterface, AttentionMaskInterface, PreTrainedConfig

from xllm.models.spec import CacheSpec
from xllm.models.via_transformers.definition import Unsupported

SERVING = "xllm"
"""The implementation for which Transformers makes no masks."""
SURVEYING = "xllm_survey"
"""The one whose masks are a `Mask`."""

_UNDERSTOOD = {"scaling", "softcap", "s_aux"}
_WITHOUT_EFFECT = {
    # Eager attention goes by its mask and not by these.
    *("sliding_window", "is_causal"),
    *("dropout", "position_ids", "use_cache", "return_dict", "logits_to_keep"),
}


class AttentionCall(NamedTuple):
    """One call of the interface. Queries, keys and values are `[rows, heads, 1, size]`."""

    module: nn.Module
    query: Tensor
    key: Tensor
    value: Tensor
    mask: Any
    options: dict[str, Any]


class Mask(NamedTuple):
    """The rule by which Transformers would fill a mask."""

    allows: Callable[[Tensor, Tensor, Tensor, Tensor], Tensor]
    """From the indices of the batch entry, the head, the query and the key."""
    local_size: int | None


Attend = Callable[[AttentionCall], Tensor]
"""Returns `[rows, 1, heads, size]`."""

_attend: ContextVar[Attend] = ContextVar("attend")


@contextmanager
def attending(attend: Attend) -> Iterator[None]:
    """Meanwhile this thread's calls of the interface go to `attend`."""
    token = _attend.set(attend)
    try:
        yield
    finally:
        _attend.reset(token)


def use_implementation(model: nn.Module, name: str) -> None:
    """Some submodels have their own copy of the config."""
    for module in model.modules():
        config = getattr(module, "config", None)
        if isinstance(config, PreTrainedConfig):
            config._attn_implementation = name


def cache_spec(call: AttentionCall, max_context: int) -> CacheSpec:
    """The paged attention that does what a surveyed call asks for."""
    for name, option in call.options.items():
        is_set = option is not None and option is not False
        if is_set and name not in _UNDERSTOOD | _WITHOUT_EFFECT:
            raise Unsupported(f"its attention takes the argument {name}")
    if not isinstance(call.mask, Mask):
        raise Unsupported("its attention has no causal mask, or a mask or bias of its own")
    if call.query.ndim != 4 or call.query.shape[2] != 1 or call.key.shape[2] != 1:
        raise Unsupported("its attention has queries or keys besides those of the tokens")

    key_size = call.key.shape[-1]
    value_size = call.value.shape[-1]
    window, chunked = _window_of(call.mask, max_context)
    return CacheSpec(
        heads=call.query.shape[1],
        kv_heads=call.key.shape[1],
        head_size=max(key_size, value_size),
        scale=float(call.options.get("scaling") or key_size**-0.5),
        soft_cap=call.options.get("softcap"),
        window=window,
        chunked=chunked,
        sinks=call.options.get("s_aux") is not None,
    )


def visible(queries: Tensor, keys: Tensor, window: int | None, *, chunked: bool) -> Tensor:
    """Whether paged attention lets a query at each position see a key at each position."""
    if window is None:
        return keys <= queries
    first = queries // window * window if chunked else queries - window + 1
    return (first <= keys) & (keys <= queries)


def _window_of(mask: Mask, max_context: int) -> tuple[int | None, bool]:
    """The window, and whether it is chunked. The rule is tried on either side of its edges."""
    window = mask.local_size
    edge = window or max_context // 2
    tried = [0, 1, edge - 1, edge, edge + 1, 2 * edge + 1, max_context - 1]
    queries = torch.tensor(tried).clamp(0, max_context - 1)[:, None]
    keys = torch.arange(max_context)[None]

    first = torch.zeros(1, 1, dtype=torch.long)
    allowed = mask.allows(first, first, queries, keys)
    for chunked in (False, True):
        if (allowed == visible(queries, keys, window, chunked=chunked)).all():
            return window, chunked
    raise Unsupported("its attention mask is not causal, a sliding window or chunks")


def _attention(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Any = None,
    **options: Any,
) -> tuple[Tensor, None]:
    return _attend.get()(AttentionCall(module, query, key, value, attention_mask, options)), None


def _mask(*, mask_function: Any, local_size: int | None = None, **_: Any) -> Mask:
    return Mask(mask_function, local_size)


AttentionInterface.register(SERVING, _attention)
AttentionInterface.register(SURVEYING, _attention)
AttentionMaskInterface.register(SURVEYING, _mask)
