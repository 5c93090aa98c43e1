"""Sampling in plain torch, as `SampleBatch` defines it."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from xllm.backend.sampling import SampleBatch, Sampled

Nucleus = Callable[[Tensor, Tensor], Tensor]
"""The top-p filter: float32 logits and each row's p in, logits with the rest at minus infinity out.

A row's maximum is 0. The filter may drop tokens that tie with the least one that it keeps, and may
overwrite its input.
"""


class _Arrays(NamedTuple):
    """Those of a `SampleBatch`, on the device, with a row for each edit."""

    edit_rows: Tensor
    edit_tokens: Tensor
    edit_scales: Tensor
    edit_shifts: Tensor
    mask_rows: Tensor
    masks: Tensor
    forced: Tensor
    temperature: Tensor
    top_k: Tensor
    top_p: Tensor
    min_p: Tensor
    key: Tensor


def _sorted_nucleus(logits: Tensor, top_p: Tensor) -> Tensor:
    ordered = logits.sort(descending=True).values
    mass = ordered.exp().cumsum(-1)
    short_of_p = (mass < top_p[:, None] * mass[:, -1:]).sum(-1, keepdim=True)
    return logits.masked_fill(logits < ordered.gather(1, short_of_p), -torch.inf)


def sample(
    logits: Tensor,
    batch: SampleBatch,
    *,
    nucleus: Nucleus = _sorted_nucleus,
    send: Callable[..., list[Tensor]] | None = None,
) -> Sampled:
    """The reference's sampler. A backend may give it a top-p kernel and a `Sender`."""
    on_host = _host_arrays(batch)
    if send:
        arrays = _Arrays(*send(*on_host))
    else:
        arrays = _Arrays(*(torch.tensor(array).to(logits.device) for array in on_host))

    logits = logits.float()
    edited = _mask(_edit(logits, arrays), arrays)
    best, tokens = edited.max(dim=-1)
    if batch.temperature.any():
        drawn = _draw(edited, best, batch, arrays, nucleus)
        tokens = torch.where(arrays.temperature > 0, drawn, tokens)
    tokens = torch.where(arrays.forced >= 0, arrays.forced, tokens)

    logprobs = logits.log_softmax(-1) if batch.most_logprobs >= 0 else logits
    top = logprobs.topk(max(batch.most_logprobs, 0))
    chosen = logprobs.gather(1, tokens[:, None])[:, 0]
    return Sampled(torch.where(best.isfinite(), tokens, -1), chosen, top.indices, top.values)


def likeliest_allowed(logits: Tensor, batch: SampleBatch) -> list[Tensor]:
    """For beam search: each row's best tokens, their logprobs, and those after edits and masks.

    As in Transformers, the edits are made to the logprobs, which are not normalized again.
    """
    arrays = _Arrays(*(torch.tensor(array).to(logits.device) for array in _host_arrays(batch)))
    logprobs = logits.float().log_softmax(-1)
    edited = _mask(_edit(logprobs, arrays), arrays)
    top = edited.topk(min(batch.most_logprobs, logits.shape[1]))
    return [top.indices, logprobs.gather(1, top.indices), top.values]


def _host_arrays(batch: SampleBatch) -> list[NDArray[Any]]:
    rows = np.arange(len(batch.forced), dtype=np.int32)
    edit_rows = np.repeat(rows, np.diff(batch.edit_starts))
    return [edit_rows, *(getattr(batch, name) for name in _Arrays._fields[1:])]


def _edit(logits: Tensor, arrays: _Arrays) -> Tensor:
    """Apply penalties and biases."""
    if not len(arrays.edit_rows):
        return logits
    indices = arrays.edit_rows, arrays.edit_tokens
    values = logits[indices]
    scaled = torch.where(values > 0, values / arrays.edit_scales, values * arrays.edit_scales)
    return logits.index_put(indices, scaled + arrays.edit_shifts)


def _mask(logits: Tensor, arrays: _Arrays) -> Tensor:
    """Rule out the tokens that a grammar does not allow."""
    if not len(arrays.masks):
        return logits
    tokens = torch.arange(logits.shape[1], device=logits.device)
    bits = (arrays.masks[:, tokens // 32] >> (tokens % 32)) & 1
    banned = (bits[arrays.mask_rows] == 0) & (arrays.mask_rows >= 0)[:, None]
    return logits.masked_fill(banned, -torch.inf)


def _draw(
    logits: Tensor, best: Tensor, batch: SampleBatch, arrays: _Arrays, nucleus: Nucleus
) -> Tensor:
    """Sample each row with the Gumbel trick."""
    vocab_size = logits.shape[1]
    if batch.top_k.any():
        logits = _keep_top_k(logits, arrays.top_k, min(int(batch.top_k.max()), vocab_size))

    temperature = torch.where(arrays.temperature > 0, arrays.temperature, 1)
    scaled = (logits - best[:, None]) / temperature[:, None]
    weights = scaled.exp()
    if (batch.top_p < 1).any():
        is_dropped = nucleus(scaled, arrays.top_p).exp() == 0
        least = logits.masked_fill(is_dropped, torch.inf).amin(-1, keepdim=True)  # so ties stay
        weights = weights * ((logits >= least) | (arrays.top_p >= 1)[:, None])
    weights = weights * (weights >= arrays.min_p[:, None])

    exponential = -torch.log1p(-_uniform(arrays.key, vocab_size))
    return (weights / exponential).argmax(-1)


def _keep_top_k(logits: Tensor, top_k: Tensor, largest_k: int) -> Tensor:
    k = top_k[:, None].clamp(1, largest_k).long()
    kth = logits.topk(largest_k).values.gather(1, k - 1)
    return logits.masked_fill((logits < kth) & (top_k > 0)[:, None], -torch.inf)


def _uniform(key: Tensor, vocab_size: int) -> Tensor:
    tokens = torch.arange(vocab_size, dtype=torch.int32, device=key.device)
    bits = _mix(_mix(tokens + key[:, :1]) ^ key[:, 1:])
    unsigned = _shift_right(bits, 16) * 65536.0 + (bits & 0xFFFF)
    return ((unsigned + 0.5) / 2**32).clamp(max=1 - 2**-24)


def _mix(z: Tensor) -> Tensor:
    """MurmurHash3's finaliser in int32, whose products wrap as unsigned ones do."""
    z = (z ^ _shift_right(z, 16)) * (0x85EBCA6B - 2**32)
    z = (z ^ _shift_right(z, 13)) * (0xC2B2AE35 - 2**32)
    return z ^ _shift_right(z, 16)


def _shift_right(z: Tensor, bits: int) -> Tensor:
    """A logical shift: the sign does not spread."""
    return (z >> bits) & ((1 << (32 - bits)) - 1)
