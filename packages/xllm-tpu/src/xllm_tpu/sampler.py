"""Sampling as one compiled function, on inputs padded to few shapes.

It has no sort, which a TPU does slowly. `SampleBatch` defines the result.
"""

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
_SIGN_BIT = np.uint32(1 << 31)


def sample(logits: Tensor, batch: SampleBatch) -> Sampled:
    rows, vocab = logits.shape
    arrays = attrs.asdict(batch) | _padded_edits(batch, rows)
    arrays["masks"] = batch.masks[batch.mask_rows] if len(batch.masks) else None

    top_count = 0
    if batch.most_logprobs >= 0:
        top_count = min(power_above(batch.most_logprobs, 16, least=8), vocab)
    return Sampled(*map(to_torch, _sample(to_jax(logits), arrays, top_count)))


def _padded_edits(batch: SampleBatch, rows: int) -> dict[str, Any]:
    """The edits, each with its row. Padding has a row that is out of range, and so is dropped."""
    edits = {
        "edit_rows": np.repeat(np.arange(rows, dtype=np.int32), np.diff(batch.edit_starts)),
        "edit_tokens": batch.edit_tokens,
        "edit_scales": batch.edit_scales,
        "edit_shifts": batch.edit_shifts,
    }
    count = len(batch.edit_tokens)
    padding = (0, power_above(count, 16, least=1024) - count)
    return {name: np.pad(array, padding, constant_values=rows) for name, array in edits.items()}


@partial(jax.jit, static_argnames="top_count")
def _sample(logits: Any, batch: dict[str, Any], top_count: int) -> tuple[Any, ...]:
    logits = logits.astype(jnp.float32)
    edited = _apply_masks(_apply_edits(logits, batch), batch)
    drawn = jax.vmap(_draw)(
        edited, batch["temperature"], batch["top_k"], batch["top_p"], batch["min_p"], batch["key"]
    )
    tokens = jnp.where(batch["forced"] >= 0, batch["forced"], drawn)

    logprobs = jax.nn.log_softmax(logits) if top_count else logits  # which nobody then reads
    top_logprobs, top_tokens = jax.lax.top_k(logprobs, top_count or 1)
    token_logprobs = jnp.take_along_axis(logprobs, tokens[:, None], axis=1)[:, 0]

    is_finite = jnp.isfinite(edited.max(-1))
    return jnp.where(is_finite, tokens, -1), token_logprobs, top_tokens, top_logprobs


def _apply_edits(logits: Any, batch: dict[str, Any]) -> Any:
    """Penalties and logit bias."""
    index = (batch["edit_rows"], batch["edit_tokens"])
    old = logits[index]
    scaled = jnp.where(old > 0, old / batch["edit_scales"], old * batch["edit_scales"])
    return logits.at[index].set(scaled + batch["edit_shifts"], mode="drop")


def _apply_masks(logits: Any, batch: dict[str, Any]) -> Any:
    if batch["masks"] is None:
        return logits
    tokens = jnp.arange(logits.shape[1])
    words = batch["masks"][:, tokens // 32]
    allowed = ((words >> (tokens % 32)) & 1) == 1
    unmasked = (batch["mask_rows"] < 0)[:, None]
    return jnp.where(allowed | unmasked, logits, -jnp.inf)


def _draw(logits: Any, temperature: Any, top_k: Any, top_p: Any, min_p: Any, key: Any) -> Any:
    """One row's token, by the Gumbel trick in its exponential form."""
    is_random = temperature > 0
    weights = jnp.exp((logits - logits.max()) / jnp.where(is_random, temperature, 1))

    top_k_threshold = jnp.where(top_k > 0, _threshold(logits, 1.0, top_k), _LOWEST)
    weights *= logits >= top_k_threshold
    nucleus_weight = top_p * weights.sum()
    top_p_threshold = jnp.where(top_p < 1, _threshold(logits, weights, nucleus_weight), _LOWEST)
    weights *= (logits >= top_p_threshold) & (weights >= min_p)

    scores = weights / _exponential_noise(len(logits), key)
    return jnp.where(is_random, scores, logits).argmax()


def _threshold(logits: Any, weights: Any, total: Any) -> Any:
    """The highest threshold that logits of this total weight reach, found bit by bit."""

    def try_bit(index: Any, bits: Any) -> Any:
        trial = bits | (_SIGN_BIT >> index.astype(jnp.uint32))
        trial_weight = jnp.where(logits >= _ordered_float(trial), weights, 0).sum()
        return jnp.where(trial_weight >= total, trial, bits)

    bits = jax.lax.fori_loop(0, 32, try_bit, jnp.uint32(0))
    return jnp.fmax(_ordered_float(bits), _LOWEST)


def _ordered_float(bits: Any) -> Any:
    """The float that an unsigned integer stands for, if those are ordered as floats are."""
    is_positive = (bits >> 31) == 1
    return jnp.where(is_positive, bits ^ _SIGN_BIT, ~bits).view(jnp.float32)


def _exponential_noise(vocab: int, key: Any) -> Any:
    """`-log(1 - u)` for each token's uniform `u`."""
    first, second = key.view(jnp.uint32)
    tokens = jnp.arange(vocab, dtype=jnp.uint32)
    bits = _mix(_mix(tokens + first) ^ second)
    u = jnp.minimum((bits.astype(jnp.float32) + 0.5) * 2.0**-32, 1 - 2.0**-24)
    return -jnp.log1p(-u)


def _mix(z: Any) -> Any:
    """MurmurHash3's 32-bit finaliser."""
    z = (z ^ (z >> 16)) * jnp.uint32(0x85EBCA6B)
    z = (z ^ (z >> 13)) * jnp.uint32(0xC2B2AE35)
    return z ^ (z >> 16)
