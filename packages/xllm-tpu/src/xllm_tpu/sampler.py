"""Sampling as one compiled function, on inputs padded to few shapes. It has no sort, which a TPU does slowly."""

from functools import partial
from typing import Any

import attrs
import jax
import jax.numpy as jnp
import numpy as np
from torch import Tensor

from xllm.backend import SampleBatch, Sampled
from xllm.backend.accelerator import power_above
from xllm_tpu.bridge import to_jax, to_torch

_LOWEST = float(np.finfo(np.float32).min)


def sample(logits: Tensor, batch: SampleBatch) -> Sampled:
    (rows, vocab), arrays, edits = logits.shape, attrs.asdict(batch), len(batch.edit_tokens)
    arrays["edit_rows"] = np.repeat(np.arange(rows, dtype=np.int32), np.diff(batch.edit_starts))
    for name in (
        "edit_rows",
        "edit_tokens",
        "edit_scales",
        "edit_shifts",
    ):  # a row out of range drops the edit
        arrays[name] = np.pad(
            arrays[name], (0, power_above(edits, 16, least=1024) - edits), constant_values=rows
        )
    arrays["masks"] = batch.masks[batch.mask_rows] if len(batch.masks) else None
    top = (
        min(power_above(batch.most_logprobs, 16, least=8), vocab) if batch.most_logprobs >= 0 else 0
    )
    return Sampled(*map(to_torch, _sample(to_jax(logits), arrays, top)))


@partial(jax.jit, static_argnames="top")
def _sample(logits: Any, batch: dict[str, Any], top: int) -> tuple[Any, ...]:
    logits, ids = logits.astype(jnp.float32), jnp.arange(logits.shape[1])
    at = batch["edit_rows"], batch["edit_tokens"]
    old, scales = logits[at], batch["edit_scales"]
    values = logits.at[at].set(
        jnp.where(old > 0, old / scales, old * scales) + batch["edit_shifts"], mode="drop"
    )
    if batch["masks"] is not None:
        allowed = (batch["masks"][:, ids // 32] >> ids % 32) & 1 == 1
        values = jnp.where(allowed | (batch["mask_rows"] < 0)[:, None], values, -jnp.inf)
    drawn = jax.vmap(_draw)(
        values, *(batch[name] for name in ("temperature", "top_k", "top_p", "min_p", "key"))
    )
    tokens = jnp.where(batch["forced"] >= 0, batch["forced"], drawn)
    logprobs = jax.nn.log_softmax(logits) if top else logits
    top_logprobs, top_tokens = jax.lax.top_k(logprobs, top or 1)
    chosen = jnp.take_along_axis(logprobs, tokens[:, None], axis=1)[:, 0]
    return jnp.where(jnp.isfinite(values.max(-1)), tokens, -1), chosen, top_tokens, top_logprobs


def _draw(values: Any, temperature: Any, top_k: Any, top_p: Any, min_p: Any, key: Any) -> Any:
    weights = jnp.exp((values - values.max()) / jnp.where(temperature > 0, temperature, 1))
    weights *= values >= jnp.where(top_k > 0, _cut(values, 1.0, top_k), _LOWEST)
    weights *= (
        values >= jnp.where(top_p < 1, _cut(values, weights, top_p * weights.sum()), _LOWEST)
    ) & (weights >= min_p)
    first, second = key.view(jnp.uint32)
    bits = _mix(_mix(jnp.arange(len(values), dtype=jnp.uint32) + first) ^ second)
    waits = -jnp.log1p(-jnp.minimum((bits.astype(jnp.float32) + 0.5) * 2.0**-32, 1 - 2.0**-24))
    return jnp.where(temperature > 0, weights / waits, values).argmax()


def _cut(values: Any, weights: Any, target: Any) -> Any:
    """The highest bound that values of total weight `target` reach, built bit by bit on integers ordered as floats."""

    def level(bits: Any) -> Any:
        return jnp.where(bits >> 31 == 1, bits ^ jnp.uint32(1 << 31), ~bits).view(jnp.float32)

    def try_bit(i: Any, bits: Any) -> Any:
        trial = bits | jnp.uint32(1 << 31) >> i.astype(jnp.uint32)
        return jnp.where(jnp.where(values >= level(trial), weights, 0).sum() >= target, trial, bits)

    return jnp.fmax(level(jax.lax.fori_loop(0, 32, try_bit, jnp.uint32(0))), _LOWEST)


def _mix(z: Any) -> Any:
    z = (z ^ z >> 16) * jnp.uint32(0x85EBCA6B)
    z = (z ^ z >> 13) * jnp.uint32(0xC2B2AE35)
    return z ^ z >> 16
