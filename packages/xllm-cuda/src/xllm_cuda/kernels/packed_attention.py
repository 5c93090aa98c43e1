"""Flash attention over packed sequences, with the paged kernel's online softmax.

A program takes some queries of one sequence and head. Blocks of keys are counted from the
sequence's start, so a row's bits depend on no other row.
"""

import torch
import triton.language as tl
from torch import Tensor

from xllm.backend import Target, ceil_div, power_above
from xllm.backend.ops.packed_attention import PackedAttentionSpec
from xllm_cuda.kernels import MIN_DOT_SIZE, Varying, kernel
from xllm_cuda.kernels.attention import NO_SCORE, load_channels, masked, online_softmax

MAX_HEAD_SIZE = 256


@kernel
def _store_channels(
    starts: tl.tensor, block: tl.tensor, row_mask: tl.tensor, SIZE: tl.constexpr
) -> None:
    channels = tl.arange(0, block.shape[1])[None, :]
    tl.store(starts[:, None] + channels, block, row_mask[:, None] & (channels < SIZE))


@kernel
def _relative_bias(
    bias: tl.tensor, farthest: tl.tensor, positions: tl.tensor, key_positions: tl.tensor
) -> tl.tensor:
    """That of the program's head, for each query and key."""
    distances = key_positions[None, :] - positions[:, None]
    columns = farthest + tl.minimum(tl.maximum(distances, -farthest), farthest)
    return tl.load(bias + tl.program_id(1) * (2 * farthest + 1) + columns)


@kernel
def attend_packed(
    out: tl.tensor,
    q: tl.tensor,
    q_stride: tl.tensor,
    k: tl.tensor,
    k_stride: tl.tensor,
    v: tl.tensor,
    v_stride: tl.tensor,
    starts: Varying,
    first_query: Varying,
    end_query: Varying,
    programs_per_sequence: Varying,
    reach: Varying,
    group: Varying,
    scale: tl.tensor,
    bias: tl.tensor,
    farthest: Varying,
    MAIN_SIZE: tl.constexpr,
    REST_SIZE: tl.constexpr,
    BLOCK_MAIN: tl.constexpr,
    BLOCK_REST: tl.constexpr,
    BLOCK_KEYS: tl.constexpr,
    BLOCK_ROWS: tl.constexpr,
) -> None:
    """A head is multiplied in two parts, so that one of 72 channels costs 80 and not 128."""
    HEAD_SIZE: tl.constexpr = MAIN_SIZE + REST_SIZE
    head = tl.program_id(1)
    sequence = tl.program_id(0) // programs_per_sequence
    start = tl.load(starts + sequence)
    length = tl.load(starts + sequence + 1) - start

    rows_before = tl.program_id(0) % programs_per_sequence * BLOCK_ROWS
    first_position = tl.maximum(first_query - start, 0) + rows_before
    end_position = tl.minimum(tl.minimum(end_query - start, length), first_position + BLOCK_ROWS)
    if end_position <= first_position:
        return

    positions = first_position + tl.arange(0, BLOCK_ROWS)
    row_mask = positions < end_position
    positions = tl.minimum(positions, end_position - 1)  # spare rows repeat the last
    rows = (start + positions - first_query).to(tl.int64)
    query_starts = q + rows * q_stride + head * HEAD_SIZE
    queries = load_channels(query_starts, MAIN_SIZE, BLOCK_MAIN)
    total = tl.zeros((BLOCK_ROWS, BLOCK_MAIN), tl.float32)
    if REST_SIZE:
        query_rests = load_channels(query_starts + MAIN_SIZE, REST_SIZE, BLOCK_REST)
        rest_total = tl.zeros((BLOCK_ROWS, BLOCK_REST), tl.float32)

    row_max = tl.full((BLOCK_ROWS,), NO_SCORE, tl.float32)
    row_sum = tl.zeros((BLOCK_ROWS,), tl.float32)
    first_block = tl.maximum(first_position - reach, 0) // BLOCK_KEYS
    end_key = tl.minimum(end_position + reach, length)
    last_keys = tl.minimum(positions + reach, length - 1)
    end_seen_by_all = tl.minimum(first_position + reach + 1, length)
    for first_key in range(first_block * BLOCK_KEYS, end_key, BLOCK_KEYS):
        key_positions = first_key + tl.arange(0, BLOCK_KEYS)
        key_rows = (start + tl.minimum(key_positions, length - 1)).to(tl.int64)
        key_starts = k + key_rows * k_stride + head // group * HEAD_SIZE
        value_starts = v + key_rows * v_stride + head // group * HEAD_SIZE

        keys = load_channels(key_starts, MAIN_SIZE, BLOCK_MAIN)
        scores = tl.dot(queries, tl.trans(keys), input_precision="ieee")
        if REST_SIZE:
            key_rests = load_channels(key_starts + MAIN_SIZE, REST_SIZE, BLOCK_REST)
            scores = tl.dot(query_rests, tl.trans(key_rests), scores, input_precision="ieee")
        if bias is not None:
            scores += _relative_bias(bias, farthest, positions, key_positions) * (1 / scale)
        if (first_key < end_position - 1 - reach) | (first_key + BLOCK_KEYS > end_seen_by_all):
            scores = masked(scores, key_positions, positions - reach, last_keys)
        weights, rescale, row_max, row_sum = online_softmax(scores, scale, row_max, row_sum)

        values = load_channels(value_starts, MAIN_SIZE, BLOCK_MAIN)
        weights = weights.to(values.dtype)
        total = tl.dot(weights, values, total * rescale, input_precision="ieee")
        if REST_SIZE:
            value_rests = load_channels(value_starts + MAIN_SIZE, REST_SIZE, BLOCK_REST)
            rest_total = tl.dot(weights, value_rests, rest_total * rescale, input_precision="ieee")

    results = out + (rows * tl.num_programs(1) + head) * HEAD_SIZE
    _store_channels(results, total / row_sum[:, None], row_mask, MAIN_SIZE)
    if REST_SIZE:
        _store_channels(results + MAIN_SIZE, rest_total / row_sum[:, None], row_mask, REST_SIZE)


