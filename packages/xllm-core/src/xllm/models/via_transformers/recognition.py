"""Tells which of Transformers' modules compute what one of the backend's ops does.

A name proves nothing, so each candidate is tried on values both small and far beyond the usual.
"""

import inspect
from typing import Any

import torch
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from xllm.backend import Activation
from xllm.backend.ops.activation import ACTIVATIONS

_SCALES = (1e-3, 1.0, 3.0, 1e4)
_STAND_IN_WIDTH = 16
_GATED_MLPS = ({"gate_proj", "up_proj", "down_proj"}, {"gate_up_proj", "down_proj"})


def is_linear(module: nn.Module) -> bool:
    return type(module).forward in (nn.Linear.forward, Conv1D.forward)


def is_rotary(module: nn.Module) -> bool:
    """Whether it gives RoPE's angles for `position_ids`."""
    if not type(module).__name__.endswith("RotaryEmbedding"):
        return False
    return list(inspect.signature(module.forward).parameters)[:2] == ["x", "position_ids"]


def is_experts(module: nn.Module) -> bool:
    """Whether it follows Transformers' experts interface, whose decorator adds these attributes."""
    return hasattr(module, "has_gate") and hasattr(module, "is_transposed")


def rms_norm_of(module: nn.Module) -> tuple[float, float] | None:
    """If it is an RMSNorm: its epsilon, and what it adds to its weight."""
    weights = dict(module.named_parameters())
    eps = getattr(module, "variance_epsilon", None) or getattr(module, "eps", None)
    if list(weights) != ["weight"] or weights["weight"].ndim != 1 or not isinstance(eps, float):
        return None
    if not _takes_one_input(module):
        return None

    width = len(weights["weight"])
    x = _samples(width)
    weight = _random(width)
    got = torch.func.functional_call(module, {"weight": weight}, x)
    normed = x * torch.rsqrt(x.square().mean(-1, keepdim=True) + eps)
    return next(((eps, add) for add in (0.0, 1.0) if _agree(got, normed * (weight + add))), None)


def embedding_scale_of(module: nn.Module) -> float | None:
    """If it looks rows up in a table: the factor by which it multiplies them."""
    if not isinstance(module, nn.Embedding) or len(list(module.parameters())) > 1:
        return None
    if not _takes_one_input(module):
        return None

    table = _random(module.num_embeddings, 1)
    scale = float(getattr(module, "embed_scale", 1.0))
    got = torch.func.functional_call(module, {"weight": table}, torch.arange(len(table))[None])
    return scale if _agree(got[0], table * scale) else None


def gated_activation_of(module: nn.Module) -> Activation | None:
    """If it is `down(activation(gate(x)) * up(x))`: the activation."""
    linears = {name: child for name, child in module.named_children() if is_linear(child)}
    held = {parameter for child in linears.values() for parameter in child.parameters()}
    if set(linears) not in _GATED_MLPS or set(module.parameters()) != held:
        return None
    if len({child.bias is None for child in linears.values()}) > 1 or not _takes_one_input(module):
        return None

    x = _samples(_STAND_IN_WIDTH)
    gate_up = _random(2 * _STAND_IN_WIDTH, _STAND_IN_WIDTH)
    gate, up = gate_up.chunk(2)
    down = torch.eye(_STAND_IN_WIDTH)
    small = {"gate_up_proj": gate_up, "gate_proj": gate, "up_proj": up, "down_proj": down}
    weights: dict[str, Any] = {f"{name}.weight": small[name] for name in linears}
    if linears["down_proj"].bias is not None:
        weights |= {f"{name}.bias": torch.zeros(len(small[name])) for name in linears}

    try:
        got = torch.func.functional_call(module, weights, x)
    except RuntimeError:  # it relies on its own sizes
        return None
    return _activation_giving(got, x @ gate.T, x @ up.T)


def experts_activation_of(module: Any) -> Activation | None:
    """If its experts gate the second half of a product by the first: the activation."""
    has_other_weights = len(list(module.parameters())) > 2
    if not module.has_gate or has_other_weights:
        return None
    gate_up = _samples(module.gate_up_proj.shape[2 if module.is_transposed else 1])[0]
    return _activation_giving(module._apply_gate(gate_up.clone()), *gate_up.chunk(2, dim=-1))


def _activation_giving(got: Tensor, gate: Tensor, up: Tensor) -> Activation | None:
    fitting = (name for name, function in ACTIVATIONS.items() if _agree(got, function(gate) * up))
    return next(fitting, None)


def _takes_one_input(module: nn.Module) -> bool:
    return len(inspect.signature(module.forward).parameters) == 1


def _random(*shape: int) -> Tensor:
    return torch.randn(shape, generator=torch.Generator().manual_seed(len(shape)))


def _samples(width: int) -> Tensor:
    """`[1, rows, width]`, with rows of very different sizes whose mean is not 0."""
    return (_random(1, len(_SCALES), width) + 0.5) * torch.tensor(_SCALES)[:, None]


def _agree(got: Any, expected: Tensor) -> bool:
    if not isinstance(got, Tensor) or got.shape != expected.shape:
        return False
    return bool(((got - expected).norm(dim=-1) <= 2e-6 * expected.norm(dim=-1)).all())
