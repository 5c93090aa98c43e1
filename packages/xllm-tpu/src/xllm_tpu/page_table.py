"""The page table in parts, each of which fits a TPU's scalar memory (SMEM).

The attention kernel keeps its whole table there, so it runs once for each part.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from xllm.backend import AttentionSpec, BackendError, BatchLayout, ceil_div, power_above

_TABLE_WORDS = (1 << 20) // 2 // 4  # half of the 1 MiB that every TPU since v4 has
_LEAST_ROWS = 8  # an array is padded to tiles of these rows and columns
_LEAST_COLUMNS = 128
_MOST_PAGES = _TABLE_WORDS // _LEAST_ROWS


class Parts(NamedTuple):
    """The kernel's scalar inputs, with a leading axis of parts. Empty parts come last."""

    context_lengths: Any
    page_table: Any
    query_starts: Any
    """Rows of the whole step."""
    sequences: Any


def check_context(spec: AttentionSpec) -> None:
    """Refuses a context of which not even the smallest part would fit."""
    longest = _MOST_PAGES * spec.page_size
    if spec.max_context > longest:
        raise BackendError(
            f"a TPU's page table holds {longest} tokens a sequence with block_size "
            f"{spec.page_size}, but max_model_len is {spec.max_context}; change either"
        )


def split_table(layout: BatchLayout, rows: int = 0, width: int = 0) -> Parts:
    """Host arrays, for a table of at least this shape."""
    rows = max(rows, layout.sequences)
    width = max(width, int(np.diff(layout.page_starts).max()))
    part_rows = min(rows, _TABLE_WORDS // power_above(width, least=_LEAST_COLUMNS))
    parts = ceil_div(rows, part_rows)

    table = layout.page_table(parts * part_rows, width)
    padding = (0, len(table) - layout.sequences)
    query_starts = np.pad(layout.query_starts, padding, "edge")
    firsts = np.arange(parts, dtype=np.int32)[:, None] * part_rows
    return Parts(
        context_lengths=np.pad(layout.context_lengths, padding).reshape(parts, part_rows),
        page_table=table.reshape(parts, part_rows, width),
        query_starts=query_starts[firsts + np.arange(part_rows + 1)],
        sequences=(layout.sequences - firsts).clip(0, part_rows),
    )


def attend_in_parts(kernel: Callable[..., Any], queries: Any, cache: Any, parts: Parts) -> Any:
    """The kernel's result for all parts, with zeros in the padding rows, which it skips."""
    rows = jnp.arange(len(queries))[:, None, None]

    if len(parts.sequences) == 1:
        part = Parts(*(array[0] for array in parts))
        return jnp.where(rows < part.query_starts[-1], kernel(queries, cache, *part), 0)

    def add_part(index: Any, out: Any) -> Any:
        part = Parts(*(array[index] for array in parts))
        first_row = part.query_starts[0]
        is_own = (rows >= first_row) & (rows < part.query_starts[-1])

        # The kernel's first sequence starts in row 0.
        part = part._replace(query_starts=part.query_starts - first_row)
        result = kernel(jnp.roll(queries, -first_row, axis=0), cache, *part)
        return jnp.where(is_own, jnp.roll(result, first_row, axis=0), out)

    parts_in_use = jnp.count_nonzero(parts.sequences)
    return jax.lax.fori_loop(0, parts_in_use, add_part, jnp.zeros_like(queries))