def _constants(head_size: int, dtype: torch.dtype, has_bias: bool) -> dict[str, int]:
    """One tiling for all inputs, which fits the 99 KB of shared memory that any GPU has."""
    block_main = max(power_above(head_size + 1) // 2, MIN_DOT_SIZE)
    main_size = min(block_main, head_size)

    is_heavy = has_bias or head_size > 128  # on registers
    if dtype == torch.float32:
        rows, keys, warps, stages = 16, 16, 8 if is_heavy else 4, 1
    elif is_heavy:
        rows, keys, warps, stages = 64, 32, 8, 2
    else:
        rows, keys, warps, stages = 128, 64, 8, 3 if head_size <= 80 else 2

    return {
        "MAIN_SIZE": main_size,
        "REST_SIZE": head_size - main_size,
        "BLOCK_MAIN": block_main,
        "BLOCK_REST": power_above(head_size - main_size, least=MIN_DOT_SIZE),
        "BLOCK_KEYS": keys,
        "BLOCK_ROWS": rows,
        "num_warps": warps,
        "num_stages": stages,
    }


class PackedAttention:
    """Packed attention in one launch. The sequences' bounds are read on the device."""

    def __init__(self, target: Target, spec: PackedAttentionSpec, bias: Tensor | None) -> None:
        self._spec = spec
        self._bias = None if bias is None else bias.contiguous().to(target.device, copy=True)
        self._farthest = 0 if bias is None else bias.shape[1] // 2
        self._constants = _constants(spec.head_size, target.activation_dtype, bias is not None)

    def __call__(
        self, q: Tensor, k: Tensor, v: Tensor, starts: Tensor, longest: int, first_query: int = 0
    ) -> Tensor:
        spec = self._spec
        out = q.new_zeros(q.shape)  # no program writes the padding
        programs_per_sequence = ceil_div(min(longest, len(q)), self._constants["BLOCK_ROWS"])
        attend_packed[(len(starts) - 1) * programs_per_sequence, spec.heads](
            out=out,
            q=q,
            q_stride=q.stride(0),
            k=k,
            k_stride=k.stride(0),
            v=v,
            v_stride=v.stride(0),
            starts=starts,
            first_query=first_query,
            end_query=first_query + len(q),
            programs_per_sequence=programs_per_sequence,
            reach=spec.reach(longest),
            group=spec.heads // spec.kv_heads,
            scale=float(spec.scale),
            bias=self._bias,
            farthest=self._farthest,
            **self._constants,
        )
        return out
