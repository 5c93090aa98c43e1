"""The cost of llguidance's lexers. All forks of a matcher share one, which grows as they use it."""

import resource
import threading
import weakref
from collections.abc import Callable
from typing import NamedTuple

MAX_TOTAL_BYTES = 320 * 2**20
"""For the lexers of all grammars, cached or in use."""

_LARGEST = 256 * 2**20  # about what llguidance's limit on states allows one lexer
_BUILDING_SECONDS = 0.001  # a quicker mask has built next to nothing
_WORN_SECONDS = 0.25
_WORN_BYTES = 2 * 2**20
_THIS_THREAD = getattr(resource, "RUSAGE_THREAD", resource.RUSAGE_SELF)


def touched_bytes() -> int:
    """The fresh memory that this thread has ever touched. llguidance does not report its own."""
    return resource.getrusage(_THIS_THREAD).ru_minflt * resource.getpagesize()


class MaskCost(NamedTuple):
    """What computing one mask took."""

    seconds: float
    bytes: int


class Ledger:
    """The lexers that exist. One drops out with the last matcher that uses it. Thread-safe."""

    def __init__(self) -> None:
        self._lexers: weakref.WeakSet[Lexer] = weakref.WeakSet()
        self._lock = threading.Lock()

    def add(self, lexer: "Lexer") -> None:
        with self._lock:
            self._lexers.add(lexer)

    @property
    def free_bytes(self) -> int:
        with self._lock:
            return MAX_TOTAL_BYTES - sum(lexer.bytes for lexer in self._lexers)

    @property
    def fair_share_bytes(self) -> int:
        """A lexer that has grown by less is not blamed when the total is used up."""
        return MAX_TOTAL_BYTES // len(self._lexers)


class Lexer:
    """The account of one compiled grammar."""

    def __init__(self, ledger: Ledger, compiled_bytes: int) -> None:
        self.on_retired: Callable[[], None] | None = None
        self._ledger = ledger
        self._compiled_bytes = compiled_bytes
        self._grown_bytes = 0
        self._mask_seconds = 0.0
        ledger.add(self)

    @property
    def bytes(self) -> int:
        return self._compiled_bytes + self._grown_bytes

    def retire(self) -> None:
        """No new request may share it: it has failed, or could reach a limit by others' doing."""
        on_retired = self.on_retired
        self.on_retired = None
        if on_retired:
            on_retired()

    def charge(self, cost: MaskCost) -> bool:
        """Count a mask. Returns whether the lexer may go on growing."""
        self._mask_seconds += cost.seconds
        if self._mask_seconds > _WORN_SECONDS or self._grown_bytes > _WORN_BYTES:
            self.retire()
        if cost.seconds < _BUILDING_SECONDS or not cost.bytes:
            return True
        self._grown_bytes = min(self._grown_bytes + cost.bytes, _LARGEST)
        return self._grown_bytes < self._ledger.fair_share_bytes or self._ledger.free_bytes >= 0
