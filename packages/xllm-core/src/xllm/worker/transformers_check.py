"""The last check of a model that runs through Transformers: one step on the device.

It shows whether the swapped modules agree with the original, and what is still left to torch.
"""

from contextlib import ExitStack
from typing import Any, cast

import torch
from torch import Tensor, nn
from torch.utils._python_dispatch import TorchDispatchMode

from xllm.backend import StepInputs
from xllm.backend.active import Backend
from xllm.backend.graphs import GroupPlans
from xllm.config import EngineConfig
from xllm.console import log
from xllm.engine.stats import DeviceStats
from xllm.errors import ConfigError
from xllm.models.model import Model
from xllm.models.via_transformers.definition import Unsupported
from xllm.models.via_transformers.model import Original
from xllm.models.via_transformers.modules import Swapped
from xllm.models.via_transformers.survey import relative_error
from xllm.worker.selfcheck.attention import Steps, step_layouts
from xllm.worker.stream import CheckedStream

# Rounding adds up over the layers. The close comparison is the survey's, in float32.
_TOLERANCE = 0.2
_QUANTIZED_TOLERANCE = 0.7

_aten = torch.ops.aten
_EXACT_AND_CAPTURED = {
    *(_aten.add.Tensor, _aten.mul.Tensor, _aten.neg.default),
    *(_aten.cat.default, _aten.clone.default),
}
_EXACT_IN_HEAD = {*_EXACT_AND_CAPTURED, _aten.div.Tensor}  # no graph holds the head
_READS_ON_HOST = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}


def check_on_device(model: Model, original: Original, config: EngineConfig) -> None:
    """Refuse a model that differs from the original. Tell the backend and the log what is lost."""
    survey = original.survey
    has_head = original.definition.has_head
    backend = model.cache.backend
    stream = CheckedStream(backend.stream, DeviceStats())
    in_body = _TorchOps(cast(nn.Module, model), survey.tokens.numel(), _EXACT_AND_CAPTURED)
    in_head = _TorchOps(cast(nn.Module, model), survey.tokens.numel(), _EXACT_IN_HEAD)

    with original.definition.refusing(), stream.scope():
        step = _step(model, survey.tokens, stream, cast(int, config.block_size))
        with in_body:
            result = model(step).hidden
        with in_head:
            result = model.logits(result) if has_head else result

        error = relative_error(stream.fetch(result)[0], survey.expected)
        is_quantized = config.quantization or config.kv_cache_dtype == "int8"
        if not error < (_QUANTIZED_TOLERANCE if is_quantized else _TOLERANCE):
            raise Unsupported(
                f"on {backend.name} its results differ from the unmodified model's by {error:.0%}"
            )

    left_to_torch = sorted(in_body.names | in_head.names)
    lost = _give_up(backend, config, in_body, left_to_torch)
    if config.tp_size > 1 and not original.splits_heads:
        lost.append("splitting attention among ranks")
    log.info(
        "running through Transformers' own definition",
        model_type=original.definition.model_type,
        lost=[*lost, "fused RoPE", "images"],
        left_to_torch=left_to_torch,
    )


def _give_up(
    backend: Backend, config: EngineConfig, in_body: "_TorchOps", left_to_torch: list[str]
) -> list[str]:
    """Withdraw the promises that torch's ops do not keep, and name them."""
    lost = []
    if in_body.reads_on_host or (in_body.names and backend.capabilities.on_host):
        backend.uncapturable.add("transformers")
        lost.append("graphs")

    if left_to_torch and backend.batch_invariant:
        if config.batch_invariant:
            raise ConfigError(
                f"batch_invariant is set, but the model would run {', '.join(left_to_torch)} on "
                "torch, which does not promise it"
            )
        backend.batch_invariant = False
        lost += ["batch invariance", "speculation by default"]
    return lost


def _step(model: Model, tokens: Tensor, stream: CheckedStream, page_size: int) -> StepInputs:
    """These sequences as prompts, on a throw-away cache."""
    cache = model.cache
    sequences, length = tokens.shape
    steps = Steps([(length,) * sequences])
    pages, [layout] = step_layouts(steps, page_size)
    plans = [attention.plan(layout, None) for attention in cache.attentions]
    device = cache.backend.target.device
    return StepInputs(
        stream.to_device(tokens.flatten().int(), device),
        stream.to_device(torch.from_numpy(layout.positions), device),
        plans[0] if len(plans) == 1 else GroupPlans(tuple(plans)),
        cache.allocate(pages),
        layout.tokens,
    )


class _TorchOps(TorchDispatchMode):
    """Notes the torch ops outside the swapped modules, except the `harmless` ones on whole rows."""

    def __init__(self, model: nn.Module, rows: int, harmless: set[Any]) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.names: set[str] = set()
        self.reads_on_host = False
        self._swapped = [module for module in model.modules() if isinstance(module, Swapped)]
        self._rows = rows
        self._harmless = harmless
        self._is_in_swapped = False
        self._hooks = ExitStack()

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # or torch imports its compiler, which takes seconds

    def __enter__(self) -> Any:
        for module in self._swapped:
            self._hooks.enter_context(module.register_forward_pre_hook(self._cross))
            self._hooks.enter_context(module.register_forward_hook(self._cross))
        return super().__enter__()  # type: ignore[no-untyped-call]

    def __exit__(self, *details: Any) -> None:
        self._hooks.close()
        super().__exit__(*details)  # type: ignore[no-untyped-call]

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if self._is_in_swapped or func.is_view or func is _aten._unsafe_view.default:
            return result

        is_row_wise = func in self._harmless and result.shape[:1] == (self._rows,)
        if not (is_row_wise and result.is_floating_point()):
            self.names.add(func.overloadpacket.__name__)
        takes_integers = func is _aten.index.Tensor and not any(
            index is not None and index.dtype == torch.bool for index in args[1]
        )
        self.reads_on_host |= bool(_READS_ON_HOST & set(func.tags)) and not takes_integers
        return result

    def _cross(self, *_: Any) -> None:
        """Into a swapped module, or out of it. None holds another."""
        self._is_in_swapped = not self._is_in_swapped
