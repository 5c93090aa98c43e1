"""The TPU backend on JAX's CPU device. megablox is interpreted, and attention has a stand-in."""

from functools import partial

import jax
import jax.numpy as jnp
from jax.experimental.pallas.ops.tpu.megablox import gmm
from jax.experimental.pallas.ops.tpu.ragged_paged_attention import kernel

from xllm.backend import Detection, hookimpl
from xllm_tpu import CAPABILITIES, attention, experts
from xllm_tpu.hooks import TpuHooks

API_VERSION = 1


def ragged_paged_attention(q, cache, lengths, table, starts, count, **options):
    kernel.static_validate_inputs(q, cache, lengths, table, starts, count, **options)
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
    return jnp.where(is_token[:, None, None], out, jnp.nan).astype(q.dtype)


attention.ragged_paged_attention = ragged_paged_attention
experts.gmm = partial(gmm, interpret=True)


@hookimpl
def xllm_detect():
    return Detection(priority=-5, devices=("JAX on the CPU",), capabilities=CAPABILITIES)


@hookimpl
def xllm_activate(index):
    return TpuHooks(jax.local_devices(), index)
