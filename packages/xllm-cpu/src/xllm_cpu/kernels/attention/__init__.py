"""Paged attention.

`paged` has the op, `cache` the KV layout, `plan` the tasks, and `flash` the kernel. `sparse` has
the op of sparse attention, `indexer` the kernels that choose its keys, and `gather` the rest.
"""

from xllm_cpu.kernels.attention.paged import PagedAttention
from xllm_cpu.kernels.attention.sparse import PagedSparseAttention

__all__ = ["PagedAttention", "PagedSparseAttention"]
