"""The model's ops on torch_npu's fused kernels."""

import torch_npu
from torch import Tensor

from xllm.backend import Activation, GatedActivation
from xllm.backend.accelerator import Gated


class RmsNorm:
    """RMSNorm, fused with the residual sum."""

    def __init__(self, weight: Tensor, eps: float) -> None:
        self._weight = weight
        self._eps = eps

    def __call__(self, x: Tensor, residual: Tensor | None) -> tuple[Tensor, Tensor]:
        if residual is None:
            normed, _ = torch_npu.npu_rms_norm(x, self._weight, self._eps)
            return normed, x
        normed, _, total = torch_npu.npu_add_rms_norm(x, residual, self._weight, self._eps)
        return normed, total


class Rotary:
    """RoPE. The kernel takes a cosine and a sine for every channel."""

    def __init__(self, table: Tensor) -> None:
        cos, sin = table.chunk(2, dim=-1)
        self._cos = cos.repeat(1, 2)
        self._sin = sin.repeat(1, 2)

    def __call__(self, q: Tensor, k: Tensor, positions: Tensor) -> tuple[Tensor, Tensor]:
        cos = self._cos.index_select(0, positions)[None, :, None]
        sin = self._sin.index_select(0, positions)[None, :, None]
        return _rotate(q, cos, sin), _rotate(k, cos, sin)


def _rotate(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    heads = x.reshape(1, len(x), -1, cos.shape[-1])  # a batch of one sequence
    rotated: Tensor = torch_npu.npu_rotary_mul(heads, cos, sin)
    return rotated.view(len(x), -1)


def gated(activation: Activation) -> GatedActivation:
    """A gated activation. The fused GELUs stop at a width of 1,024, so those are left to torch."""
    return torch_npu.npu_swiglu if activation == "silu" else Gated(activation)


class Experts:
    """The grouped matmul, and then its activation, which the kernel fuses only for int8 rows."""

    def __init__(
        self, weight: Tensor, activation: Activation | None, **options: list[Tensor]
    ) -> None:
        self._weight = weight.transpose(1, 2).contiguous()
        self._options = options
        self._activation = gated(activation) if activation else None

    def __call__(self, x: Tensor, counts: Tensor) -> Tensor:
        products: list[Tensor] = torch_npu.npu_grouped_matmul(
            [x.contiguous()],
            [self._weight],
            group_list=counts.cumsum(0),
            group_list_type=0,  # where each group ends
            group_type=0,  # the groups are rows
            split_item=2,  # one output for all groups
            **self._options,
        )
        [product] = products
        return self._activation(product) if self._activation else product
