"""Packed attention: the op. `flash` is the kernel, made of `block` and `panel`."""

import torch
from torch import Tensor

from xllm.backend import ceil_div
from xllm.backend.ops.packed_attention import PackedAttentionSpec
from xllm_cpu.kernels.attention.softmax import LOG2_E
from xllm_cpu.kernels.packed_attention.flash import Batch, Scoring, attend
from xllm_cpu.kernels.packed_attention.panel import Bias
from xllm_cpu.kernels.packed_attention.workspace import MOST_QUERIES, Scratch
from xllm_cpu.launcher import ALL_ROWS, Launcher
from xllm_cpu.machine import WIDTH

_LEAST_QUERIES = 96
_TASKS_PER_THREAD = 6
_NO_BIAS = Bias(torch.zeros(1, 1, dtype=torch.float32), farthest=-1)


def _bias_by_distance(spec: PackedAttentionSpec, bias: Tensor | None) -> Bias:
    """One table for the relative bias and for the window, beyond which it is minus infinity."""
    if bias is None and spec.window is None:
        return _NO_BIAS
    if bias is None:
        bias = torch.zeros(spec.heads, 1, dtype=torch.float32)

    given = bias.shape[1] // 2
    farthest = given if spec.window is None else spec.window + 1
    center = farthest + WIDTH
    distances = torch.arange(-center, center + 1)
    table = bias[:, given - distances.clamp(-given, given)].contiguous() * LOG2_E
    if spec.window is not None:
        table[:, distances.abs() > spec.window] = -torch.inf
    return Bias(table[:, center:], farthest)


class PackedAttention:
    """One launch, whose tasks each take some rows of one head."""

    def __init__(
        self, launch: Launcher, scratch: Scratch, spec: PackedAttentionSpec, bias: Tensor | None
    ) -> None:
        self._launch = launch
        self._scratch = scratch
        self._spec = spec
        self._scoring = Scoring(
            head_size=spec.head_size,
            heads_per_kv_head=spec.heads // spec.kv_heads,
            scale=spec.scale * LOG2_E,
            window=ALL_ROWS if spec.window is None else spec.window,
            bias=_bias_by_distance(spec, bias),
        )

    def __call__(
        self, q: Tensor, k: Tensor, v: Tensor, starts: Tensor, longest: int, first_query: int = 0
    ) -> Tensor:
        out = torch.empty(q.shape, dtype=torch.float32)
        self._launch(
            attend,
            out,
            Batch(q, k, v, starts, len(starts) - 1, first_query),
            self._scoring,
            self._scratch,
            rows=len(q),
            rows_per_task=self._queries_per_task(len(q)),
            columns=self._spec.heads,
        )
        return out

    def _queries_per_task(self, rows: int) -> int:
        """Each task rounds the keys anew, so tasks are as long as keeps all threads busy."""
        for_threads = ceil_div(_TASKS_PER_THREAD * self._launch.threads, self._spec.heads)
        parts = max(for_threads, ceil_div(rows, MOST_QUERIES))
        return max(ceil_div(rows, parts * WIDTH) * WIDTH, _LEAST_QUERIES)
