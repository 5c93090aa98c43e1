"""The model's ops on torch_npu's fused kernels."""

import torch
import torch_npu
from torch import Tensor

from xllm.backend import Activation, GatedActivation
from xllm.backend.accelerator import Gated


class RmsNorm:
    def __init__(self, weight: Tensor, eps: float) -> None:
        self._weight, self._eps = weight, eps

    def __call__(self, x: Tensor, residual: Tensor | None) -> tuple[Tensor, Tensor]:
        if residual is None:
            return torch_npu.npu_rms_norm(x, self._weight, self._eps)[0], x
        normed, _, total = torch_npu.npu_add_rms_norm(x, residual, self._weight, self._eps)
        return normed, total


class Rotary:
    def __init__(self, table: Tensor) -> None:
        self._cos, self._sin = (half.repeat(1, 2) for half in table.chunk(2, dim=-1))

    def __call__(self, q: Tensor, k: Tensor, positions: Tensor) -> tuple[Tensor, Tensor]:
        cos, sin = (
            table.index_select(0, positions)[None, :, None] for table in (self._cos, self._sin)
        )
        q, k = (
            torch_npu.npu_rotary_mul(x.reshape(1, len(x), -1, cos.shape[-1]), cos, sin).view(
                len(x), -1
            )
            for x in (q, k)
        )
        return q, k


def gated(activation: Activation) -> GatedActivation:
    """The fused GELUs stop at a width of 1,024, so those are left to torch."""
    return torch_npu.npu_swiglu if activation == "silu" else Gated(activation)


class Experts:
    """The kernel fuses an activation only when it is quantized, so that comes after."""

    def __init__(self, weight: Tensor, activation: Activation | None) -> None:
        self._weight, self._activation = (
            weight.transpose(1, 2).contiguous(),
            activation and gated(activation),
        )

    def __call__(self, x: Tensor, counts: Tensor) -> Tensor:
        options = {
            "group_list": counts.to(torch.int64),
            "group_list_type": 1,
            "group_type": 0,
            "split_item": 2,
        }
        product: Tensor = torch_npu.npu_grouped_matmul([x.contiguous()], [self._weight], **options)[
            0
        ]
        return self._activation(product) if self._activation else product
