"""Products with quantized weights, which are widened in registers. Activations keep their type."""

from typing import Any

import triton
import triton.language as tl
from torch import Tensor

from xllm.backend.accelerator import Codes, Projection
from xllm_cuda.kernels import kernel

_FEW_ROWS = 16


@kernel
def load_weights(
    weight: tl.tensor,
    scales: tl.tensor,
    zeros: tl.tensor,
    rows: tl.tensor,
    k: tl.tensor,
    present: tl.tensor,
    DEPTH: tl.constexpr,
    CODE: tl.constexpr,
    GROUP: tl.constexpr,
) -> tl.tensor:
    """Inputs `k` of the weight's `rows`: as they are without a `CODE`, and otherwise in float32."""
    if CODE is None:
        values = tl.load(weight + rows * DEPTH + k, present, 0.0)
    else:
        if CODE == "int4":
            codes = (
                tl.load(weight + rows * ((DEPTH + 1) // 2) + k // 2, present, 0).to(tl.int32)
                >> k % 2 * 4
                & 15
            )
        else:
            codes = tl.load(weight + rows * DEPTH + k, present, 0).to(tl.int32)
        groups = rows * ((DEPTH + GROUP - 1) // GROUP) + k // GROUP
        if (
            CODE == "fp8"
        ):  # by way of float16, whose exponent is biased by 8 more; Ampere has no conversion
            halves = ((codes & 128) << 8 | (codes & 127) << 7).to(tl.uint16)
            levels = halves.to(tl.float16, bitcast=True).to(tl.float32) * 256.0
        else:
            levels = (codes - tl.load(zeros + groups, present, 0).to(tl.int32)).to(tl.float32)
        values = levels * tl.load(scales + groups, present, 0.0)
    return values


@kernel
def _project(
    out: tl.tensor,
    x: tl.tensor,
    stride: tl.tensor,
    count: tl.tensor,
    weight: tl.tensor,
    scales: tl.tensor,
    zeros: tl.tensor,
    CODE: tl.constexpr,
    GROUP: tl.constexpr,
    DEPTH: tl.constexpr,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    STEP: tl.constexpr,
) -> None:
    rows = (tl.program_id(0) * ROWS + tl.arange(0, ROWS)[:, None]).to(tl.int64)
    columns = (tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)[None, :]).to(tl.int64)
    total = tl.zeros((ROWS, COLUMNS), tl.float32)
    for start in range(0, DEPTH, STEP):
        k = start + tl.arange(0, STEP)
        inputs = tl.load(x + rows * stride + k[None, :], (rows < count) & (k[None, :] < DEPTH), 0.0)
        present = (k[:, None] < DEPTH) & (columns < WIDTH)
        values = load_weights(
            weight, scales, zeros, columns, k[:, None], present, DEPTH, CODE, GROUP
        )
        total = tl.dot(inputs, values.to(inputs.dtype), total, input_precision="ieee")
    tl.store(out + rows * WIDTH + columns, total, (rows < count) & (columns < WIDTH))


def operands(x: Tensor, weight: Tensor | Codes) -> tuple[Tensor, tuple[Any, ...]]:
    """The inputs in the weight's order, and what `load_weights` needs to know of the weight."""
    if isinstance(weight, Tensor):
        return x, (weight, weight, weight, None, 1)
    x = x if weight.order is None else x.index_select(1, weight.order)
    return x, (weight.codes, weight.scales, weight.zeros, weight.kind, weight.group)


class QuantizedProjection(Projection):
    def forward(self, x: Tensor) -> Tensor:
        """Few rows take narrow tiles, so that enough of them read the weights at once."""
        (width, depth), (x, weight) = self.weight.shape, operands(x, self.weight)
        out, (rows, columns) = (
            x.new_empty(len(x), width),
            (16, 32) if len(x) <= _FEW_ROWS else (64, 64),
        )
        grid = triton.cdiv(len(x), rows), triton.cdiv(width, columns)
        _project[grid](
            out, x, x.stride(0), len(x), *weight, depth, width, rows, columns, 128 // x.itemsize
        )
        return out if self.bias is None else out + self.bias
