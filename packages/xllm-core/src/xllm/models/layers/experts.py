"""A mixture of experts, in the place of an MLP."""

from typing import final

from attrs import evolve
from torch import Tensor, nn

from xllm.backend import RouterSpec
from xllm.backend.ops.gate import GateSpec
from xllm.models.builder import Builder, activation_named
from xllm.models.spec import Design

_PROJECTIONS = ("gate_proj", "up_proj", "down_proj")


@final
class Mixture(nn.Module):
    """Routed experts, each a gated MLP, and perhaps a shared one that every token uses.

    `matrices` names each expert's gate, up and down projections. Two names are stacks of all
    the experts' instead: gate with up, and down. With `squared_relu` an expert has no gate.
    With a `latent_size` the experts are that wide, and their input is passed beside the router's.
    """

    def __init__(
        self,
        design: Design,
        build: Builder,
        spec: RouterSpec,
        inner_size: int,
        *,
        gate: str = "gate",
        matrices: tuple[str, ...] = _PROJECTIONS,
        bias: str | None = None,
        shared: nn.Module | None = None,
        squared_relu: bool = False,
        latent_size: int | None = None,
    ) -> None:
        super().__init__()
        width = design.config.hidden_size
        experts, inner = build.shard.experts(spec.experts, inner_size)
        if build.shard.ep_size > 1:
            spec = evolve(spec, held=experts.held[0])
        self.gate = build.unquantized().linear(width, {gate: spec.experts})
        self.router = build.router(spec, bias)

        stacked = len(matrices) == 2
        names = matrices if stacked else tuple(f"experts.{{}}.{name}" for name in matrices)
        width = latent_size or width
        if squared_relu:
            self.relu_gate = build.backend.make(GateSpec(function="relu"))
            self.gate_up = build.experts(names[1:2], experts, inner, width)
        else:
            activation = activation_named(design.activation)
            self.gate_up = build.experts(names[:-1], experts, inner + inner, width, activation)
        self.squared_relu = squared_relu
        self.down = build.experts(names[-1:], experts, width, inner)

        self.shared = shared
        self.collectives = build.collectives
        per_expert = (2 if squared_relu else 3) * width * inner_size
        self.idle_parameters = per_expert * (spec.experts - spec.chosen)

    def forward(self, x: Tensor, latent: Tensor | None = None) -> Tensor:
        rows, counts, routes = self.router.dispatch(x if latent is None else latent, self.gate(x))
        rows = self.gate_up(rows, counts)
        if self.squared_relu:
            rows = self.relu_gate(rows, rows)

        mixed = self.router.combine(self.down(rows, counts), routes)
        if self.collectives:
            mixed = self.collectives.sum(mixed)
        return mixed if self.shared is None else mixed + self.shared(x)
