"""The model's ops in plain torch."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from xllm.backend.attention import Attention
from xllm.backend.device import Target
from xllm.backend.ops import Activation, Rope
from xllm.backend.quantized import Quantized
from xllm.backend.reference.quantized import Codes

_ACTIVATIONS: dict[Activation, Callable[[Tensor], Tensor]] = {
    "silu": functional.silu,
    "gelu": functional.gelu,
    "gelu_tanh": partial(functional.gelu, approximate="tanh"),
}


def _keep(weight: Tensor, target: Target) -> Tensor:
    return nn.Buffer(weight.to(target.activation_dtype, copy=True).contiguous().to(target.device))


def keep_matrix(weight: Tensor | Quantized, target: Target) -> Tensor | Codes:
    return Codes(target, weight) if isinstance(weight, Quantized) else _keep(weight, target)


class Projection(nn.Module):
    def __init__(self, target: Target, weight: Tensor | Quantized, bias: Tensor | None) -> None:
        super().__init__()
        self.weight = keep_matrix(weight, target)
        self.bias = None if bias is None else _keep(bias, target)

    def forward(self, x: Tensor) -> Tensor:
        return functional.linear(
            x, self.weight[:] if isinstance(self.weight, Codes) else self.weight, self.bias
        )

    def lookup(self, tokens: Tensor) -> Tensor:
        return (
            self.weight[tokens]
            if isinstance(self.weight, Codes)
            else functional.embedding(tokens, self.weight)
        )


class RmsNorm(nn.Module):
    def __init__(self, target: Target, weight: Tensor, eps: float) -> None:
        super().__init__()
        self.weight, self.eps = _keep(weight, target), eps

    def forward(self, x: Tensor, residual: Tensor | None) -> tuple[Tensor, Tensor]:
        total = x if residual is None else x + residual
        wide = total.float()
        normed = wide * torch.rsqrt((wide * wide).mean(-1, keepdim=True) + self.eps)
        return normed.to(x.dtype) * self.weight, total


class Rotary(nn.Module):
    def __init__(self, target: Target, table: Tensor) -> None:
        super().__init__()
        self.table = nn.Buffer(table.to(target.device))

    def forward(self, q: Tensor, k: Tensor, positions: Tensor) -> tuple[Tensor, Tensor]:
        angles = self.table[positions]
        return rotate(q, angles), rotate(k, angles)


def rotate(x: Tensor, angles: Tensor) -> Tensor:
    """`angles` has a row of the table for each row of `x`."""
    cos, sin = angles[:, None].chunk(2, dim=-1)
    first, second = x.reshape(len(x), -1, angles.shape[1]).chunk(2, dim=-1)
    return (
        torch.cat([first * cos - second * sin, second * cos + first * sin], dim=-1)
        .flatten(1)
        .to(x.dtype)
    )


class RotateThenAttend(nn.Module):
    def __init__(self, attention: Attention, rope: Rope) -> None:
        super().__init__()
        self.attention, self.rope = attention, rope

    def forward(
        self, layer: int, q: Tensor, k: Tensor, v: Tensor, positions: Tensor, cache: Any, plan: Any
    ) -> tuple[Tensor, Any]:
        q, k = self.rope(q, k, positions)
        return self.attention.attend(layer, q, k, v, cache, plan)


class Gated(nn.Module):
    def __init__(self, activation: Activation) -> None:
        super().__init__()
        self.activation = _ACTIVATIONS[activation]

    def forward(self, x: Tensor) -> Tensor:
        gate, up = x.chunk(2, dim=-1)
        return self.activation(gate) * up


class Experts(nn.Module):
    """Reads the counts on the host, so it cannot be captured."""

    def __init__(
        self, target: Target, weight: Tensor | Quantized, activation: Activation | None
    ) -> None:
        super().__init__()
        self.weight, self.activation = (
            keep_matrix(weight, target),
            Gated(activation) if activation else nn.Identity(),
        )

    def forward(self, x: Tensor, counts: Tensor) -> Tensor:
        sizes = counts.tolist()
        *groups, rest = x.split_with_sizes([*sizes, len(x) - sum(sizes)])
        products = [
            functional.linear(rows, self.weight[expert])
            for expert, rows in enumerate(groups)
            if len(rows)
        ]
        result: Tensor = self.activation(
            torch.cat([*products, rest.new_zeros(len(rest), self.weight.shape[1])])
        )
        return result


class HeadProjection(nn.Module):
    def __init__(self, target: Target, weight: Tensor) -> None:
        super().__init__()
        self.weight = _keep(weight, target)

    def forward(self, x: Tensor) -> Tensor:
        return torch.einsum("rhi,hoi->rho", x, self.weight)
