"""Page tables and state slots as plain data, from which a step's layouts are made."""

from array import array
from collections.abc import Sequence as Series
from itertools import accumulate

import numpy as np
from attrs import frozen
from numpy.typing import NDArray

from xllm.backend import BatchLayout
from xllm.backend.state_plan import Run, Snapshot, state_plan
from xllm.engine.cache.states import StateMove
from xllm.engine.sequence import Sequence


@frozen(eq=False)
class PageTables:
    """The page tables of some sequences in one cache group."""

    page_size: int
    starts: NDArray[np.int32]
    """Sequence `i` has the pages `pages[starts[i]:starts[i + 1]]`."""
    pages: NDArray[np.int32]

    def layout(self, query_starts: Series[int], ends: Series[int]) -> BatchLayout:
        """Of a step in which the first `len(ends)` sequences are computed up to those lengths."""
        starts = self.starts[: len(ends) + 1]
        return batch_layout(query_starts, ends, starts, self.pages[: starts[-1]], self.page_size)


@frozen(eq=False)
class StateTables:
    """How a step carries on the recurrent states of some sequences."""

    moves: list[StateMove]

    def plan(self, query_starts: Series[int], ends: Series[int]) -> NDArray[np.int32]:
        """Of a step in which the first `len(ends)` sequences are computed up to those lengths."""
        runs = []
        snapshots = []
        for index, (move, end) in enumerate(zip(self.moves, ends, strict=False)):
            rows = query_starts[index + 1] - query_starts[index]
            start = end - rows
            base = min(move.position, start)
            source = move.source if start else 0
            runs.append(Run(rows, source, start - base, move.target, min(move.settled, end) - base))
            snapshots += [Snapshot(index, at - base, slot) for at, slot in move.snapshots]
        return state_plan(runs, snapshots)

    def afterwards(self) -> "StateTables":
        """For further rounds of draft tokens, which only add to the logs."""
        return StateTables([_in_place(move.target, move.settled) for move in self.moves])


def state_tables(
    sequences: list[Sequence], *, draft: bool = False, unsettled: int = 0
) -> StateTables | None:
    """For the step that is built next, which must run. `None` if its model is not recurrent.

    It settles the computed tokens, but for so many: a quantized copy leaves the last to the model.
    A `draft` model with states of its own may get there in several steps.
    """
    moves = []
    for sequence in sequences:
        state = sequence.state
        if state is None or (draft and not state.store.serves_draft_model):
            return None
        if draft:
            moves.append(_in_place(state.live, sequence.computed))
        else:
            moves.append(state.store.advance(sequence, state, sequence.computed - unsettled))
    return StateTables(moves)


def _in_place(slot: int, position: int) -> StateMove:
    return StateMove(slot, position, slot, position, [])


def page_tables(
    sequences: list[Sequence], page_size: int, *, draft: bool = False
) -> list[PageTables]:
    """For each cache group. A `draft` model with a cache of its own has only the first."""
    groups = 1 if draft else len(sequences[0].tables)
    return [
        _joined([sequence.tables[group] for sequence in sequences], page_size)
        for group in range(groups)
    ]


def _joined(tables: "list[array[int]]", page_size: int) -> PageTables:
    starts = np.array(list(accumulate(map(len, tables), initial=0)), np.int32)
    return PageTables(page_size, starts, np.frombuffer(bytearray().join(tables), np.int32))


def batch_layout(
    query_starts: Series[int],
    ends: Series[int],
    page_starts: Series[int] | NDArray[np.int32],
    pages: NDArray[np.int32],
    page_size: int,
) -> BatchLayout:
    """A layout, with each row's position and slot worked out."""
    queries = np.array(query_starts, np.int32)
    contexts = np.array(ends, np.int32)
    tables = np.asarray(page_starts, np.int32)

    counts = queries[1:] - queries[:-1]
    positions = np.arange(queries[-1], dtype=np.int32) + (contexts - queries[1:]).repeat(counts)
    row_pages = pages[tables[:-1].repeat(counts) + positions // page_size]
    slots = row_pages * page_size + positions % page_size
    return BatchLayout(queries, contexts, tables, pages, positions, slots)
