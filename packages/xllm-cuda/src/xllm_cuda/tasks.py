"""The host's part of attention: a step cut into the tables that `kernels.attention` describes."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from xllm.backend import BatchLayout
from xllm_cuda.kernels.attention import MAX_SPLITS

Table = NDArray[np.int32]

_MIN_KEYS_PER_SPLIT = 256


class Tiles(NamedTuple):
    """Runs of consecutive tokens, each within one sequence. The fields have one entry for each."""

    first_rows: Table
    token_counts: Table
    first_positions: Table
    page_starts: Table


def tiles_of(layout: BatchLayout, chosen: NDArray[np.bool_], tokens_per_tile: int) -> Tiles:
    """Those of the chosen sequences, the longest contexts first."""
    lengths = np.diff(layout.query_starts)
    sequences, numbers = expand(_ceil_div(lengths, tokens_per_tile) * chosen)
    offsets = numbers * tokens_per_tile
    first_rows = layout.query_starts[sequences] + offsets
    token_counts = np.minimum(lengths[sequences] - offsets, tokens_per_tile)
    first_positions = layout.positions[first_rows]

    order = np.argsort(-first_positions)
    fields = first_rows, token_counts, first_positions, layout.page_starts[sequences]
    return Tiles(*(field[order] for field in fields))


def split_counts(tiles: Tiles, window: int, shares: int) -> Table:
    """For each tile, into how many parts to cut its keys, so that none has more than its share.

    That adds at most `shares` tasks. The tiles that are split come first.
    """
    keys = np.minimum(tiles.first_positions + 1, window)
    share = max(int(keys.sum()) // shares + 1, _MIN_KEYS_PER_SPLIT)
    counts: Table = np.minimum(_ceil_div(keys, share), MAX_SPLITS.value)
    return counts


def task_table(tiles: Tiles, splits: Table, least: int) -> Table:
    """A task for each split of each tile, then unused ones up to `least`."""
    owners, numbers = expand(splits)
    return _table([*(field[owners] for field in tiles), numbers, splits[owners]], least)


def merge_table(tiles: Tiles, splits: Table, least: int) -> Table:
    """A merge for each token of a tile that is split, then unused ones up to `least`."""
    owners, tokens = expand(tiles.token_counts * (splits > 1))
    first_tasks = np.cumsum(splits) - splits
    rows = tiles.first_rows[owners] + tokens
    return _table([rows, tokens, first_tasks[owners], splits[owners]], least)


def expand(counts: Table) -> tuple[Table, Table]:
    """For each of `counts[i]` things of each `i`: that `i`, and its number among them."""
    owners = np.repeat(np.arange(len(counts), dtype=np.int32), counts)
    firsts = np.cumsum(counts) - counts
    return owners, np.arange(len(owners)) - firsts[owners]


def _ceil_div(counts: Table, unit: int) -> Table:
    return (counts + unit - 1) // unit


def _table(columns: list[Table], least: int) -> Table:
    used = len(columns[0])
    table = np.zeros((max(used, least), len(columns)), np.int32)
    table[:used] = np.stack(columns, axis=1)
    return table
