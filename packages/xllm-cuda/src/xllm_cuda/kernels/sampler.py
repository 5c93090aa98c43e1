"""Sampling without a sort, a row to a program.

The maxima of the program's lanes give a bound that few tokens reach. Those are gathered, and the
exact cuts of top-k and top-p are found among them, bit by bit.
"""

import torch
import triton.language as tl
from torch import Tensor

from xllm.backend import SampleBatch, Sampled
from xllm.backend.accelerator import Sender, power_above
from xllm_cuda.kernels import kernel

_LOWEST = tl.constexpr(-3e38)


@kernel
def _level(bits: tl.tensor) -> tl.tensor:
    """The float that an unsigned integer stands for, if those are ordered as floats are."""
    return tl.where((bits >> 31) != 0, bits ^ 0x80000000, bits ^ 0xFFFFFFFF).to(
        tl.float32, bitcast=True
    )


@kernel
def _weights(values: tl.tensor, peak: tl.tensor, sharpness: tl.tensor) -> tl.tensor:
    """Unnormalised probabilities; with a sharpness of 0, a 1 for each finite value."""
    return tl.where(
        values >= _LOWEST, tl.exp((tl.maximum(values, _LOWEST) - peak) * sharpness), 0.0
    )


@kernel
def _mass(
    values: tl.tensor,
    count: tl.tensor,
    bound: tl.tensor,
    peak: tl.tensor,
    sharpness: tl.tensor,
    BLOCK: tl.constexpr,
) -> tl.tensor:
    total = tl.zeros((BLOCK,), tl.float32)
    for start in range(0, count, BLOCK):
        at = start + tl.arange(0, BLOCK)
        block = tl.load(values + at, at < count, -float("inf"))
        total += tl.where(block >= bound, _weights(block, peak, sharpness), 0.0)
    return tl.sum(total)


@kernel
def _cut(
    values: tl.tensor,
    count: tl.tensor,
    target: tl.tensor,
    peak: tl.tensor,
    sharpness: tl.tensor,
    BLOCK: tl.constexpr,
) -> tl.tensor:
    """The highest bound that values of total weight `target` reach."""
    bits, bit = tl.full((), 0, tl.uint32), tl.full((), 1 << 31, tl.uint32)
    for _ in range(32):
        enough = _mass(values, count, _level(bits | bit), peak, sharpness, BLOCK) >= target
        bits, bit = tl.where(enough, bits | bit, bits), bit >> 1
    return tl.where(_level(bits) > _LOWEST, _level(bits), _LOWEST)


@kernel
def _mix(z: tl.tensor) -> tl.tensor:
    z = (z ^ (z >> 16)) * 0x85EBCA6B
    z = (z ^ (z >> 13)) * 0xC2B2AE35
    return z ^ (z >> 16)


@kernel
def _wait(tokens: tl.tensor, key: tl.tensor) -> tl.tensor:
    """`-log(1 - u)`, by its series where `1 - u` would round."""
    bits = _mix(
        _mix(tokens.to(tl.uint32) + tl.load(key).to(tl.uint32)) ^ tl.load(key + 1).to(tl.uint32)
    )
    u = tl.minimum((bits.to(tl.float32) + 0.5) * 2.0**-32, 1 - 2.0**-24)
    return tl.where(u < 0.02, u * (1 + u * (1 / 2 + u * (1 / 3 + u / 4))), -tl.log(1 - u))


