"""Tells which of Transformers' modules compute what one of the backend's ops does.

A name proves nothing, so each candidate is tried on values both small and far beyond the usual.
"""

import inspect
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from xllm.backend import Activation
from xllm.backend.ops.activation import ACTIVATIONS
from xllm.backend.ops.plain_activation import PLAIN_ACTIVATIONS, PlainActivation

_SCALES = (1e-3, 1.0, 3.0, 1e4)
_STAND_IN_WIDTH = 16
_ACTIVATION_MODULES = ("transformers.activations", "torch.nn.modules.activation")
_GATED_MLPS = ({"gate_proj", "up_proj", "down_proj"}, {"gate_up_proj", "down_proj"})


class FoundNorm(NamedTuple):
    """An RMSNorm, or a LayerNorm."""

    eps: float
    offset: float
    """What it adds to its weight."""
    subtracts_mean: bool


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


def norm_of(module: nn.Module) -> FoundNorm | None:
    """If it is a norm along the last axis. Only a LayerNorm may have a bias."""
    stored = dict(module.named_parameters())
    eps = getattr(module, "variance_epsilon", None) or getattr(module, "eps", None)
    if list(stored) not in (["weight"], ["weight", "bias"]) or stored["weight"].ndim != 1:
        return None
    if not isinstance(eps, float) or not _takes_one_input(module):
        return None

    width = len(stored["weight"])
    x = _samples(width)
    weights = dict(zip(stored, random_values(2, width), strict=False))
    got = torch.func.functional_call(module, weights, x)

    for subtracts_mean in (True,) if "bias" in weights else (False, True):
        centred = x - x.mean(-1, keepdim=True) if subtracts_mean else x
        normed = centred * torch.rsqrt(centred.square().mean(-1, keepdim=True) + eps)
        for offset in (0.0, 1.0):
            if agree(got, normed * (weights["weight"] + offset) + weights.get("bias", 0)):
                return FoundNorm(eps, offset, subtracts_mean)
    return None


def plain_activation_of(module: nn.Module) -> PlainActivation | None:
    """If it applies one function to each value: that."""
    if type(module).__module__ not in _ACTIVATION_MODULES or module.state_dict():
        return None
    if not _takes_one_input(module) or getattr(module, "inplace", False):
        return None

    x = _samples(_STAND_IN_WIDTH)
    got = module(x)
    fitting = (name for name, function in PLAIN_ACTIVATIONS.items() if agree(got, function(x)))
    return next(fitting, None)


def embedding_scale_of(module: nn.Module) -> float | None:
    """If it looks rows up in a table: the factor by which it multiplies them."""
    if not isinstance(module, nn.Embedding) or len(list(module.parameters())) > 1:
        return None
    if not _takes_one_input(module):
        return None

    table = random_values(module.num_embeddings, 1)
    scale = float(getattr(module, "embed_scale", 1.0))
    got = torch.func.functional_call(module, {"weight": table}, torch.arange(len(table))[None])
    return scale if agree(got[0], table * scale) else None


def gated_activation_of(module: nn.Module) -> Activation | None:
    """If it is `down(activation(gate(x)) * up(x))`: the activation."""
    linears = {name: child for name, child in module.named_children() if is_linear(child)}
    held = {parameter for child in linears.values() for parameter in child.parameters()}
    if set(linears) not in _GATED_MLPS or set(module.parameters()) != held:
        return None
    if len({child.bias is None for child in linears.values()}) > 1 or not _takes_one_input(module):
        return None

    x = _samples(_STAND_IN_WIDTH)
    gate_up = random_values(2 * _STAND_IN_WIDTH, _STAND_IN_WIDTH)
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
    fitting = (name for name, function in ACTIVATIONS.items() if agree(got, function(gate) * up))
    return next(fitting, None)


def _takes_one_input(module: nn.Module) -> bool:
    return len(inspect.signature(module.forward).parameters) == 1


def random_values(*shape: int) -> Tensor:
    return torch.randn(shape, generator=torch.Generator().manual_seed(len(shape)))


def _samples(width: int) -> Tensor:
    """`[1, rows, width]`, with rows of very different sizes whose mean is not 0."""
    return (random_values(1, len(_SCALES), width) + 0.5) * torch.tensor(_SCALES)[:, None]


def agree(got: Any, expected: Tensor) -> bool:
    if not isinstance(got, Tensor) or got.shape != expected.shape:
        return False
    return bool(((got - expected).norm(dim=-1) <= 2e-6 * expected.norm(dim=-1)).all())
