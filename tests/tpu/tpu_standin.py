"""The TPU backend on JAX's CPU device. megablox is interpreted; only the attention kernel is stood in for."""

from functools import partial

import jax
import jax.numpy as jnp
from jax.experimental.pallas.ops.tpu.megablox import gmm
from jax.experimental.pallas.ops.tpu.ragged_paged_attention import kernel

from xllm.backend import Detection, hookimpl
from xllm_tpu import CAPABILITIES, attention, experts
from xllm_tpu.hooks import TpuHooks

API_VERSION = 1


def ragged_paged_attention(q, pages, lengths, table, starts, count, **options):
    kernel.static_validate_inputs(q, pages, lengths, table, starts, count, **options)
    rows = jnp.arange(len(q))
    sequence = jnp.minimum((rows[:, None] >= starts[1:]).sum(1), count[0] - 1)
    age = (lengths[sequence] - starts[sequence + 1] + rows)[:, None] - jnp.arange(
        table.shape[1] * pages.shape[1]
    )

    def one(query, sequence, age):
        context = pages[table[sequence]].reshape(-1, *pages.shape[2:]).astype(jnp.float32)
        query = query.reshape(pages.shape[2] // 2, -1, q.shape[2]).astype(jnp.float32)
        scores = jnp.einsum("hgd,khd->hgk", query, context[:, 0::2]) * options["sm_scale"]
        if cap := options.get("soft_cap"):
            scores = cap * jnp.tanh(scores / cap)
        weights = jax.nn.softmax(
            scores, where=(age >= 0) & (age < (options.get("sliding_window") or len(age)))
        )
        return jnp.einsum("hgk,khd->hgd", weights, context[:, 1::2]).reshape(q.shape[1:])

    out = jax.lax.map(lambda each: one(*each), (q, sequence, age))
    return jnp.where((rows < starts[count[0]])[:, None, None], out, jnp.nan).astype(
        q.dtype
    )  # the kernel leaves garbage


attention.ragged_paged_attention = ragged_paged_attention
experts.gmm = partial(gmm, interpret=True)


@hookimpl
def xllm_detect():
    return Detection(priority=-5, devices=("JAX on the CPU",), capabilities=CAPABILITIES)


@hookimpl
def xllm_activate(index):
    return TpuHooks(jax.local_devices(), index)
