"""The layout of the KV cache.

It holds tokens in strips of `WIDTH`; a page is one strip or several. For each KV head a strip has
its keys as one panel, `[head_size, WIDTH]`, and then its values as panels of channels, each
`[WIDTH, WIDTH]`. Both products of attention therefore run on the same tile as the projections.
Latent attention stores the keys alone, and transposes their leading channels into values.
"""

from typing import NamedTuple

from xllm_cpu.jit.compiler import function
from xllm_cpu.jit.language import Pointer
from xllm_cpu.jit.pointers import at, lane
from xllm_cpu.kernels.attention.plan import SLOT
from xllm_cpu.launcher import Task
from xllm_cpu.machine import WIDTH


class Cache(NamedTuple):
    """One layer's keys and values."""

    strips: Pointer
    head_stride: int
    head_size: int
    page_size: int
    value_size: int
    is_latent: int


@function
def from_head(cache: Cache, head: int) -> Cache:
    """The same cache, with each strip starting at this KV head."""
    strips = cache.strips + head * cache.head_stride
    return Cache(
        strips,
        cache.head_stride,
        cache.head_size,
        cache.page_size,
        cache.value_size,
        cache.is_latent,
    )


@function
def keys_at(cache: Cache, pages: Pointer, position: int) -> Pointer:
    """The keys of the strip that holds a position, in the sequence that has these pages."""
    page, offset = divmod(position, cache.page_size)
    slot = pages[page] * cache.page_size + offset
    return at(cache.strips, slot // WIDTH)


@function
def values_after(cache: Cache, keys: Pointer) -> Pointer:
    """The values of the strip that has these keys."""
    return keys if cache.is_latent else keys + cache.head_size * WIDTH


def write_cache(task: Task, cache: Cache, k: Pointer, v: Pointer, plan_rows: Pointer) -> None:
    head = task.column
    size = cache.head_size
    strips = from_head(cache, head).strips

    for row in range(task.start, task.stop):
        strip, token = divmod(at(plan_rows, row)[SLOT], WIDTH)
        keys = at(strips, strip)
        key = keys + lane(keys, token)
        new_key = at(k, row) + head * size
        for i in range(size):
            key[i * WIDTH] = new_key[i]
        if cache.is_latent:
            continue

        value = values_after(cache, keys) + token * WIDTH
        new_value = at(v, row) + head * size
        for i in range(size):
            panel_start = i // WIDTH * WIDTH * WIDTH
            value[panel_start + lane(value, i % WIDTH)] = new_value[i]
