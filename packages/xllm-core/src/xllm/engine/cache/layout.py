"""What an engine's cache is made of."""

from collections.abc import Sequence
from typing import NamedTuple

from xllm.engine.cache.pages import PagePool
from xllm.engine.cache.states import StateStore


class GroupSpec(NamedTuple):
    """A cache group."""

    pool: PagePool
    """Groups whose pages have one shape share it."""
    window: int | None = None
    """How many tokens it must keep. `None` is all."""
    lookahead: int = 0
    """How many more it must have room for at once: those of a bidirectional image."""


class CacheLayout(NamedTuple):
    """A model's cache groups, and its recurrent states if it has any."""

    groups: Sequence[GroupSpec]
    states: StateStore | None = None
