"""Weight-only quantized matmul. Weights are dequantized in registers, to the activations' type."""

from typing import Any

import triton.language as tl
from torch import Tensor

from xllm.backend import ceil_div
from xllm.backend.accelerator import Codes, Projection
from xllm_cuda.kernels import kernel

BLOCK_K_BYTES = 128
"""How much of an input row a matmul takes in one step of its loop."""

_FEW_ROWS = 16


@kernel
def _fp8_to_float(codes: tl.tensor) -> tl.tensor:
    """E4M3 by way of float16, whose exponent is biased by 8 more. Ampere has no conversion."""
    sign = (codes & 0x80) << 8
    magnitude = (codes & 0x7F) << 7
    halves = (sign | magnitude).to(tl.uint16).to(tl.float16, bitcast=True)
    return halves.to(tl.float32) * 256.0


@kernel
def load_weights(
    weight: tl.tensor,
    scales: tl.tensor,
    zeros: tl.tensor,
    n: tl.tensor,
    k: tl.tensor,
    mask: tl.tensor,
    K: tl.constexpr,
    CODE: tl.constexpr,
    GROUP_SIZE: tl.constexpr,
) -> tl.tensor:
    """`weight[n, k]` of an `[N, K]` weight: dequantized to float32 if it has a `CODE`."""
    if CODE is None:
        values = tl.load(weight + n * K + k, mask, 0.0)
    else:
        if CODE == "int4":
            ROW_BYTES: tl.constexpr = (K + 1) // 2
            pairs = tl.load(weight + n * ROW_BYTES + k // 2, mask, 0).to(tl.int32)
            shift = (k % 2) * 4
            codes = (pairs >> shift) & 0xF
        else:
            codes = tl.load(weight + n * K + k, mask, 0).to(tl.int32)

        ROW_GROUPS: tl.constexpr = (K + GROUP_SIZE - 1) // GROUP_SIZE
        groups = n * ROW_GROUPS + k // GROUP_SIZE
        if CODE == "fp8":
            unscaled = _fp8_to_float(codes)
        else:
            zero_points = tl.load(zeros + groups, mask, 0).to(tl.int32)
            unscaled = (codes - zero_points).to(tl.float32)
        values = unscaled * tl.load(scales + groups, mask, 0.0)
    return values


@kernel
def _quantized_matmul(
    out: tl.tensor,
    x: tl.tensor,
    x_stride: tl.tensor,
    rows: tl.tensor,
    weight: tl.tensor,
    scales: tl.tensor,
    zeros: tl.tensor,
    CODE: tl.constexpr,
    GROUP_SIZE: tl.constexpr,
    K: tl.constexpr,
    N: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
) -> None:
    """`[rows, K]` inputs times the transpose of an `[N, K]` weight."""
    m = (tl.program_id(0) * BLOCK_M + tl.arange(0, BLOCK_M)[:, None]).to(tl.int64)
    n = (tl.program_id(1) * BLOCK_N + tl.arange(0, BLOCK_N)[None, :]).to(tl.int64)

    accumulator = tl.zeros((BLOCK_M, BLOCK_N), tl.float32)
    for start in range(0, K, BLOCK_K):
        k = start + tl.arange(0, BLOCK_K)
        inputs = tl.load(x + m * x_stride + k[None, :], (m < rows) & (k[None, :] < K), 0.0)
        mask = (k[:, None] < K) & (n < N)
        weights = load_weights(weight, scales, zeros, n, k[:, None], mask, K, CODE, GROUP_SIZE)
        accumulator = tl.dot(inputs, weights.to(inputs.dtype), accumulator, input_precision="ieee")
    tl.store(out + m * N + n, accumulator, (m < rows) & (n < N))


def weight_arguments(weight: Tensor | Codes) -> dict[str, Any]:
    """The arguments that a kernel hands on to `load_weights`."""
    if isinstance(weight, Tensor):  # the kernel never reads its scales and zeros
        return {"weight": weight, "scales": weight, "zeros": weight, "CODE": None, "GROUP_SIZE": 1}
    return {
        "weight": weight.codes,
        "scales": weight.scales,
        "zeros": weight.zeros,
        "CODE": weight.kind,
        "GROUP_SIZE": weight.group,
    }


def in_weight_order(x: Tensor, weight: Tensor | Codes) -> Tensor:
    """The inputs, permuted like the columns of a weight that was quantized in activation order."""
    if isinstance(weight, Tensor) or weight.order is None:
        return x
    return x.index_select(1, weight.order)


class QuantizedProjection(Projection):
    """A projection whose weight stays quantized in memory."""

    def forward(self, x: Tensor) -> Tensor:
        outputs, inputs = self.weight.shape
        x = in_weight_order(x, self.weight)
        out = x.new_empty(len(x), outputs)

        # Few rows take narrow tiles, so that enough programs read the weights at once.
        block_m, block_n = (16, 32) if len(x) <= _FEW_ROWS else (64, 64)
        _quantized_matmul[ceil_div(len(x), block_m), ceil_div(outputs, block_n)](
            out=out,
            x=x,
            x_stride=x.stride(0),
            rows=len(x),
            **weight_arguments(self.weight),
            K=inputs,
            N=outputs,
            BLOCK_M=block_m,
            BLOCK_N=block_n,
            BLOCK_K=BLOCK_K_BYTES // x.itemsize,
        )
        return out if self.bias is None else out + self.bias
