"""Norms: of rows, fused with the residual sum, and of the heads of queries and keys."""

import triton.language as tl
from torch import Tensor

from xllm.backend import Target, ceil_div, power_above
from xllm_cuda.kernels import Varying, kernel, warps_for

_BLOCK_HEADS = tl.constexpr(8)


@kernel
def _row_norm(
    out: tl.tensor,
    residual: tl.tensor,
    residual_stride: tl.tensor,
    x: tl.tensor,
    x_stride: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    eps: tl.tensor,
    ADD: tl.constexpr,
    CENTERED: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """A program normalises one row of `residual`. With `ADD`, it first adds `x` to it in place."""
    row = tl.program_id(0).to(tl.int64)
    columns = tl.arange(0, BLOCK)
    mask = columns < WIDTH

    residual_pointers = residual + row * residual_stride + columns
    values = tl.load(residual_pointers, mask, 0.0).to(tl.float32)
    if ADD:
        values += tl.load(x + row * x_stride + columns, mask, 0.0).to(tl.float32)
        tl.store(residual_pointers, values, mask)

    if CENTERED:
        values = tl.where(mask, values - tl.sum(values) / WIDTH, 0.0)
    mean_square = tl.sum(values * values) / WIDTH
    normed = values * tl.rsqrt(mean_square + eps)
    result = normed * tl.load(weight + columns, mask).to(tl.float32)
    if bias is not None:
        result += tl.load(bias + columns, mask).to(tl.float32)
    tl.store(out + row * WIDTH + columns, result, mask)


class RowNorm:
    """RMSNorm, or LayerNorm if `centered`. It updates the residual in place."""

    def __init__(
        self,
        target: Target,
        eps: float,
        weight: Tensor,
        bias: Tensor | None = None,
        *,
        centered: bool = False,
    ) -> None:
        self._weight = weight.to(target.device, copy=True)
        self._bias = None if bias is None else bias.to(target.device, copy=True)
        self._eps = eps
        self._centered = centered
        self._block = power_above(len(weight))
        self._warps = warps_for(self._block)

    def __call__(self, x: Tensor, residual: Tensor | None) -> tuple[Tensor, Tensor]:
        out = x.new_empty(x.shape)
        total = x if residual is None else residual
        _row_norm[len(x),](
            out=out,
            residual=total,
            residual_stride=total.stride(0),
            x=x,
            x_stride=x.stride(0),
            weight=self._weight,
            bias=self._bias,
            eps=self._eps,
            ADD=residual is not None,
            CENTERED=self._centered,
            WIDTH=x.shape[1],
            BLOCK=self._block,
            num_warps=self._warps,
        )
        return out, total


@kernel
def _qk_norm(
    q: tl.tensor,
    q_stride: tl.tensor,
    q_heads: Varying,
    k: tl.tensor,
    k_stride: tl.tensor,
    k_heads: Varying,
    weight: tl.tensor,
    eps: tl.tensor,
    HEAD_SIZE: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """A program normalises some heads of one row in place. Those of `k` follow those of `q`."""
    row = tl.program_id(0).to(tl.int64)
    heads = tl.program_id(1) * _BLOCK_HEADS + tl.arange(0, _BLOCK_HEADS)[:, None]
    channels = tl.arange(0, BLOCK)[None, :]
    queries = q + row * q_stride + heads * HEAD_SIZE + channels
    keys = k + row * k_stride + (heads - q_heads) * HEAD_SIZE + channels
    is_query = (heads < q_heads) & (channels < HEAD_SIZE)
    is_key = (heads >= q_heads) & (heads < q_heads + k_heads) & (channels < HEAD_SIZE)

    values = tl.load(queries, is_query, 0.0).to(tl.float32) + tl.load(keys, is_key, 0.0)
    mean_squares = tl.sum(values * values, 1, keep_dims=True) / HEAD_SIZE
    scales = tl.load(weight + (heads >= q_heads) * HEAD_SIZE + channels, channels < HEAD_SIZE)
    normed = values * tl.rsqrt(mean_squares + eps) * scales
    tl.store(queries, normed, is_query)
    tl.store(keys, normed, is_key)


class QkNorm:
    """The norm of every query head and key head, in place and in one launch."""

    def __init__(self, weight: Tensor, eps: float) -> None:
        self._weight = weight
        self._eps = eps

    def __call__(self, q: Tensor, k: Tensor) -> tuple[Tensor, Tensor]:
        head_size = self._weight.shape[1]
        q_heads = q.shape[1] // head_size
        k_heads = k.shape[1] // head_size
        _qk_norm[len(q), ceil_div(q_heads + k_heads, _BLOCK_HEADS.value)](
            q=q,
            q_stride=q.stride(0),
            q_heads=q_heads,
            k=k,
            k_stride=k.stride(0),
            k_heads=k_heads,
            weight=self._weight,
            eps=self._eps,
            HEAD_SIZE=head_size,
            BLOCK=power_above(head_size),
        )
        return q, k
