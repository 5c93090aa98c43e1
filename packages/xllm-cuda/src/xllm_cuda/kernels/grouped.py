"""The grouped matmul of a mixture of experts, fused with its gated activation."""

import triton.language as tl
from torch import Tensor

from xllm.backend import Activation, ceil_div
from xllm.backend.accelerator import Codes, power_above
from xllm_cuda.kernels import kernel
from xllm_cuda.kernels.activation import activate
from xllm_cuda.kernels.quantized import (
    BLOCK_K_BYTES,
    in_weight_order,
    load_weights,
    weight_arguments,
)

_BLOCK_N = 64
_FEW_ROWS_PER_EXPERT = 16


@kernel
def _grouped_matmul(
    out: tl.tensor,
    x: tl.tensor,
    x_stride: tl.tensor,
    counts: tl.tensor,
    weight: tl.tensor,
    scales: tl.tensor,
    zeros: tl.tensor,
    CODE: tl.constexpr,
    GROUP_SIZE: tl.constexpr,
    EXPERTS: tl.constexpr,
    K: tl.constexpr,
    N: tl.constexpr,
    ACTIVATION: tl.constexpr,
    BLOCK_EXPERTS: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
) -> None:
    """`x` is sorted by expert. With an activation, a weight is `N` gate rows, then `N` up rows."""
    # Each expert's rows are cut into tiles. A program finds its expert from the counts.
    tile = tl.program_id(0)
    experts = tl.arange(0, BLOCK_EXPERTS)
    row_counts = tl.load(counts + experts, experts < EXPERTS, 0)
    tile_counts = tl.cdiv(row_counts, BLOCK_M)
    is_earlier = tl.cumsum(tile_counts, 0) <= tile
    expert = tl.sum(is_earlier.to(tl.int32))
    if expert >= EXPERTS:
        return

    first_tile = tl.sum(tl.where(is_earlier, tile_counts, 0))
    own_rows = (tile - first_tile) * BLOCK_M + tl.arange(0, BLOCK_M)[:, None]
    first_row = tl.sum(tl.where(is_earlier, row_counts, 0))
    m = (first_row + own_rows).to(tl.int64)
    row_mask = own_rows < tl.load(counts + expert)

    EXPERT_ROWS: tl.constexpr = N if ACTIVATION is None else 2 * N
    n = tl.program_id(1) * BLOCK_N + tl.arange(0, BLOCK_N)[None, :]
    weight_rows = expert.to(tl.int64) * EXPERT_ROWS + n

    result = tl.zeros((BLOCK_M, BLOCK_N), tl.float32)
    up = tl.zeros((BLOCK_M, BLOCK_N), tl.float32)
    for start in range(0, K, BLOCK_K):
        k = start + tl.arange(0, BLOCK_K)
        inputs = tl.load(x + m * x_stride + k[None, :], row_mask & (k[None, :] < K), 0.0)
        mask = (k[:, None] < K) & (n < N)
        weights = load_weights(
            weight, scales, zeros, weight_rows, k[:, None], mask, K, CODE, GROUP_SIZE
        )
        result = tl.dot(inputs, weights.to(inputs.dtype), result, input_precision="ieee")
        if ACTIVATION is not None:
            weights = load_weights(
                weight, scales, zeros, weight_rows + N, k[:, None], mask, K, CODE, GROUP_SIZE
            )
            up = tl.dot(inputs, weights.to(inputs.dtype), up, input_precision="ieee")

    if ACTIVATION is not None:
        result = activate(result, ACTIVATION) * up
    tl.store(out + m * N + n, result, row_mask & (n < N))


class Experts:
    """One projection of all of a layer's experts. The counts stay on the device."""

    def __init__(self, weight: Tensor | Codes, activation: Activation | None) -> None:
        self._weight = weight
        self._activation = activation

    def __call__(self, x: Tensor, counts: Tensor) -> Tensor:
        experts, weight_rows, inputs = self._weight.shape
        outputs = weight_rows // 2 if self._activation else weight_rows
        x = in_weight_order(x, self._weight)
        out = x.new_empty(len(x), outputs)

        block_m = 16 if len(x) <= _FEW_ROWS_PER_EXPERT * experts else 64
        max_partial_tiles = min(experts, len(x))
        max_tiles = len(x) // block_m + max_partial_tiles
        _grouped_matmul[max_tiles, ceil_div(outputs, _BLOCK_N)](
            out=out,
            x=x,
            x_stride=x.stride(0),
            counts=counts,
            **weight_arguments(self._weight),
            EXPERTS=experts,
            K=inputs,
            N=outputs,
            ACTIVATION=self._activation,
            BLOCK_EXPERTS=power_above(experts, least=2),
            BLOCK_M=block_m,
            BLOCK_N=_BLOCK_N,
            BLOCK_K=BLOCK_K_BYTES // x.itemsize,
        )
        return out
