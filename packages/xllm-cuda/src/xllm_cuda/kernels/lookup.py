"""The rows of a quantized token table."""

import torch
import triton.language as tl
from torch import Tensor

from xllm.backend import ceil_div
from xllm_cuda import packing
from xllm_cuda.kernels import Varying, kernel
from xllm_cuda.kernels.dequantize import load_weights

_STEP_WORDS = tl.constexpr(packing.STEP_WORDS)
_BLOCK_TOKENS = tl.constexpr(16)


@kernel
def _look_up(
    out: tl.tensor,
    tokens: Varying,
    token_count: Varying,
    values: tl.tensor,
    outputs: tl.tensor,
    groups: tl.tensor,
    group_shift: Varying,
    row_scales: tl.tensor,
    FORMAT: tl.constexpr,
    STEP: tl.constexpr,
) -> None:
    """A program dequantizes one step of some tokens' rows."""
    rows = tl.program_id(0) * _BLOCK_TOKENS + tl.arange(0, _BLOCK_TOKENS)
    step = tl.program_id(1)
    ids = tl.load(tokens + rows, rows < token_count, 0)
    weights = load_weights(
        values + ids * _STEP_WORDS, groups + ids, step, outputs, group_shift, FORMAT, tl.float32
    )
    weights *= tl.load(row_scales + ids)[:, None]

    starts = out + (rows.to(tl.int64) * tl.num_programs(1) + step) * STEP
    tl.store(starts[:, None] + tl.arange(0, STEP), weights, rows[:, None] < token_count)


def look_up(table: packing.Packed, tokens: Tensor, dtype: torch.dtype) -> Tensor:
    """Each token's row, with the table's padding."""
    _, steps, outputs, _ = table.values.shape
    out = tokens.new_empty(len(tokens), steps * table.step, dtype=dtype)
    _look_up[ceil_div(len(tokens), _BLOCK_TOKENS.value), steps](
        out=out,
        tokens=tokens,
        token_count=len(tokens),
        values=table.values,
        outputs=outputs,
        groups=table.groups,
        group_shift=table.group_shift,
        row_scales=table.row_scales,
        FORMAT=table.format,
        STEP=table.step,
    )
    return out
