"""The model's ops on torch_mlu_ops.

Calls are positional, because its argument names change between releases.
"""

import torch_mlu_ops
from torch import Tensor

from xllm.backend import Activation, GatedActivation
from xllm.backend.accelerator import Gated


class RmsNorm:
    """RMSNorm, fused with the residual sum."""

    def __init__(self, weight: Tensor, eps: float) -> None:
        self._weight = weight
        self._eps = eps

    def __call__(self, x: Tensor, residual: Tensor | None) -> tuple[Tensor, Tensor]:
        result = torch_mlu_ops.fused_rms_norm(
            x,
            residual,
            self._weight,
            None,  # a bias after the norm
            None,  # a bias before it
            self._eps,
            residual is not None,  # whether it returns the sum too
        )
        if residual is None:
            return result, x
        return result[0], result[1]


class Rotary:
    """RoPE in place. The kernel takes a cosine and a sine for every channel."""

    def __init__(self, table: Tensor) -> None:
        cos, sin = table.chunk(2, dim=-1)
        self._cos = cos.repeat(1, 2)
        self._sin = sin.repeat(1, 2)

    def __call__(self, q: Tensor, k: Tensor, positions: Tensor) -> tuple[Tensor, Tensor]:
        head_size = self._cos.shape[1]
        for x in (q, k):
            torch_mlu_ops.apply_rotary(
                x.view(1, len(x), -1, head_size),  # a batch of one sequence
                self._sin,
                self._cos,
                positions[None],
                None,  # where packed sequences start
                False,  # whether pairs are interleaved
                True,  # whether each token has a position of its own
                False,  # dynamic NTK scaling
                len(x),  # the longest sequence
            )
        return q, k


def gated(activation: Activation) -> GatedActivation:
    """A gated activation. The library's only GELU is the exact one."""
    if activation == "gelu_tanh":
        return Gated(activation)
    is_gated = True
    return lambda x: torch_mlu_ops.active(x.contiguous(), activation, is_gated)


class Experts:
    """The grouped matmul, and then its activation."""

    def __init__(self, weight: Tensor, activation: Activation | None) -> None:
        self._weight = weight
        self._activation = gated(activation) if activation else None

    def __call__(self, x: Tensor, counts: Tensor) -> Tensor:
        product: Tensor = torch_mlu_ops.group_gemm(
            x.contiguous(),
            self._weight,
            counts,
            None,  # the rows to gather
            None,  # c, in alpha * x @ weight + beta * c
            None,  # alpha
            None,  # beta
            len(x),  # the most rows that an expert may have
        )
        return self._activation(product) if self._activation else product
