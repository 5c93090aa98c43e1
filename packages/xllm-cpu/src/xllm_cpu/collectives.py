"""Exchanges between ranks. Each sends its part to every other, and all add up in order of rank.

So a sum's bits do not depend on the batch, as those of a ring would. It is also half the latency of gloo's all-reduce.
"""

from functools import partial, reduce
from typing import Any

import torch
from torch import Tensor

from xllm.backend import Embedding
from xllm.backend.accelerator import GroupCollectives
from xllm_cpu.kernels.elementwise import scale_add
from xllm_cpu.kernels.linear import Projection
from xllm_cpu.launcher import Launcher
from xllm_cpu.memory import floats_at


class DirectCollectives(GroupCollectives):
    def __init__(self, launch: Launcher, group: Any) -> None:
        super().__init__(group)
        self._launch, self._rank = launch, group.rank()

    def sum(self, x: Tensor) -> Tensor:
        parts = self._exchange(x, [x.shape[1]] * self.group.size())
        return reduce(lambda total, part: scale_add(self._launch, total, total, y=part), parts)

    def look_up(self, table: Embedding, tokens: Tensor, own: range) -> Tensor:
        if not isinstance(table, Projection):
            return super().look_up(table, tokens, own)
        return self.sum(table.lookup(tokens, own.start))

    def gather(self, x: Tensor, widths: list[int]) -> Tensor:
        out = torch.empty(len(x), sum(widths), dtype=torch.float32)
        for target, part in zip(
            out.split_with_sizes(widths, dim=1), self._exchange(x, widths), strict=True
        ):
            scale_add(self._launch, target, part)
        return out

    def _exchange(self, x: Tensor, widths: list[int]) -> list[Tensor]:
        parts = [torch.empty(len(x), width, dtype=torch.float32) for width in widths]
        if x.is_contiguous():
            parts[self._rank] = x
        else:
            scale_add(self._launch, parts[self._rank], x)
        self._launch.between(
            partial(self._swap, [(part.data_ptr(), part.shape[1]) for part in parts]), len(x)
        )
        return parts

    def _swap(self, parts: list[tuple[int, int]], rows: int) -> None:
        tensors, group = [floats_at(address, rows * width) for address, width in parts], self.group
        others = [rank for rank in range(len(parts)) if rank != self._rank]
        works = [group.recv([tensors[rank]], rank, 0) for rank in others]
        for work in [*(group.send([tensors[self._rank]], rank, 0) for rank in others), *works]:
            work.wait()
