"""Graph capture: record a step's launches as a tape, and replay that in one native call. Collectives split it."""

import math
import weakref
from collections import defaultdict
from functools import partial
from itertools import groupby
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from xllm.backend import BatchLayout, Bucket, CaptureError, StepFunction, StepInputs, StepOutputs
from xllm.backend.accelerator import power_above
from xllm_cpu.kernels.elementwise import scale_add
from xllm_cpu.launcher import Launcher
from xllm_cpu.memory import reserve
from xllm_cpu.pool import ROWS

_aten = torch.ops.aten
_BLOCK_ROWS, _HEADROOM = (
    2048,
    8,
)  # blocks are reserved larger than needed, so that buckets share them


class TapeGraphs:
    """Buckets are powers of two. Padding is free: a replay runs each launch over the live rows only."""

    def __init__(self, launcher: Launcher) -> None:
        self._launcher = launcher
        self._blocks: dict[int, list[Tensor]] = defaultdict(list)

    def bucket(self, layout: BatchLayout) -> Bucket:
        return Bucket(power_above(layout.tokens))

    def capture(self, step: StepFunction, inputs: StepInputs, bucket: Bucket) -> StepFunction:
        recording = self._launcher.recording = []
        try:
            with _Capturing(self._launcher, self._blocks):
                hidden = step(inputs).hidden
        finally:
            self._launcher.recording = None
        stages: list[Any] = []
        for is_interlude, entries in groupby(recording, callable):
            if is_interlude:
                stages += entries
                continue
            tape = np.array(list(entries), np.int64)
            tape[
                :, ROWS
            ] //= -bucket.tokens  # every launch of a step has a whole number of rows for each token
            stages.append(partial(self._launcher.pool.run, tape))
        owners = step, inputs, self._blocks

        def replay(
            inputs: StepInputs, _owners: object = owners
        ) -> StepOutputs:  # the tape holds bare addresses
            for stage in stages:
                stage(inputs.live)
            return StepOutputs(hidden, inputs.caches)

        return replay


class _Capturing(TorchDispatchMode):
    """Serves allocations from blocks that all graphs share, turns a few torch ops into launches, and
    refuses the others, which no tape would hold."""

    def __init__(self, launch: Launcher, blocks: dict[int, list[Tensor]]) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._launch, self._blocks = launch, blocks
        self._taken: set[int] = set()

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # or torch imports its compiler, which takes seconds

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func is _aten.empty.memory_format:
            return self._allocate(args[0], kwargs.get("dtype") or torch.float32)
        if (
            func.is_view or func is _aten._unsafe_view.default
        ):  # `reshape` and `to` count as views, and yet may copy
            result = func(*args, **kwargs)
            view = result if isinstance(result, Tensor) else result[0]
            if view.untyped_storage().data_ptr() == args[0].untyped_storage().data_ptr():
                return result
        elif (result := self._as_launches(func, *args, **kwargs)) is not None:
            return result
        raise CaptureError(f"{func} is not a kernel of the CPU backend")

    def _as_launches(self, func: Any, *args: Any, **kwargs: Any) -> Tensor | None:
        tensors = [each for each in tree_leaves(args) if isinstance(each, Tensor)]
        if kwargs.keys() - {"memory_format"} or not all(
            x.dtype == torch.float32 and x.ndim in (2, 3) for x in tensors
        ):
            return None
        if func is _aten.cat.default and args[1:] == (-1,):
            widths = [x.shape[-1] for x in tensors]
            out = self._allocate([*tensors[0].shape[:-1], sum(widths)], torch.float32)
            for part, x in zip(out.split_with_sizes(widths, dim=-1), tensors, strict=True):
                scale_add(self._launch, part, x)
            return out
        if func is _aten.clone.default or (func is _aten.mul.Tensor and len(tensors) == 1):
            return scale_add(self._launch, self._allocate(args[0].shape, torch.float32), *args)
        if func is _aten.add.Tensor and len(tensors) == 2 and args[0].shape == args[1].shape:
            return scale_add(
                self._launch, self._allocate(args[0].shape, torch.float32), args[0], y=args[1]
            )
        return None

    def _allocate(self, shape: list[int], dtype: torch.dtype) -> Tensor:
        row_size = math.prod(shape[1:]) * dtype.itemsize
        size, blocks = shape[0] * row_size, self._blocks[row_size]
        block = next(
            (each for each in blocks if len(each) >= size and id(each) not in self._taken), None
        )
        if block is None:
            blocks.append(block := reserve(max(_HEADROOM * size, _BLOCK_ROWS * row_size)))
        lease = block.numpy()[:size]  # lives as long as any view of the result
        self._taken.add(id(block))
        weakref.finalize(lease, self._taken.discard, id(block))
        return torch.from_numpy(lease).view(dtype).view(shape)
