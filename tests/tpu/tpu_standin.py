"""The TPU backend on JAX's CPU device. Pallas's kernels are interpreted, or have stand-ins.

The kernel that writes the cache has one only because its interpreter is slow. Tests run both.
"""

from functools import partial

import jax
import jax.numpy as jnp
from attrs import evolve
from jax._src.pallas.mosaic import tpu_info
from jax.experimental.pallas import tpu as pltpu
from jax.experimental.pallas.ops.tpu.flash_attention import flash_attention
from jax.experimental.pallas.ops.tpu.megablox import gmm
from jax.experimental.pallas.ops.tpu.ragged_paged_attention import kernel

from xllm.backend import Detection, ceil_div, hookimpl
from xllm_tpu import CAPABILITIES, attention, experts, packed_attention
from xllm_tpu.hooks import TpuHooks

API_VERSION = 1
CHIP = tpu_info.get_tpu_info_for_chip(tpu_info.ChipVersion.TPU_V6E, 1)
tpu_info.registry["cpu"] = lambda: CHIP


def smem_bytes(*arrays):
    """What these scalar inputs take, if each is padded to tiles of 8 by 128 words."""
    shapes = [(1, *array.shape)[-2:] for array in arrays]
    return sum(4096 * ceil_div(rows, 8) * ceil_div(columns, 128) for rows, columns in shapes)


def write_rows(runs, rows, cache):
    """Reads only what the kernel reads: the slot and the length in a run's first row."""
    slots, lengths = runs.swapaxes(0, 1).reshape(2, -1)[:, : len(rows)]
    indices = jnp.arange(len(rows))
    firsts = jax.lax.cummax(jnp.where(lengths > 0, indices, 0))
    pages, offsets = jnp.divmod(slots[firsts], cache.shape[1])
    pages = jnp.where(indices - firsts < lengths[firsts], pages, len(cache))
    return cache.at[pages, offsets + indices - firsts].set(rows, mode="drop")


def ragged_paged_attention(q, cache, lengths, table, starts, count, **options):
    kernel.static_validate_inputs(q, cache, lengths, table, starts, count, **options)
    assert smem_bytes(lengths, table, starts, count) <= CHIP.smem_capacity_bytes
    _, page_size, interleaved_heads, head_size = cache.shape
    max_context = table.shape[1] * page_size
    window = options.get("sliding_window") or max_context
    soft_cap = options.get("soft_cap")

    def attend_row(query, sequence, position):
        context = cache[table[sequence]].reshape(max_context, interleaved_heads, head_size)
        keys = context[:, 0::2].astype(jnp.float32)
        values = context[:, 1::2].astype(jnp.float32)
        query = query.reshape(interleaved_heads // 2, -1, head_size).astype(jnp.float32)

        scores = jnp.einsum("hgd,khd->hgk", query, keys) * options["sm_scale"]
        if soft_cap:
            scores = soft_cap * jnp.tanh(scores / soft_cap)
        distance = position - jnp.arange(max_context)
        weights = jax.nn.softmax(scores, where=(distance >= 0) & (distance < window))
        return jnp.einsum("hgk,khd->hgd", weights, values).reshape(q.shape[1:])

    rows = jnp.arange(len(q))
    sequences = jnp.minimum((rows[:, None] >= starts[1:]).sum(1), count[0] - 1)
    positions = lengths[sequences] - starts[sequences + 1] + rows
    out = jax.lax.map(lambda row: attend_row(*row), (q, sequences, positions))

    is_token = rows < starts[count[0]]  # in the other rows the kernel leaves garbage
    is_token &= (starts[0] == 0) & (count[0] > 0)
    return jnp.where(is_token[:, None, None], out, jnp.nan).astype(q.dtype)


def interpreted_flash_attention(*arguments, **options):
    """Pallas's plain interpreter is much faster than the one that imitates a TPU's memory."""
    with pltpu.force_tpu_interpret_mode(True):
        return flash_attention(*arguments, **options)


attention.ragged_paged_attention = ragged_paged_attention
attention.write_rows = write_rows
experts.gmm = partial(gmm, interpret=True)
packed_attention.flash_attention = interpreted_flash_attention


@hookimpl
def xllm_detect():
    capabilities = evolve(CAPABILITIES, warm_up=False)  # it would compile for minutes
    return Detection(priority=-5, devices=("JAX on the CPU",), capabilities=capabilities)


@hookimpl
def xllm_activate(index):
    return TpuHooks(jax.local_devices(), index)
