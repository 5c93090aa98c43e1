"""Collectives on a process group of torch.distributed."""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from xllm.backend.ops.linear import Embedding


class GroupCollectives:
    """The reference's `Collectives`: the group's own all-reduce and all-gather."""

    def __init__(self, group: Any) -> None:
        self.group = group

    def sum(self, x: Tensor) -> Tensor:
        x = x.contiguous()
        self.group.allreduce([x]).wait()
        return x

    def look_up(self, table: Embedding, tokens: Tensor, own: range) -> Tensor:
        indices = (tokens - own.start).clamp(0, len(own) - 1)
        is_own = indices + own.start == tokens
        return self.sum(table.lookup(indices) * is_own[:, None])

    def gather(self, x: Tensor, widths: list[int]) -> Tensor:
        padded = functional.pad(x, (0, max(widths) - x.shape[1])).contiguous()
        parts = [torch.empty_like(padded) for _ in widths]
        self.group.allgather([parts], [padded]).wait()
        trimmed = [part[:, :width] for part, width in zip(parts, widths, strict=True)]
        return torch.cat(trimmed, dim=1)
