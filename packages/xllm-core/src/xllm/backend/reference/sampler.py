"""Sampling in plain torch, as `SampleBatch` defines it."""

import numpy as np
import torch
from torch import Tensor

from xllm.backend.sampling import SampleBatch, Sampled


def sample(logits: Tensor, batch: SampleBatch) -> Sampled:
    logits = logits.float()
    edited = _mask(_edit(logits, batch), batch)
    best, tokens = edited.max(dim=-1)
    if batch.temperature.any():
        is_random = torch.tensor(batch.temperature > 0, device=logits.device)
        tokens = torch.where(is_random, _draw(edited, batch), tokens)
    forced = torch.tensor(batch.forced, device=logits.device)
    tokens = torch.where(forced >= 0, forced, tokens)

    logprobs = logits.log_softmax(-1) if batch.most_logprobs >= 0 else logits
    top = logprobs.topk(max(batch.most_logprobs, 0))
    chosen = logprobs.gather(1, tokens[:, None])[:, 0]
    return Sampled(torch.where(best.isfinite(), tokens, -1), chosen, top.indices, top.values)


def _edit(logits: Tensor, batch: SampleBatch) -> Tensor:
    """Apply penalties and biases."""
    device = logits.device
    rows = np.repeat(np.arange(len(logits)), np.diff(batch.edit_starts))
    indices = torch.tensor(rows, device=device), torch.tensor(batch.edit_tokens, device=device)
    scales = torch.tensor(batch.edit_scales, device=device)
    shifts = torch.tensor(batch.edit_shifts, device=device)

    values = logits[indices]
    scaled = torch.where(values > 0, values / scales, values * scales)
    return logits.index_put(indices, scaled + shifts)


def _mask(logits: Tensor, batch: SampleBatch) -> Tensor:
    """Rule out the tokens that a grammar does not allow."""
    if not len(batch.masks):
        return logits
    mask_rows = torch.tensor(batch.mask_rows, device=logits.device)
    masks = torch.tensor(batch.masks, device=logits.device)
    tokens = torch.arange(logits.shape[1], device=logits.device)

    bits = (masks[:, tokens // 32] >> (tokens % 32)) & 1
    banned = (bits[mask_rows] == 0) & (mask_rows >= 0)[:, None]
    return logits.masked_fill(banned, -torch.inf)


def _draw(logits: Tensor, batch: SampleBatch) -> Tensor:
    """Sample each row with the Gumbel trick."""
    temperature, top_k, top_p, min_p = (
        torch.tensor(column, device=logits.device)[:, None]
        for column in (batch.temperature, batch.top_k, batch.top_p, batch.min_p)
    )
    shifted = logits - logits.amax(-1, keepdim=True)
    weights = (shifted / torch.where(temperature > 0, temperature, 1)).exp()
    if batch.top_k.any() or (batch.top_p < 1).any():
        weights = weights * (logits >= _threshold(logits, weights, top_k, top_p))
    weights = weights * (weights >= min_p)

    key = torch.tensor(batch.key, device=logits.device)
    exponential = -torch.log1p(-_uniform(key, logits.shape[1]))
    return (weights / exponential).argmax(-1)


def _threshold(logits: Tensor, weights: Tensor, top_k: Tensor, top_p: Tensor) -> Tensor:
    """The least logit of each row that top-k and then top-p keep."""
    vocab_size = logits.shape[1]
    ordered, order = logits.sort(descending=True)
    k = torch.where(top_k > 0, top_k, vocab_size).clamp(max=vocab_size).long()
    kth = ordered.gather(1, k - 1)

    mass = (weights.gather(1, order) * (ordered >= kth)).cumsum(-1)
    short_of_p = (mass < top_p * mass[:, -1:]).sum(-1, keepdim=True)
    last = torch.where(top_p < 1, short_of_p, vocab_size - 1)
    return torch.maximum(kth, ordered.gather(1, last))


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
