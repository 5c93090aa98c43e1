"""How many graphs an engine may capture."""

import math
from collections.abc import Callable
from typing import Any

from xllm.backend import Graphs
from xllm.console import log, size


class GraphBudget:
    """A bound on the count and the memory of graphs, which a model shares with its draft.

    Nothing is evicted: a device may not get back what a freed graph held.
    """

    def __init__(
        self, graphs: Graphs | None, max_bytes: int, gather: Callable[[Any], list[Any]]
    ) -> None:
        self._graphs = graphs
        self._max_bytes = max_bytes
        self._gather = gather
        self._left = getattr(graphs, "max_graphs", math.inf)
        self.is_spent = self._left < 1

    def count_capture(self) -> None:
        """Every rank calls this after every capture. One that has failed counts too."""
        self._left -= 1
        held = getattr(self._graphs, "held_bytes", None)
        is_full = held is not None and any(self._gather(held >= self._max_bytes))
        self.is_spent = is_full or self._left < 1
        if self.is_spent:
            limit = f"max_graph_memory, {size(self._max_bytes)}" if is_full else "the backend's"
            log.info("no more graphs are captured, so new buckets run eagerly", limit=limit)
