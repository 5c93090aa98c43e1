"""The model's ops on torch_mlu_ops. Calls are positional, because its argument names change between releases."""

import torch_mlu_ops
from torch import Tensor

from xllm.backend import Activation, GatedActivation
from xllm.backend.accelerator import Gated


class RmsNorm:
    def __init__(self, weight: Tensor, eps: float) -> None:
        self._weight, self._eps = weight, eps

    def __call__(self, x: Tensor, residual: Tensor | None) -> tuple[Tensor, Tensor]:
        result = torch_mlu_ops.fused_rms_norm(
            x, residual, self._weight, None, None, self._eps, residual is not None
        )
        return (result, x) if residual is None else (result[0], result[1])


class Rotary:
    def __init__(self, table: Tensor) -> None:
        self._cos, self._sin = (half.repeat(1, 2) for half in table.chunk(2, dim=-1))

    def __call__(self, q: Tensor, k: Tensor, positions: Tensor) -> tuple[Tensor, Tensor]:
        for x in (q, k):  # in place, as one sequence whose tokens each bring their position
            heads = x.view(1, len(x), -1, self._cos.shape[1])
            torch_mlu_ops.apply_rotary(
                heads, self._sin, self._cos, positions[None], None, False, True, False, len(x)
            )
        return q, k


def gated(activation: Activation) -> GatedActivation:
    """The library has no gelu_tanh, and its gelu is not that."""
    if activation == "gelu_tanh":
        return Gated(activation)
    return lambda x: torch_mlu_ops.active(x.contiguous(), activation, True)


class Experts:
    def __init__(self, weight: Tensor, activation: Activation | None) -> None:
        self._weight, self._activation = weight, activation and gated(activation)

    def __call__(self, x: Tensor, counts: Tensor) -> Tensor:
        product: Tensor = torch_mlu_ops.group_gemm(
            x.contiguous(), self._weight, counts, None, None, None, None, len(x)
        )
        return self._activation(product) if self._activation else product
