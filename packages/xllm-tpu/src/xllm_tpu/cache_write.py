"""The Pallas kernel that stores a step's keys and values, with one DMA for each run of slots.

XLA's scatter would move them row by row.
"""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu
from numpy.typing import NDArray

from xllm.backend import BatchLayout, ceil_div

BLOCK_ROWS = 64
_SLOT, _LENGTH = range(2)


def plan_runs(layout: BatchLayout, page_size: int) -> NDArray[np.int32]:
    """`[blocks, 2, BLOCK_ROWS]`: each row's slot, and the length of the run that it starts, or 0.

    A run's rows lie in one block and go to neighbouring slots of one page. Padding is in none.
    """
    slots = layout.slots[: layout.tokens]
    starts_run = (np.diff(slots, prepend=0) != 1) | (slots % page_size == 0)
    starts_run[::BLOCK_ROWS] = True
    first_rows = np.flatnonzero(starts_run)

    blocks = ceil_div(len(layout.slots), BLOCK_ROWS)
    runs = np.zeros((2, blocks * BLOCK_ROWS), np.int32)
    runs[_SLOT, : len(slots)] = slots
    runs[_LENGTH, first_rows] = np.diff(first_rows, append=len(slots))
    return runs.reshape(2, blocks, BLOCK_ROWS).swapaxes(0, 1)


def write_rows(runs: Any, rows: Any, cache: Any) -> Any:
    """The cache, changed in place. Scalar memory holds one block of the runs at a time."""

    def block_at(index: Any) -> tuple[Any, int, int]:
        return index, 0, 0

    in_hbm = pl.BlockSpec(memory_space=pl.ANY)
    kernel = pl.pallas_call(
        _write_block,
        grid=(len(runs),),
        in_specs=[
            pl.BlockSpec((1, *runs.shape[1:]), block_at, memory_space=pltpu.SMEM),
            pl.BlockSpec((min(BLOCK_ROWS, len(rows)), *rows.shape[1:]), block_at),
            in_hbm,
        ],
        out_specs=in_hbm,
        out_shape=jax.ShapeDtypeStruct(cache.shape, cache.dtype),
        scratch_shapes=[pltpu.SemaphoreType.DMA],
        input_output_aliases={2: 0},
        compiler_params=pltpu.CompilerParams(dimension_semantics=("arbitrary",)),
        name="write_kv_cache",
    )
    return kernel(runs, rows, cache)


def _write_block(runs: Any, rows: Any, old_cache: Any, cache: Any, semaphore: Any) -> None:
    """All copies start before any is waited for, so that they overlap."""
    page_size = cache.shape[1]

    def starts_run(row: Any) -> Any:
        length = runs[0, _LENGTH, jnp.minimum(row, BLOCK_ROWS - 1)]
        return (row < BLOCK_ROWS) & (length > 0)

    def for_each_copy(action: Callable[[Any], None]) -> None:
        def visit(row: Any) -> Any:
            slot = runs[0, _SLOT, row]
            length = runs[0, _LENGTH, row]
            page = jax.lax.div(slot, page_size)
            offset = jax.lax.rem(slot, page_size)
            source = rows.at[pl.ds(row, length)]
            action(pltpu.make_async_copy(source, cache.at[page, pl.ds(offset, length)], semaphore))
            return row + length

        jax.lax.while_loop(starts_run, visit, jnp.int32(0))

    for_each_copy(lambda copy: copy.start())
    for_each_copy(lambda copy: copy.wait())
