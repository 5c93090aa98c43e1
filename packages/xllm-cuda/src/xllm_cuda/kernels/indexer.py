"""The indexer of sparse attention: scores of a row's keys, and a radix select of the highest.

Scores pass between the two as integers that are ordered as the floats are. A row of the table
`tokens` has the token's position, and where its sequence's pages start.
"""

import triton.language as tl

from xllm_cuda.kernels import Varying, kernel
from xllm_cuda.kernels.attention import load_channels, slots_of

TOKEN_FIELDS = tl.constexpr(2)

_DIGIT_BITS = tl.constexpr(8)
_DIGITS = tl.constexpr(256)
_SIGN_BIT = tl.constexpr(0x80000000)
_ALL_BITS = tl.constexpr(0xFFFFFFFF)


@kernel
def _ordered_bits(scores: tl.tensor) -> tl.tensor:
    """Unsigned integers in the scores' order. Both zeros become one."""
    bits = tl.where(scores == 0, 0.0, scores).to(tl.uint32, bitcast=True)
    return bits ^ tl.where(bits >= _SIGN_BIT, _ALL_BITS, _SIGN_BIT).to(tl.uint32)


@kernel
def score(
    scores: tl.tensor,
    scores_stride: Varying,
    q: tl.tensor,
    q_stride: tl.tensor,
    weights: Varying,
    weights_stride: Varying,
    cache: tl.tensor,
    pages: tl.tensor,
    tokens: Varying,
    top_k: Varying,
    HEADS: tl.constexpr,
    HEAD_SIZE: tl.constexpr,
    PAGE_SIZE: tl.constexpr,
    BLOCK_HEADS: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
    BLOCK_KEYS: tl.constexpr,
) -> None:
    """The programs of one row take its blocks of keys in turn."""
    row = tl.program_id(0).to(tl.int64)
    position = tl.load(tokens + row * TOKEN_FIELDS)
    pages += tl.load(tokens + row * TOKEN_FIELDS + 1)
    first_key = tl.program_id(1) * BLOCK_KEYS
    if (position < top_k) | (position < first_key):
        return

    heads = tl.arange(0, BLOCK_HEADS)
    query_starts = q + row * q_stride + tl.minimum(heads, HEADS - 1) * HEAD_SIZE
    queries = load_channels(query_starts, HEAD_SIZE, BLOCK_SIZE)
    factors = tl.load(weights + row * weights_stride + heads, heads < HEADS, 0.0).to(tl.float32)

    for start in range(first_key, position + 1, tl.num_programs(1) * BLOCK_KEYS):
        positions = start + tl.arange(0, BLOCK_KEYS)
        slots = slots_of(pages, tl.minimum(positions, position), PAGE_SIZE)
        keys = load_channels(cache + slots * HEAD_SIZE, HEAD_SIZE, BLOCK_SIZE)
        products = tl.dot(keys, tl.trans(queries), input_precision="ieee")
        totals = tl.sum(tl.maximum(products, 0.0) * factors[None, :], 1)
        bits = _ordered_bits(totals).to(tl.int32, bitcast=True)
        tl.store(scores + row * scores_stride + positions, bits, positions <= position)


@kernel
def _load_scores(scores: tl.tensor, positions: tl.tensor, count: tl.tensor) -> tl.tensor:
    return tl.load(scores + positions, positions < count, 0).to(tl.uint32, bitcast=True)


@kernel
def _kth_highest(
    scores: tl.tensor, count: tl.tensor, k: tl.tensor, BLOCK: tl.constexpr
) -> tl.tensor:
    """That score, found digit by digit, and how many of the `k` highest are equal to it."""
    digits = tl.arange(0, _DIGITS)
    found = tl.zeros((), tl.uint32)
    for shift in tl.static_range(32 - _DIGIT_BITS, -1, -_DIGIT_BITS):
        counts = tl.zeros((_DIGITS,), tl.int32)
        for start in range(0, count, BLOCK):
            positions = start + tl.arange(0, BLOCK)
            leading = _load_scores(scores, positions, count) >> shift
            is_candidate = (positions < count) & (leading >> _DIGIT_BITS == found)
            counts += tl.histogram((leading % _DIGITS).to(tl.int32), _DIGITS, is_candidate)

        at_least = tl.cumsum(counts, 0, reverse=True)
        digit = tl.max(tl.where(at_least >= k, digits, 0))
        k -= tl.sum(tl.where(digits > digit, counts, 0))
        found = (found << _DIGIT_BITS) | digit.to(tl.uint32)
    return found, k


@kernel
def select(
    chosen: Varying,
    scores: tl.tensor,
    scores_stride: Varying,
    tokens: Varying,
    top_k: Varying,
    BLOCK: tl.constexpr,
) -> None:
    """A program lists the positions of one row's highest scores. Of equal ones, the earliest."""
    row = tl.program_id(0).to(tl.int64)
    count = tl.load(tokens + row * TOKEN_FIELDS) + 1
    chosen += row * top_k
    scores += row * scores_stride
    if count <= top_k:
        for start in range(0, count, BLOCK):
            positions = start + tl.arange(0, BLOCK)
            tl.store(chosen + positions, positions, positions < count)
        return

    bound, ties_left = _kth_highest(scores, count, top_k, BLOCK)
    listed = 0
    for start in range(0, count, BLOCK):
        positions = start + tl.arange(0, BLOCK)
        values = _load_scores(scores, positions, count)
        ties = ((values == bound) & (positions < count)).to(tl.int32)
        is_taken = (values > bound) | ((ties != 0) & (tl.cumsum(ties, 0) <= ties_left))
        taken = is_taken.to(tl.int32)
        tl.store(chosen + listed + tl.cumsum(taken, 0) - 1, positions, is_taken)
        listed += tl.sum(taken)
        ties_left -= tl.sum(ties)
