"""Collectives on a process group of torch.distributed."""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from xllm.backend.ops import Embedding


class GroupCollectives:
    def __init__(self, group: Any) -> None:
        self.group = group

    def sum(self, x: Tensor) -> Tensor:
        self.group.allreduce([x := x.contiguous()]).wait()
        return x

    def look_up(self, table: Embedding, tokens: Tensor, own: range) -> Tensor:
        places = (tokens - own.start).clamp(0, len(own) - 1)
        return self.sum(table.lookup(places) * (places + own.start == tokens)[:, None])

    def gather(self, x: Tensor, widths: list[int]) -> Tensor:
        padded = functional.pad(x, (0, max(widths) - x.shape[1])).contiguous()
        parts = [torch.empty_like(padded) for _ in widths]
        self.group.allgather([parts], [padded]).wait()
        return torch.cat(
            [part[:, :width] for part, width in zip(parts, widths, strict=True)], dim=1
        )
