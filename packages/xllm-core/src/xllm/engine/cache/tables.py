"""Page tables as plain data, from which a step's layouts are made."""

from array import array
from collections.abc import Sequence as Series
from itertools import accumulate

import numpy as np
from attrs import frozen
from numpy.typing import NDArray

from xllm.backend import BatchLayout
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
