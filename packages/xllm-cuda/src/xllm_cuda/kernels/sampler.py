"""Sampling without a sort, a row to a program.

The maxima of the program's lanes give a threshold that few tokens reach. Those candidates are
gathered, the exact thresholds of top-k and top-p are found among them by binary search, and a token
is drawn with the Gumbel trick. `SampleBatch` defines the result.
"""

import torch
import triton.language as tl
from torch import Tensor

from xllm.backend import SampleBatch, Sampled
from xllm.backend.accelerator import Sender, power_above
from xllm_cuda.kernels import Varying, kernel, warps_for

_LOWEST = tl.constexpr(-3e38)
_MAX_BLOCK = 4096
_BATCH_ARRAYS = (
    "forced",
    "temperature",
    "top_k",
    "top_p",
    "min_p",
    "key",
    "edit_starts",
    "edit_tokens",
    "edit_scales",
    "edit_shifts",
    "mask_rows",
    "masks",
)
"""The fields of `SampleBatch` that the kernel takes, under the same names."""


@kernel
def _ordered_float(bits: tl.tensor) -> tl.tensor:
    """The float that an unsigned integer stands for, if those are ordered as floats are."""
    is_positive = (bits >> 31) != 0
    float_bits = tl.where(is_positive, bits ^ 0x80000000, bits ^ 0xFFFFFFFF)
    return float_bits.to(tl.float32, bitcast=True)


@kernel
def _weights(logits: tl.tensor, maximum: tl.tensor, beta: tl.tensor) -> tl.tensor:
    """Unnormalised probabilities at the inverse temperature `beta`. At 0, finite logits weigh 1."""
    is_finite = logits >= _LOWEST
    weights = tl.exp((tl.maximum(logits, _LOWEST) - maximum) * beta)
    return tl.where(is_finite, weights, 0.0)


@kernel
def _weight_above(
    logits: tl.tensor,
    count: tl.tensor,
    threshold: tl.tensor,
    maximum: tl.tensor,
    beta: tl.tensor,
    BLOCK: tl.constexpr,
) -> tl.tensor:
    """The total weight of those of `count` logits that reach the threshold."""
    total = tl.zeros((BLOCK,), tl.float32)
    for start in range(0, count, BLOCK):
        offsets = start + tl.arange(0, BLOCK)
        block = tl.load(logits + offsets, offsets < count, -float("inf"))
        total += tl.where(block >= threshold, _weights(block, maximum, beta), 0.0)
    return tl.sum(total)


@kernel
def _threshold(
    logits: tl.tensor,
    count: tl.tensor,
    weight: tl.tensor,
    maximum: tl.tensor,
    beta: tl.tensor,
    BLOCK: tl.constexpr,
) -> tl.tensor:
    """The highest threshold that logits of this total weight reach, found bit by bit."""
    bits = tl.full((), 0, tl.uint32)
    bit = tl.full((), 1 << 31, tl.uint32)
    for _ in range(32):
        trial = bits | bit
        trial_weight = _weight_above(logits, count, _ordered_float(trial), maximum, beta, BLOCK)
        bits = tl.where(trial_weight >= weight, trial, bits)
        bit >>= 1
    threshold = _ordered_float(bits)
    return tl.where(threshold > _LOWEST, threshold, _LOWEST)


@kernel
def _mix(z: tl.tensor) -> tl.tensor:
    """MurmurHash3's 32-bit finaliser."""
    z = (z ^ (z >> 16)) * 0x85EBCA6B
    z = (z ^ (z >> 13)) * 0xC2B2AE35
    return z ^ (z >> 16)


@kernel
def _exponential_noise(tokens: tl.tensor, key: tl.tensor) -> tl.tensor:
    """`-log(1 - u)` for each token's uniform `u`, by its series where `1 - u` would round."""
    bits = _mix(tokens.to(tl.uint32) + tl.load(key).to(tl.uint32))
    bits = _mix(bits ^ tl.load(key + 1).to(tl.uint32))
    u = tl.minimum((bits.to(tl.float32) + 0.5) * 2.0**-32, 1 - 2.0**-24)
    series = u * (1 + u * (1 / 2 + u * (1 / 3 + u / 4)))
    return tl.where(u < 0.02, series, -tl.log(1 - u))


@kernel
def _apply_edits(
    logits: tl.tensor,
    starts: tl.tensor,
    tokens: tl.tensor,
    scales: tl.tensor,
    shifts: tl.tensor,
    BLOCK: tl.constexpr,
) -> None:
    """Penalties and logit bias, in place: the edits from `starts[0]` to `starts[1]`."""
    end = tl.load(starts + 1)
    for start in range(tl.load(starts), end, BLOCK):
        edits = start + tl.arange(0, BLOCK)
        mask = edits < end
        pointers = logits + tl.load(tokens + edits, mask, 0)
        old = tl.load(pointers)
        scale = tl.load(scales + edits, mask, 1.0)
        shift = tl.load(shifts + edits, mask, 0.0)
        tl.store(pointers, tl.where(old > 0, old / scale, old * scale) + shift, mask)
    tl.debug_barrier()


