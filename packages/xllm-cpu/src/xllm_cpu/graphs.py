"""Graph capture: record a step's launches as a tape, and replay that in one native call."""

import math
import weakref
from collections import defaultdict
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from itertools import groupby
from typing import Any

import numpy as np
import torch
from attrs import frozen
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

from xllm.backend import (
    BatchLayout,
    Bucket,
    CaptureError,
    Linear,
    StepFunction,
    StepInputs,
    StepOutputs,
)
from xllm.backend.accelerator import power_above
from xllm_cpu.kernels.elementwise import scale_add
from xllm_cpu.launcher import HostCall, Launcher
from xllm_cpu.memory import reserve
from xllm_cpu.pool import ROWS
from xllm_cpu.torch_ops import TorchOps

_aten = torch.ops.aten

_LEAST_BUCKET = 16
"""One capture then serves a lone stream with any number of draft tokens."""
_MOST_HEAD_ROWS = 64

# Steps' blocks are reserved larger than needed, so that buckets share them.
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
        self._blocks = _Blocks(_LEAST_BLOCK_ROWS, _HEADROOM)

        # Only some captures need this kernel, and a request should not wait for it to compile.
        row = torch.zeros(1, 1, dtype=torch.float32)
        scale_add(launch, row, row)

    def bucket(self, layout: BatchLayout) -> Bucket:
        return Bucket(power_above(layout.tokens, least=_LEAST_BUCKET), runs_padding=False)

    def capture(self, step: StepFunction, inputs: StepInputs, bucket: Bucket) -> StepFunction:
        tape = _record(self._launch, self._blocks, lambda: step(inputs).hidden, bucket.tokens)
        return lambda inputs: StepOutputs(tape.replay(inputs.live), inputs.caches)

    def head_graph(self, head: Linear) -> Linear:
        return _HeadGraph(self._launch, head)


class _Blocks:
    """Memory for the activations of graphs, of which only one runs at a time."""

    def __init__(self, least_rows: int = 0, headroom: int = 1) -> None:
        self._least_rows = least_rows
        self._headroom = headroom
        self._by_row_bytes: dict[int, list[Tensor]] = defaultdict(list)

    def find(self, size: int, row_bytes: int, in_use: set[int]) -> Tensor:
        """A block of at least `size` bytes, whose `id` is not in use."""
        blocks = self._by_row_bytes[row_bytes]
        for block in blocks:
            if len(block) >= size and id(block) not in in_use:
                return block

        block = reserve(max(self._headroom * size, self._least_rows * row_bytes))
        blocks.append(block)
        return block


@frozen(eq=False)
class _Tape:
    """Recorded work. Its stages are arrays of launches, and the host's calls between them."""

    stages: list[HostCall]
    result: Tensor
    owners: object
    """What keeps the memory alive, since launches hold bare addresses."""

    def replay(self, live_rows: int) -> Tensor:
        for stage in self.stages:
            stage(live_rows)
        return self.result


def _record(launch: Launcher, blocks: _Blocks, work: Callable[[], Tensor], rows: int) -> _Tape:
    """`work` is on so many rows, and must refer to all the tensors that it reads."""
    with launch.record() as recording, _CaptureMode(launch, blocks):
        result = work()

    stages: list[Any] = []
    for on_host, entries in groupby(recording, callable):
        if on_host:
            stages += entries
            continue
        launches = np.array(list(entries), np.int64)
        # Every launch has a whole number of rows for each token.
        rows_per_token, left_over = np.divmod(launches[:, ROWS], rows)
        if left_over.any():
            raise CaptureError("a launch has rows that are not those of the tokens")
        launches[:, ROWS] = -rows_per_token
        stages.append(partial(launch.run, launches))
    return _Tape(stages, result, owners=(work, blocks))


class _HeadGraph:
    """An output head that is captured on its first call, unless no tape can hold it.

    It has memory of its own, so a step's hidden states outlast it.
    """

    def __init__(self, launch: Launcher, head: Linear) -> None:
        self._launch = launch
        self._head = head
        self._is_tried = False
        self._by_rows: dict[int, Linear] = {}

    def __call__(self, hidden: Tensor) -> Tensor:
        if not self._is_tried:
            self._is_tried = True
            with suppress(Exception):  # a fault of the head's own shows when it runs eagerly
                self._capture(hidden.new_zeros(_MOST_HEAD_ROWS, hidden.shape[1]))
        return self._by_rows.get(hidden.shape[0], self._head)(hidden)

    def _capture(self, buffer: Tensor) -> None:
        tape = _record(self._launch, _Blocks(), partial(self._head, buffer), len(buffer))
        for rows in range(1, len(buffer) + 1):
            self._by_rows[rows] = partial(_replay_head, tape, buffer[:rows], tape.result[:rows])


def _replay_head(tape: _Tape, buffer: Tensor, logits: Tensor, hidden: Tensor) -> Tensor:
    buffer.copy_(hidden)
    tape.replay(hidden.shape[0])
    return logits


class _CaptureMode(TorchDispatchMode):
    """The dispatch mode that a step is captured under.

    It serves allocations from shared blocks, turns a few torch ops into launches,
    and refuses the others, which no tape would hold.
    """

    def __init__(self, launch: Launcher, blocks: _Blocks) -> None:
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
        block = self._blocks.find(size, row_bytes, self._in_use)

        lease = block.numpy()[:size]  # lives as long as any view of the result
        self._in_use.add(id(block))
        weakref.finalize(lease, self._in_use.discard, id(block))
        return torch.from_numpy(lease).view(dtype).view(*shape)


def _as_view(func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """The op's result, unless it made a copy: `reshape` and `to` count as views, and yet may."""
    result = func(*args, **kwargs)
    view = result if isinstance(result, Tensor) else result[0]
    shares_memory = view.untyped_storage().data_ptr() == args[0].untyped_storage().data_ptr()
    return result if shares_memory else None
