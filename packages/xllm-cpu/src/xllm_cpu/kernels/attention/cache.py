"""The layout of the KV cache, and the kernel that writes to it.

It holds tokens in strips of `WIDTH`; a page is one strip or several. One KV head's keys in a strip
are a square for every `WIDTH` channels, and so are its values. Latent attention stores the keys
alone, and transposes their leading channels into values.

Memory is fastest in long runs, so neighbouring strips form a shelf, in which each head of each
layer has one run of keys and one of values. Only the shelves in use are resident.

An integer stands for itself times its channel's scale and its token's. The channels' scales are
fixed for a layer, and the tokens' follow the squares as float32.
"""

from typing import NamedTuple

from xllm_cpu.jit.compiler import ceil_div, function, inlined
from xllm_cpu.jit.language import Pointer, Vector
from xllm_cpu.jit.pointers import as_floats, at, row_stride
from xllm_cpu.jit.vectors import load, load_part, magnitude, max_of, maximum, splat, sum_of
from xllm_cpu.kernels.attention.plan import HAS_NEXT, SLOT
from xllm_cpu.kernels.attention.squares import SQUARE, largest_integer, store_column, store_depth
from xllm_cpu.launcher import Task
from xllm_cpu.machine import WIDTH

LEAST_SCALE = 2.0**-100
_SHELF_STRIPS = 512 // WIDTH

# The rows of a head's channel scales.
KEY_SCALES, VALUE_SCALES, KEY_INVERSES, VALUE_INVERSES = range(4)
SCALE_ROWS = 4


class Cache(NamedTuple):
    """One layer's keys and values, or one head's."""

    memory: Pointer
    """Of all layers. A row is as long as what they all have in one strip."""
    strips: int
    keys_size: int
    """Of one head's keys in a strip, with their scales."""
    key_run: int
    """Which of a shelf's runs has the first head's keys."""
    has_values: int
    """1 if a run of values follows each run of keys, and 0 for latent attention."""
    channel_scales: Pointer
    """`SCALE_ROWS` rows for each KV head."""
    head_size: int
    value_size: int
    page_size: int


@inlined
def of_head(cache: Cache, head: int) -> Cache:
    return Cache(
        cache.memory,
        cache.strips,
        cache.keys_size,
        cache.key_run + head * (1 + cache.has_values),
        cache.has_values,
        at(cache.channel_scales, head * SCALE_ROWS),
        cache.head_size,
        cache.value_size,
        cache.page_size,
    )


@inlined
def strip_offsets(cache: Cache, slot: int) -> tuple[int, int]:
    """Where in `memory` the strip with this slot has a head's keys, and its values."""
    strip = slot // WIDTH
    shelf_start = strip - strip % _SHELF_STRIPS
    run_size = min(_SHELF_STRIPS, cache.strips - shelf_start) * cache.keys_size

    shelf = shelf_start * row_stride(cache.memory)
    keys = shelf + cache.key_run * run_size + (strip - shelf_start) * cache.keys_size
    return keys, keys + cache.has_values * run_size


@inlined
def token_scales(cache: Cache, squares: Pointer) -> Pointer:
    """Of a strip's keys or values."""
    return as_floats(squares + ceil_div(cache.head_size, WIDTH) * SQUARE)


@inlined
def token_scale(cache: Cache, x: Pointer, inverses: Pointer) -> float:
    """The least under which a key's or a value's integers fit. It is NaN if any channel is."""
    largest = largest_integer(cache.memory)
    if not largest:
        return 1.0

    peaks = splat(0.0)
    poison = splat(0.0)
    for i in range(0, cache.head_size, WIDTH):
        balanced = balanced_channels(cache, x, inverses, i)
        peaks = maximum(magnitude(balanced), peaks)
        poison = poison + balanced * 0.0
    return float(max_of(peaks) / largest + sum_of(poison) + LEAST_SCALE)


@inlined
def balanced_channels(cache: Cache, x: Pointer, inverses: Pointer, channel: int) -> Vector:
    return load_part(x + channel, cache.head_size - channel) * load(inverses + channel)


@inlined
def _write_token(cache: Cache, slot: int, x: Pointer, is_value: bool) -> None:
    """Store one head's key or value."""
    token = slot % WIDTH
    keys, values = strip_offsets(cache, slot)
    squares = cache.memory + (values if is_value else keys)
    inverses = at(cache.channel_scales, VALUE_INVERSES if is_value else KEY_INVERSES)
    scale = token_scale(cache, x, inverses)
    if largest_integer(squares):
        token_scales(cache, squares)[token] = scale

    for i in range(0, cache.head_size, WIDTH):
        scaled = balanced_channels(cache, x, inverses, i) * (1.0 / scale)
        if is_value:
            store_depth(squares + i * WIDTH, token, scaled)
        else:
            store_column(squares + i * WIDTH, token, scaled)


@function
def _strip_start(plan_rows: Pointer, row: int) -> int:
    """The first row from this one on that is not in the strip of the row before it."""
    while row > 0 and at(plan_rows, row - 1)[HAS_NEXT]:
        if at(plan_rows, row - 1)[SLOT] // WIDTH != at(plan_rows, row)[SLOT] // WIDTH:
            break
        row += 1
    return row


def write_cache(task: Task, layer_cache: Cache, k: Pointer, v: Pointer, plan_rows: Pointer) -> None:
    """A strip's tokens share words and cache lines, so the task that has its first takes all."""
    cache = of_head(layer_cache, task.column)
    first_channel = task.column * cache.head_size

    for row in range(_strip_start(plan_rows, task.start), _strip_start(plan_rows, task.stop)):
        slot = at(plan_rows, row)[SLOT]
        for is_value in range(1 + cache.has_values):
            source = at(v if is_value else k, row) + first_channel
            _write_token(cache, slot, source, bool(is_value))
