"""Sampling in plain torch, as `SampleBatch` defines it."""

from functools import partial

import numpy as np
import torch
from torch import Tensor

from xllm.backend.sampling import SampleBatch, Sampled


def sample(logits: Tensor, batch: SampleBatch) -> Sampled:
    logits = logits.float()
    edited = _mask(_edit(logits, batch), batch)
    best, tokens = edited.max(dim=-1)
    if batch.temperature.any():
        tokens = torch.where(
            torch.tensor(batch.temperature > 0, device=logits.device), _draw(edited, batch), tokens
        )
    forced = torch.tensor(batch.forced, device=logits.device)
    tokens = torch.where(forced >= 0, forced, tokens)
    logprobs = logits.log_softmax(-1) if batch.most_logprobs >= 0 else logits
    top = logprobs.topk(max(batch.most_logprobs, 0))
    chosen = logprobs.gather(1, tokens[:, None])[:, 0]
    return Sampled(torch.where(best.isfinite(), tokens, -1), chosen, top.indices, top.values)


def _edit(logits: Tensor, batch: SampleBatch) -> Tensor:
    tensor = partial(torch.tensor, device=logits.device)
    at = (
        tensor(np.repeat(np.arange(len(logits)), np.diff(batch.edit_starts))),
        tensor(batch.edit_tokens),
    )
    values, scales = logits[at], tensor(batch.edit_scales)
    return logits.index_put(
        at, torch.where(values > 0, values / scales, values * scales) + tensor(batch.edit_shifts)
    )


def _mask(logits: Tensor, batch: SampleBatch) -> Tensor:
    if not len(batch.masks):
        return logits
    rows, masks = (
        torch.tensor(each, device=logits.device) for each in (batch.mask_rows, batch.masks)
    )
    tokens = torch.arange(logits.shape[1], device=logits.device)
    banned = (masks[:, tokens // 32] >> tokens % 32) & 1 == 0
    return logits.masked_fill(banned[rows] & (rows >= 0)[:, None], -torch.inf)


def _draw(logits: Tensor, batch: SampleBatch) -> Tensor:
    temperature, top_k, top_p, min_p = (
        torch.tensor(column, device=logits.device)[:, None]
        for column in (batch.temperature, batch.top_k, batch.top_p, batch.min_p)
    )
    vocab = logits.shape[1]
    weights = (
        (logits - logits.amax(-1, keepdim=True)) / torch.where(temperature > 0, temperature, 1)
    ).exp()
    if batch.top_k.any() or (batch.top_p < 1).any():
        ordered, order = logits.sort(descending=True)
        kth = ordered.gather(1, torch.where(top_k > 0, top_k, vocab).clamp(max=vocab).long() - 1)
        mass = (weights.gather(1, order) * (ordered >= kth)).cumsum(-1)
        last = torch.where(
            top_p < 1, (mass < top_p * mass[:, -1:]).sum(-1, keepdim=True), vocab - 1
        )
        weights = weights * (logits >= torch.maximum(kth, ordered.gather(1, last)))
    waits = -torch.log1p(-_uniform(torch.tensor(batch.key, device=logits.device), vocab))
    return (weights * (weights >= min_p) / waits).argmax(-1)


def _uniform(key: Tensor, vocab: int) -> Tensor:
    bits = _mix(
        _mix(torch.arange(vocab, dtype=torch.int32, device=key.device) + key[:, :1]) ^ key[:, 1:]
    )
    return ((_shifted(bits, 16) * 65536.0 + (bits & 0xFFFF) + 0.5) / 2**32).clamp(max=1 - 2**-24)


def _mix(z: Tensor) -> Tensor:
    """In int32, whose products wrap as unsigned ones do."""
    z = (z ^ _shifted(z, 16)) * (0x85EBCA6B - 2**32)
    z = (z ^ _shifted(z, 13)) * (0xC2B2AE35 - 2**32)
    return z ^ _shifted(z, 16)


def _shifted(z: Tensor, bits: int) -> Tensor:
    return (z >> bits) & ((1 << 32 - bits) - 1)