@kernel
def _sample(
    chosen: tl.tensor,
    values: tl.tensor,
    kept: tl.tensor,
    kept_tokens: tl.tensor,
    forced: tl.tensor,
    temperature: tl.tensor,
    top_k: tl.tensor,
    top_p: tl.tensor,
    min_p: tl.tensor,
    key: tl.tensor,
    edit_starts: tl.tensor,
    edit_tokens: tl.tensor,
    edit_scales: tl.tensor,
    edit_shifts: tl.tensor,
    mask_rows: tl.tensor,
    masks: tl.tensor,
    mask_stride: tl.tensor,
    VOCAB: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """`values` is a float32 copy of the logits, which this changes."""
    row, lanes = tl.program_id(0), tl.arange(0, BLOCK)
    values, kept, kept_tokens = (
        values + row * VOCAB,
        kept + row * (VOCAB + BLOCK),
        kept_tokens + row * VOCAB,
    )
    last_edit = tl.load(edit_starts + row + 1)
    for start in range(tl.load(edit_starts + row), last_edit, BLOCK):
        edits = start + lanes
        edited = values + tl.load(edit_tokens + edits, edits < last_edit, 0)
        old, scale = tl.load(edited), tl.load(edit_scales + edits, edits < last_edit, 1.0)
        shift = tl.load(edit_shifts + edits, edits < last_edit, 0.0)
        tl.store(edited, tl.where(old > 0, old / scale, old * scale) + shift, edits < last_edit)
    tl.debug_barrier()

    mask_row = tl.load(mask_rows + row)
    peaks, firsts = tl.full((BLOCK,), -float("inf"), tl.float32), lanes
    for start in range(0, VOCAB, BLOCK):
        at = start + lanes
        block = tl.load(values + at, at < VOCAB, -float("inf"))
        if mask_row >= 0:
            words = tl.load(masks + mask_row * mask_stride + at // 32, at < VOCAB, 0)
            block = tl.where(((words >> (at % 32)) & 1) != 0, block, -float("inf"))
            tl.store(values + at, block, at < VOCAB)
        firsts, peaks = tl.where(block > peaks, at, firsts), tl.where(block > peaks, block, peaks)
    peak = tl.max(peaks)
    token, finite = tl.min(tl.where(peaks == peak, firsts, VOCAB)), tl.abs(peak) < float("inf")

    if finite & (tl.load(temperature + row) > 0):
        sharpness, k, p = 1 / tl.load(temperature + row), tl.load(top_k + row), tl.load(top_p + row)
        limited, bound, target = (
            (k > 0) & (k < VOCAB),
            tl.full((), _LOWEST, tl.float32),
            tl.full((), 0, tl.float32),
        )
        tl.store(kept + VOCAB + lanes, peaks)
        tl.debug_barrier()
        if limited:
            bound = _cut(kept + VOCAB, BLOCK, k, peak, 0.0, BLOCK)
        elif p < 1:
            target = p * _mass(values, VOCAB, bound, peak, sharpness, BLOCK)
            bound = _cut(kept + VOCAB, BLOCK, target, peak, sharpness, BLOCK)

        count = 0 * k
        for start in range(0, VOCAB, BLOCK):
            at = start + lanes
            block = tl.load(values + at, at < VOCAB, -float("inf"))
            reaches = (block >= bound).to(tl.int32)
            places = count + tl.cumsum(reaches, 0) - 1
            tl.store(kept + places, block, reaches != 0)
            tl.store(kept_tokens + places, at, reaches != 0)
            count += tl.sum(reaches)
        tl.debug_barrier()

        if limited:
            bound = _cut(kept, count, k, peak, 0.0, BLOCK)
            target = p * _mass(kept, count, bound, peak, sharpness, BLOCK)
        if p < 1:
            bound = tl.maximum(bound, _cut(kept, count, target, peak, sharpness, BLOCK))
        bests, leaders = tl.full((BLOCK,), 0, tl.float32), lanes
        for start in range(0, count, BLOCK):
            at = start + lanes
            block, tokens = (
                tl.load(kept + at, at < count, -float("inf")),
                tl.load(kept_tokens + at, at < count, 0),
            )
            weights = _weights(block, peak, sharpness)
            speeds = tl.where(
                (block >= bound) & (weights >= tl.load(min_p + row)),
                weights / _wait(tokens, key + 2 * row),
                0.0,
            )
            leaders, bests = tl.where(speeds > bests, tokens, leaders), tl.maximum(speeds, bests)
        token = tl.min(tl.where(bests == tl.max(bests), leaders, VOCAB))
    token = tl.where(tl.load(forced + row) >= 0, tl.load(forced + row), token)
    tl.store(chosen + row, tl.where(finite, token, -1))


class RowSampler:
    def __init__(self, send: Sender) -> None:
        self._send = send

    def __call__(self, logits: Tensor, batch: SampleBatch) -> Sampled:
        (rows, vocab), values = (
            logits.shape,
            logits.to(torch.float32, memory_format=torch.contiguous_format, copy=True),
        )
        block = min(power_above(vocab), 4096)
        settings = batch.forced, batch.temperature, batch.top_k, batch.top_p, batch.min_p, batch.key
        edits = batch.edit_starts, batch.edit_tokens, batch.edit_scales, batch.edit_shifts
        tokens, scratch = (
            values.new_empty(rows, dtype=torch.int32),
            values.new_empty(rows, vocab + block),
        )
        _sample[rows,](
            *(tokens, values, scratch, torch.empty_like(values, dtype=torch.int32)),
            *self._send(*settings, *edits, batch.mask_rows, batch.masks),
            *(batch.masks.shape[1], vocab, block),
            num_warps=min(max(block // 256, 1), 16),
        )
        if batch.most_logprobs < 0:
            return Sampled(tokens, values[:, 0], tokens[:, None][:, :0], values[:, :0])
        logprobs = logits.log_softmax(-1, dtype=torch.float32)
        top = logprobs.topk(batch.most_logprobs)
        return Sampled(
            tokens,
            logprobs.gather(1, tokens.clamp(min=0).long()[:, None])[:, 0],
            top.indices,
            top.values,
        )
