"""Graph capture: record a step's launches as a tape, and replay that in one native call."""

import math
import weakref
from collections import defaultdict
from collections.abc import Sequence
from functools import partial
from itertools import groupby
from typing import Any

import numpy as np
import torch
from attrs import frozen
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

from xllm.backend import BatchLayout, Bucket, CaptureError, StepFunction, StepInputs, StepOutputs
from xllm.backend.accelerator import power_above
from xllm_cpu.kernels.elementwise import scale_add
from xllm_cpu.launcher import HostCall, Launcher, Recording
from xllm_cpu.memory import reserve
from xllm_cpu.pool import ROWS
from xllm_cpu.torch_ops import TorchOps

_aten = torch.ops.aten

# Blocks are reserved larger than needed, so that buckets share them.
_LEAST_BLOCK_ROWS = 2048
_HEADROOM = 8


class TapeGraphs:
    """Graphs as tapes of launches, in buckets that are powers of two.

    Padding is free: a replay runs each launch over the live rows only.
    """

    takes_named_inputs = True
    takes_encoders = True

    def __init__(self, launch: Launcher) -> None:
        self._launch = launch
        self._blocks: dict[int, list[Tensor]] = defaultdict(list)
        """The memory of all graphs' activations, by the bytes in a row."""

        # Only some captures need this kernel, and a request should not wait for it to compile.
        row = torch.zeros(1, 1, dtype=torch.float32)
        scale_add(launch, row, row)

    def bucket(self, layout: BatchLayout) -> Bucket:
        return Bucket(power_above(layout.tokens))

    def capture(self, step: StepFunction, inputs: StepInputs, bucket: Bucket) -> StepFunction:
        with self._launch.record() as recording, _CaptureMode(self._launch, self._blocks):
            hidden = step(inputs).hidden

        stages = self._stages(recording, bucket)
        return _Graph(stages, hidden, owners=(step, inputs, self._blocks))

    def _stages(self, recording: Recording, bucket: Bucket) -> list[HostCall]:
        """The recording as tapes, with the host's calls (the collectives) between them."""
        stages: list[Any] = []
        for on_host, entries in groupby(recording, callable):
            if on_host:
                stages += entries
                continue
            tape = np.array(list(entries), np.int64)
            # Every launch of a step has a whole number of rows for each token.
            rows_per_token, left_over = np.divmod(tape[:, ROWS], bucket.tokens)
            if left_over.any():
                raise CaptureError("a launch has rows that are not those of the tokens")
            tape[:, ROWS] = -rows_per_token
            stages.append(partial(self._launch.run, tape))
        return stages


@frozen(eq=False)
class _Graph:
    """A captured step. Calling it replays it."""

    stages: list[HostCall]
    hidden: Tensor
    owners: object
    """What keeps the memory alive, since a tape holds bare addresses."""

    def __call__(self, inputs: StepInputs) -> StepOutputs:
        for stage in self.stages:
            stage(inputs.live)
        return StepOutputs(self.hidden, inputs.caches)


class _CaptureMode(TorchDispatchMode):
    """The dispatch mode that a step is captured under.

    It serves allocations from blocks that all graphs share, turns a few torch ops into launches,
    and refuses the others, which no tape would hold.
    """

    def __init__(self, launch: Launcher, blocks: dict[int, list[Tensor]]) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._as_launches = TorchOps(launch, self._allocate)
        self._blocks = blocks
        self._in_use: set[int] = set()

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # or torch imports its compiler, which takes seconds

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func is _aten.empty.memory_format:
            return self._allocate(args[0], kwargs.get("dtype") or torch.float32)

        if func.is_view or func is _aten._unsafe_view.default:
            result = _as_view(func, args, kwargs)
        else:
            result = self._as_launches(func, args, kwargs)
        if result is None:
            raise CaptureError(f"{func} is not a kernel of the CPU backend")
        return result

    def _allocate(self, shape: Sequence[int], dtype: torch.dtype = torch.float32) -> Tensor:
        row_bytes = math.prod(shape[1:]) * dtype.itemsize
        size = shape[0] * row_bytes
        block = self._free_block(size, row_bytes)

        lease = block.numpy()[:size]  # lives as long as any view of the result
        self._in_use.add(id(block))
        weakref.finalize(lease, self._in_use.discard, id(block))
        return torch.from_numpy(lease).view(dtype).view(*shape)

    def _free_block(self, size: int, row_bytes: int) -> Tensor:
        blocks = self._blocks[row_bytes]
        for block in blocks:
            if len(block) >= size and id(block) not in self._in_use:
                return block

        block = reserve(max(_HEADROOM * size, _LEAST_BLOCK_ROWS * row_bytes))
        blocks.append(block)
        return block


def _as_view(func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """The op's result, unless it made a copy: `reshape` and `to` count as views, and yet may."""
    result = func(*args, **kwargs)
    view = result if isinstance(result, Tensor) else result[0]
    shares_memory = view.untyped_storage().data_ptr() == args[0].untyped_storage().data_ptr()
    return result if shares_memory else None
