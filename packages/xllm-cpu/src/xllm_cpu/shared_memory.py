"""Memory that the ranks on one Linux machine share.

It is an anonymous file of rank 0's, which the others open through /proc. So it has no name that
could be left behind, /dev/shm's size does not limit it, and only the same user can open it.
"""

import mmap
import os
import secrets
from contextlib import ExitStack, suppress
from typing import Any, NamedTuple

import torch
from attrs import frozen
from torch import Tensor


@frozen(eq=False)
class SharedMemory:
    """The memory, and the means to tell that another rank has gone."""

    bytes: Tensor
    lifelines: dict[int, int]
    """For each other rank, a pipe that hangs up when that rank drops this or exits."""
    _files: ExitStack

    def __del__(self) -> None:
        self._files.close()


class _Offer(NamedTuple):
    """How other processes find a rank's files. All zero if it has none."""

    process: int = 0
    memory: int = 0
    lifeline: int = 0
    nonce: int = 0
    """In the memory's name. It tells this process from one with its number on another machine."""

    def path(self, descriptor: int) -> str:
        return f"/proc/{self.process}/fd/{descriptor}"


def share_memory(group: Any, size: int) -> SharedMemory | None:
    """Zeroed memory if every rank of the group can map it, and otherwise `None` on every rank."""
    with ExitStack() as files:
        offer = _Offer()
        with suppress(AttributeError, OSError):  # not Linux, or a sandbox
            offer = _make_offer(files, size)
        offers = [_Offer(*each) for each in _all_gather(group, offer)]

        memory = None
        with suppress(OSError):
            lifelines = {
                rank: _open(files, theirs, theirs.lifeline, os.O_RDONLY | os.O_NONBLOCK)
                for rank, theirs in enumerate(offers)
                if rank != group.rank()
            }
            memory = mmap.mmap(_open(files, offers[0], offers[0].memory, os.O_RDWR), size)

        verdicts = _all_gather(group, (memory is not None,))
        if memory is None or not all(is_mapped for (is_mapped,) in verdicts):
            return None
        return SharedMemory(torch.frombuffer(memory, dtype=torch.uint8), lifelines, files.pop_all())


def _make_offer(files: ExitStack, size: int) -> _Offer:
    nonce = secrets.randbits(63)
    memory = os.memfd_create(f"xllm-{nonce}")
    files.callback(os.close, memory)
    os.fchmod(memory, 0o600)
    os.ftruncate(memory, size)

    reading, writing = os.pipe()
    files.callback(os.close, reading)
    files.callback(os.close, writing)
    return _Offer(os.getpid(), memory, reading, nonce)


def _open(files: ExitStack, offer: _Offer, descriptor: int, flags: int) -> int:
    if f"xllm-{offer.nonce} " not in os.readlink(offer.path(offer.memory)):  # noqa: PTH115
        raise FileNotFoundError("the rank is on another machine")
    opened = os.open(offer.path(descriptor), flags)
    files.callback(os.close, opened)
    return opened


def _all_gather(group: Any, numbers: tuple[int, ...]) -> list[list[int]]:
    own = torch.tensor(numbers, dtype=torch.int64)
    everyones = [torch.empty_like(own) for _ in range(group.size())]
    group.allgather([everyones], [own]).wait()
    return [each.tolist() for each in everyones]
