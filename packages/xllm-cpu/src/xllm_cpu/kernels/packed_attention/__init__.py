"""Packed attention: the op. `block` rounds keys and values, and `flash` is the kernel."""

import torch
from torch import Tensor
from torch.nn import functional

from xllm.backend import ceil_div
from xllm.backend.ops.packed_attention import PackedAttentionSpec
from xllm_cpu.kernels.packed_attention.block import BLOCK
from xllm_cpu.kernels.packed_attention.flash import Batch, Scoring, attend
from xllm_cpu.kernels.packed_attention.workspace import MOST_QUERIES, Scratch
from xllm_cpu.launcher import ALL_ROWS, Launcher

_LEAST_QUERIES = 96
_TASKS_PER_THREAD = 6
_NO_BIAS = torch.zeros(1, 1, dtype=torch.float32)  # never read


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
            scale=float(spec.scale),
            window=ALL_ROWS if spec.window is None else spec.window,
            bias=_NO_BIAS if bias is None else functional.pad(bias, (BLOCK, BLOCK), "replicate"),
            bias_columns=0 if bias is None else bias.shape[1],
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
        return max(ceil_div(rows, parts), _LEAST_QUERIES)
