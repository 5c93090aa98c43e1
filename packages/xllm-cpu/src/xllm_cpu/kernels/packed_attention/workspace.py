"""A thread's memory in packed attention. Its size depends on the head alone."""

from typing import NamedTuple

import torch

from xllm_cpu.jit.compiler import ceil_div, inlined
from xllm_cpu.jit.language import Pointer
from xllm_cpu.jit.pointers import at, strided
from xllm_cpu.kernels.attention.softmax import HEADER
from xllm_cpu.kernels.attention.squares import SQUARE
from xllm_cpu.kernels.packed_attention.block import BLOCK, Rounded
from xllm_cpu.machine import PAIR_PRODUCT, TILE_ROWS, WIDTH
from xllm_cpu.memory import per_thread

MOST_QUERIES = 1024
"""Of one task."""


class Scratch(NamedTuple):
    """The memory of all threads, which the layers share."""

    floats: Pointer
    operands: Pointer
    """16-bit integers, or floats."""
    offsets: Pointer
    """Of a block's squares, which lie end to end."""
    ones: Pointer
    """The scales of a block's tokens, which have none of their own."""


class Workspace(NamedTuple):
    """One thread's part of the scratch."""

    keys: Rounded
    values: Rounded
    queries: Pointer
    """A tile's, as `multiply` takes them. So are its `weights`."""
    query_scales: Pointer
    scores: Pointer
    weights: Pointer
    tile_results: Pointer
    """Over one block."""
    results: Pointer
    """Of each of the task's queries, over the blocks so far."""
    offsets: Pointer
    ones: Pointer


def make_scratch(threads: int, head_size: int, dtype: torch.dtype) -> Scratch:
    """A 16-bit `dtype` is multiplied as integers where the CPU does that faster."""
    squares = ceil_div(head_size, WIDTH)
    padded_head = squares * WIDTH
    results = (TILE_ROWS + MOST_QUERIES) * (HEADER + padded_head)
    floats = TILE_ROWS * BLOCK + 2 * padded_head + WIDTH + results
    operands = 2 * BLOCK * padded_head + TILE_ROWS * (BLOCK + padded_head)

    operand_dtype = torch.int16 if PAIR_PRODUCT and dtype.itemsize == 2 else torch.float32
    return Scratch(
        floats=per_thread(threads, floats, torch.float32),
        operands=per_thread(threads, operands, operand_dtype),
        offsets=torch.arange(BLOCK // WIDTH * squares) * SQUARE,
        ones=torch.ones(BLOCK, dtype=torch.float32),
    )


@inlined
def lay_out(scratch: Scratch, thread: int, head_size: int) -> Workspace:
    padded_head = ceil_div(head_size, WIDTH) * WIDTH

    scores = strided(at(scratch.floats, thread), BLOCK)
    key_scales = at(scores, TILE_ROWS)
    value_scales = key_scales + padded_head
    query_scales = value_scales + padded_head
    tile_results = strided(query_scales + WIDTH, HEADER + padded_head)

    keys = strided(at(scratch.operands, thread), WIDTH * padded_head)
    values = at(keys, BLOCK // WIDTH)
    weights = strided(at(values, BLOCK // WIDTH), TILE_ROWS * WIDTH)

    return Workspace(
        keys=Rounded(keys, key_scales),
        values=Rounded(values, value_scales),
        queries=at(weights, BLOCK // WIDTH),
        query_scales=query_scales,
        scores=scores,
        weights=weights,
        tile_results=tile_results,
        results=at(tile_results, TILE_ROWS),
        offsets=scratch.offsets,
        ones=scratch.ones,
    )