@kernel
def _mask_and_find_maxima(
    logits: tl.tensor,
    masks: tl.tensor,
    mask_stride: tl.tensor,
    mask_row: tl.tensor,
    VOCAB: tl.constexpr,
    BLOCK: tl.constexpr,
) -> tl.tensor:
    """Applies any token mask in place. Returns each lane's maximum, and its first token with it."""
    lanes = tl.arange(0, BLOCK)
    lane_maxima = tl.full((BLOCK,), -float("inf"), tl.float32)
    lane_tokens = lanes
    for start in range(0, VOCAB, BLOCK):
        tokens = start + lanes
        block = tl.load(logits + tokens, tokens < VOCAB, -float("inf"))
        if mask_row >= 0:
            words = tl.load(masks + mask_row * mask_stride + tokens // 32, tokens < VOCAB, 0)
            allowed = ((words >> (tokens % 32)) & 1) != 0
            block = tl.where(allowed, block, -float("inf"))
            tl.store(logits + tokens, block, tokens < VOCAB)
        is_higher = block > lane_maxima
        lane_tokens = tl.where(is_higher, tokens, lane_tokens)
        lane_maxima = tl.where(is_higher, block, lane_maxima)
    return lane_maxima, lane_tokens


@kernel
def _gather_candidates(
    candidates: tl.tensor,
    candidate_tokens: tl.tensor,
    logits: tl.tensor,
    threshold: tl.tensor,
    VOCAB: tl.constexpr,
    BLOCK: tl.constexpr,
) -> tl.tensor:
    """Compacts the logits that reach the threshold, with their tokens. Returns how many do."""
    count = tl.full((), 0, tl.int32)
    for start in range(0, VOCAB, BLOCK):
        tokens = start + tl.arange(0, BLOCK)
        block = tl.load(logits + tokens, tokens < VOCAB, -float("inf"))
        kept = (block >= threshold).to(tl.int32)
        indices = count + tl.cumsum(kept, 0) - 1
        tl.store(candidates + indices, block, kept != 0)
        tl.store(candidate_tokens + indices, tokens, kept != 0)
        count += tl.sum(kept)
    tl.debug_barrier()
    return count


@kernel
def _draw(
    candidates: tl.tensor,
    candidate_tokens: tl.tensor,
    count: tl.tensor,
    threshold: tl.tensor,
    min_p: tl.tensor,
    maximum: tl.tensor,
    beta: tl.tensor,
    key: tl.tensor,
    VOCAB: tl.constexpr,
    BLOCK: tl.constexpr,
) -> tl.tensor:
    """The Gumbel trick in its exponential form: the highest weight over noise wins."""
    lanes = tl.arange(0, BLOCK)
    lane_scores = tl.zeros((BLOCK,), tl.float32)
    lane_tokens = lanes
    for start in range(0, count, BLOCK):
        offsets = start + lanes
        block = tl.load(candidates + offsets, offsets < count, -float("inf"))
        tokens = tl.load(candidate_tokens + offsets, offsets < count, 0)
        weights = _weights(block, maximum, beta)
        kept = (block >= threshold) & (weights >= min_p)
        scores = tl.where(kept, weights / _exponential_noise(tokens, key), 0.0)
        lane_tokens = tl.where(scores > lane_scores, tokens, lane_tokens)
        lane_scores = tl.maximum(scores, lane_scores)
    return tl.min(tl.where(lane_scores == tl.max(lane_scores), lane_tokens, VOCAB))


@kernel
def _sample(
    out: tl.tensor,
    logits: tl.tensor,
    candidates: tl.tensor,
    candidate_tokens: tl.tensor,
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
    mask_stride: Varying,
    VOCAB: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """`logits` is a float32 copy, which this changes. The two arrays of candidates are scratch."""
    row = tl.program_id(0)
    logits += row * VOCAB
    candidates += row * (VOCAB + BLOCK)
    candidate_tokens += row * VOCAB
    saved_maxima = candidates + VOCAB

    _apply_edits(logits, edit_starts + row, edit_tokens, edit_scales, edit_shifts, BLOCK)
    mask_row = tl.load(mask_rows + row)
    lane_maxima, lane_tokens = _mask_and_find_maxima(
        logits, masks, mask_stride, mask_row, VOCAB, BLOCK
    )
    maximum = tl.max(lane_maxima)
    token = tl.min(tl.where(lane_maxima == maximum, lane_tokens, VOCAB))  # the greedy choice
    is_finite = tl.abs(maximum) < float("inf")

    row_temperature = tl.load(temperature + row)
    if is_finite & (row_temperature > 0):
        beta = 1 / row_temperature
        k = tl.load(top_k + row)
        p = tl.load(top_p + row)
        has_top_k = (k > 0) & (k < VOCAB)

        # The lanes' maxima are some of the logits, so their threshold is at most the true one.
        threshold = tl.full((), _LOWEST, tl.float32)
        nucleus_weight = tl.full((), 0, tl.float32)
        tl.store(saved_maxima + tl.arange(0, BLOCK), lane_maxima)
        tl.debug_barrier()
        if has_top_k:
            threshold = _threshold(saved_maxima, BLOCK, k, maximum, 0.0, BLOCK)
        elif p < 1:
            nucleus_weight = p * _weight_above(logits, VOCAB, threshold, maximum, beta, BLOCK)
            threshold = _threshold(saved_maxima, BLOCK, nucleus_weight, maximum, beta, BLOCK)
        count = _gather_candidates(candidates, candidate_tokens, logits, threshold, VOCAB, BLOCK)

        # The exact thresholds. Top-p applies to what top-k leaves.
        if has_top_k:
            threshold = _threshold(candidates, count, k, maximum, 0.0, BLOCK)
            nucleus_weight = p * _weight_above(candidates, count, threshold, maximum, beta, BLOCK)
        if p < 1:
            nucleus = _threshold(candidates, count, nucleus_weight, maximum, beta, BLOCK)
            threshold = tl.maximum(threshold, nucleus)

        token = _draw(
            candidates,
            candidate_tokens,
            count,
            threshold,
            min_p=tl.load(min_p + row),
            maximum=maximum,
            beta=beta,
            key=key + 2 * row,
            VOCAB=VOCAB,
            BLOCK=BLOCK,
        )

    forced_token = tl.load(forced + row)
    token = tl.where(forced_token >= 0, forced_token, token)
    tl.store(out + row, tl.where(is_finite, token, -1))


@kernel
def _log_softmax(logits: tl.tensor, VOCAB: tl.constexpr, BLOCK: tl.constexpr) -> None:
    """In place. Torch's own sums in an order that depends on where a row lies in memory."""
    logits += tl.program_id(0).to(tl.int64) * VOCAB
    lanes = tl.arange(0, BLOCK)
    maxima = tl.full((BLOCK,), -float("inf"), tl.float32)
    for start in range(0, VOCAB, BLOCK):
        tokens = start + lanes
        maxima = tl.maximum(maxima, tl.load(logits + tokens, tokens < VOCAB, -float("inf")))
    maximum = tl.max(maxima)

    log_total = tl.log(_weight_above(logits, VOCAB, _LOWEST, maximum, 1.0, BLOCK))
    for start in range(0, VOCAB, BLOCK):
        tokens = start + lanes
        block = tl.load(logits + tokens, tokens < VOCAB)
        tl.store(logits + tokens, block - maximum - log_total, tokens < VOCAB)


def _likeliest(logprobs: Tensor, count: int) -> Tensor:
    """The tokens of `topk`, with ties in order. Torch's order may change with the batch."""
    costs = logprobs.abs().view(torch.int32).long()  # the bits of positive floats are in order
    tokens = torch.arange(logprobs.shape[1], device=logprobs.device)
    return (costs << 32 | tokens).topk(count, largest=False).indices


class RowSampler:
    """The sampler: one kernel for the tokens, one for the logprobs, and torch for the likeliest."""

    def __init__(self, send: Sender, *, stable_ties: bool = False) -> None:
        self._send = send
        self._stable_ties = stable_ties

    def __call__(self, logits: Tensor, batch: SampleBatch) -> Sampled:
        rows, vocab = logits.shape
        block = min(power_above(vocab), _MAX_BLOCK)
        copy = logits.to(torch.float32, memory_format=torch.contiguous_format, copy=True)
        tokens = copy.new_empty(rows, dtype=torch.int32)
        arrays = self._send(*(getattr(batch, name) for name in _BATCH_ARRAYS))
        _sample[rows,](
            out=tokens,
            logits=copy,
            candidates=copy.new_empty(rows, vocab + block),
            candidate_tokens=torch.empty_like(copy, dtype=torch.int32),
            **dict(zip(_BATCH_ARRAYS, arrays, strict=True)),
            mask_stride=batch.masks.shape[1],
            VOCAB=vocab,
            BLOCK=block,
            num_warps=warps_for(block),
        )

        count = batch.most_logprobs
        if count < 0:  # nobody reads the rest, so views of the right shapes will do
            return Sampled(tokens, copy[:, 0], tokens[:, None][:, :0], copy[:, :0])

        logprobs = copy.copy_(logits)
        _log_softmax[rows,](logits=logprobs, VOCAB=vocab, BLOCK=block, num_warps=warps_for(block))
        top = _likeliest(logprobs, count) if self._stable_ties else logprobs.topk(count).indices
        chosen = logprobs.gather(1, tokens.clamp(0, vocab - 1).long()[:, None])
        return Sampled(tokens, chosen[:, 0], top, logprobs.gather(1, top))
