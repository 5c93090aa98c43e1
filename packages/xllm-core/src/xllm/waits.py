"""What this process is waiting for, such as a download. `console.showing_waits` draws it.

Noting a wait costs nearly nothing and prints nothing, so any thread of any process may do it.
"""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import TypeVar

from attrs import define

_Item = TypeVar("_Item")


@define
class Wait:
    """A slow piece of work, and how far it has come."""

    what: str
    done: int = 0
    total: int = 0
    """0 if it is unknown."""
    in_bytes: bool = False

    def reach(self, done: int) -> None:
        self.done = done

    def track(self, items: Iterable[_Item]) -> Iterator[_Item]:
        """Each item counts as done when the next is asked for."""
        for item in items:
            yield item
            self.done += 1


_lists: dict[object, list[Wait]] = {}


@contextmanager
def waiting_for(what: str, total: int = 0) -> Iterator[Wait]:
    """Note a wait for as long as the block, or the decorated function, runs."""
    wait = Wait(what, total=total)
    with waiting_for_all([wait]):
        yield wait


@contextmanager
def waiting_for_all(waits: list[Wait]) -> Iterator[None]:
    """Note whatever the list holds at any time, such as the waits of another process."""
    key = object()
    _lists[key] = waits
    try:
        yield
    finally:
        del _lists[key]


def current_waits() -> list[Wait]:
    """The oldest first."""
    return [wait for waits in _lists.copy().values() for wait in waits]
