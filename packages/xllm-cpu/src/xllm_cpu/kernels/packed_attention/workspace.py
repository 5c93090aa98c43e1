"""A thread's memory in packed attention. Its size depends on the head alone."""

from typing import NamedTuple

import torch

from xllm_cpu.jit.compiler import ceil_div, inlined
from xllm_cpu.jit.language import Pointer
from xllm_cpu.jit.pointers import at, strided
from xllm_cpu.kernels.attention.squares import SQUARE
from xllm_cpu.kernels.packed_attention.block import BLOCK, Rounded
from xllm_cpu.machine import PAIR_PRODUCT, WIDTH
from xllm_cpu.memory import per_thread

MOST_QUERIES = 1024
"""Of one task."""


class Scratch(NamedTuple):
    """The memory of all threads, which the layers share."""

    floats: Pointer
    operands: Pointer
    """16-bit integers, or floats."""
    offsets: Pointer
    """Of a panel's squares, which lie end to end."""


class Workspace(NamedTuple):
    """One thread's part of the scratch."""

    keys: Rounded
    values: Rounded
    panel: Pointer
    """The right-hand side of a product: the queries, and then the weights."""
    offsets: Pointer
    scales: Pointer
    """One vector, for the panel's columns."""
    product: Pointer
    """A vector for each key, and then for each channel."""
    panels: Pointer
    """A row for each `Panel` of the task."""


class Panel(NamedTuple):
    """`WIDTH` queries, each in one lane, with their results over the blocks so far."""

    peaks: Pointer
    """The highest scores."""
    totals: Pointer
    """The sums of `2 ** (score - peak)`."""
    queries: Pointer
    """A vector for each channel, as in `sums`."""
    sums: Pointer
    """Of the weighted values."""


def make_scratch(threads: int, head_size: int, dtype: torch.dtype) -> Scratch:
    """A 16-bit `dtype` is multiplied as integers where the CPU does that faster."""
    padded_head = ceil_div(head_size, WIDTH) * WIDTH
    most_depth = max(BLOCK, padded_head)
    floats = 2 * padded_head + (1 + most_depth) * WIDTH + MOST_QUERIES * (2 + 2 * padded_head)
    operands = 2 * BLOCK * padded_head + most_depth * WIDTH

    operand_dtype = torch.int16 if PAIR_PRODUCT and dtype.itemsize == 2 else torch.float32
    return Scratch(
        floats=per_thread(threads, floats, torch.float32),
        operands=per_thread(threads, operands, operand_dtype),
        offsets=torch.arange(most_depth // WIDTH) * SQUARE,
    )


@inlined
def lay_out(scratch: Scratch, thread: int, head_size: int) -> Workspace:
    padded_head = ceil_div(head_size, WIDTH) * WIDTH

    key_scales = at(scratch.floats, thread)
    value_scales = key_scales + padded_head
    scales = value_scales + padded_head
    product = strided(scales + WIDTH, WIDTH)
    panels = strided(at(product, max(BLOCK, padded_head)), (2 + 2 * padded_head) * WIDTH)

    keys = strided(at(scratch.operands, thread), BLOCK * WIDTH)
    values = strided(keys + BLOCK * padded_head, padded_head * WIDTH)

    return Workspace(
        keys=Rounded(keys, key_scales),
        values=Rounded(values, value_scales),
        panel=values + BLOCK * padded_head,
        offsets=scratch.offsets,
        scales=scales,
        product=product,
        panels=panels,
    )


@inlined
def panel_of(work: Workspace, query: int, head_size: int) -> Panel:
    """The one that starts with this query of a span."""
    padded_head = ceil_div(head_size, WIDTH) * WIDTH
    vectors = strided(at(work.panels, query // WIDTH), WIDTH)
    return Panel(vectors, at(vectors, 1), at(vectors, 2), at(vectors, 2 + padded_head))
