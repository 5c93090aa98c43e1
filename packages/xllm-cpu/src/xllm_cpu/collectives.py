"""All-reduce and all-gather between ranks: through shared memory, or else by direct sends.

Each rank gets every other's part, and all add in order of rank. So a sum has the same bits either
way, and they do not depend on the batch, as those of a ring would.
"""

from functools import partial
from typing import Any

import torch
from torch import Tensor

from xllm.backend import Embedding
from xllm.backend.accelerator import GroupCollectives
from xllm_cpu.kernels.blocks import BlockProduct
from xllm_cpu.kernels.elementwise import scale_add
from xllm_cpu.kernels.exchange import Exchange
from xllm_cpu.kernels.linear import Projection
from xllm_cpu.launcher import Launcher
from xllm_cpu.memory import floats_at
from xllm_cpu.shared_memory import share_memory

_TAG = 0


def collectives_for(launch: Launcher, group: Any) -> "DirectCollectives":
    """Every rank of the group must call this."""
    shared = share_memory(group, Exchange.bytes_for(group.size()))
    if shared is None:
        return DirectCollectives(launch, group)
    return SharedCollectives(launch, group, Exchange(launch, shared, group.rank(), group.size()))


class DirectCollectives(GroupCollectives):
    """Collectives in which each rank sends its part to every other.

    That has half the latency of gloo's all-reduce.
    """

    def __init__(self, launch: Launcher, group: Any) -> None:
        super().__init__(group)
        self._launch = launch
        self._rank = group.rank()

    def sum(self, x: Tensor) -> Tensor:
        widths = [x.shape[1]] * self.group.size()
        total, *others = self._exchange(x, widths)
        for part in others:
            scale_add(self._launch, total, total, y=part)
        return total

    def look_up(self, table: Embedding, tokens: Tensor, own: range) -> Tensor:
        if not isinstance(table, Projection | BlockProduct):
            return super().look_up(table, tokens, own)
        return self.sum(table.lookup(tokens, own.start))

    def gather(self, x: Tensor, widths: list[int]) -> Tensor:
        out = torch.empty(len(x), sum(widths), dtype=torch.float32)
        targets = out.split_with_sizes(widths, dim=1)
        for target, part in zip(targets, self._exchange(x, widths), strict=True):
            scale_add(self._launch, target, part)
        return out

    def _exchange(self, x: Tensor, widths: list[int]) -> list[Tensor]:
        """Every rank's `x`, in order of rank."""
        parts = [torch.empty(len(x), width, dtype=torch.float32) for width in widths]
        if x.is_contiguous():
            parts[self._rank] = x
        else:
            scale_add(self._launch, parts[self._rank], x)

        addresses = [part.data_ptr() for part in parts]
        self._launch.call_on_host(partial(self._send_and_receive, addresses, widths), len(x))
        return parts

    def _send_and_receive(self, addresses: list[int], widths: list[int], rows: int) -> None:
        parts = [
            floats_at(address, rows * width)
            for address, width in zip(addresses, widths, strict=True)
        ]
        peers = [rank for rank in range(len(parts)) if rank != self._rank]

        receives = [self.group.recv([parts[peer]], peer, _TAG) for peer in peers]
        sends = [self.group.send([parts[self._rank]], peer, _TAG) for peer in peers]
        for work in sends + receives:
            work.wait()


class SharedCollectives(DirectCollectives):
    """Collectives between ranks on one machine. They are kernels, so they do not split a tape."""

    def __init__(self, launch: Launcher, group: Any, exchange: Exchange) -> None:
        super().__init__(launch, group)
        self._shared = exchange

    def sum(self, x: Tensor) -> Tensor:
        return self._shared.sum(x)

    def gather(self, x: Tensor, widths: list[int]) -> Tensor:
        return self._shared.gather(x, widths)
