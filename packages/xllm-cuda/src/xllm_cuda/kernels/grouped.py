"""The grouped matmul of a mixture of experts, with its gated activation."""

import triton
import triton.language as tl
from torch import Tensor

from xllm.backend import Activation
from xllm.backend.accelerator import Codes, power_above
from xllm_cuda.kernels import kernel
from xllm_cuda.kernels.activation import activate
from xllm_cuda.kernels.quantized import load_weights, operands

_COLUMNS = 64


@kernel
def _multiply(
    out: tl.tensor,
    x: tl.tensor,
    stride: tl.tensor,
    counts: tl.tensor,
    weight: tl.tensor,
    scales: tl.tensor,
    zeros: tl.tensor,
    CODE: tl.constexpr,
    GROUP: tl.constexpr,
    EXPERTS: tl.constexpr,
    DEPTH: tl.constexpr,
    WIDTH: tl.constexpr,
    KIND: tl.constexpr,
    BLOCK_EXPERTS: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    STEP: tl.constexpr,
) -> None:
    """Each expert's rows are cut into tiles, and a program finds its own from the counts."""
    tile, experts = tl.program_id(0), tl.arange(0, BLOCK_EXPERTS)
    sizes = tl.load(counts + experts, experts < EXPERTS, 0)
    tiles = tl.cdiv(sizes, ROWS)
    before = tl.cumsum(tiles, 0) <= tile
    expert = tl.sum(before.to(tl.int32))
    if expert >= EXPERTS:
        return
    own = (tile - tl.sum(tl.where(before, tiles, 0))) * ROWS + tl.arange(0, ROWS)[:, None]
    rows, live = (
        (tl.sum(tl.where(before, sizes, 0)) + own).to(tl.int64),
        own < tl.load(counts + expert),
    )
    columns = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    first = expert.to(tl.int64) * (WIDTH if KIND is None else 2 * WIDTH) + columns

    gate, up = tl.zeros((ROWS, COLUMNS), tl.float32), tl.zeros((ROWS, COLUMNS), tl.float32)
    for start in range(0, DEPTH, STEP):
        k = start + tl.arange(0, STEP)
        inputs = tl.load(x + rows * stride + k[None, :], live & (k[None, :] < DEPTH), 0.0)
        present = (k[:, None] < DEPTH) & (columns < WIDTH)
        values = load_weights(weight, scales, zeros, first, k[:, None], present, DEPTH, CODE, GROUP)
        gate = tl.dot(inputs, values.to(inputs.dtype), gate, input_precision="ieee")
        if KIND is not None:
            values = load_weights(
                weight, scales, zeros, first + WIDTH, k[:, None], present, DEPTH, CODE, GROUP
            )
            up = tl.dot(inputs, values.to(inputs.dtype), up, input_precision="ieee")
    if KIND is not None:
        gate = activate(gate, KIND) * up
    tl.store(out + rows * WIDTH + columns, gate, live & (columns < WIDTH))


class Experts:
    def __init__(self, weight: Tensor | Codes, activation: Activation | None) -> None:
        self._weight, self._activation = weight, activation

    def __call__(self, x: Tensor, counts: Tensor) -> Tensor:
        (experts, outputs, depth), (x, weight) = self._weight.shape, operands(x, self._weight)
        width, rows = (
            outputs // 2 if self._activation else outputs,
            16 if len(x) <= 16 * experts else 64,
        )
        out, most_tiles = x.new_empty(len(x), width), len(x) // rows + min(experts, len(x))
        _multiply[most_tiles, triton.cdiv(width, _COLUMNS)](
            *(out, x, x.stride(0), counts, *weight, experts, depth, width, self._activation),
            *(power_above(experts, least=2), rows, _COLUMNS, 128 // x.itemsize),
        )
        return out
