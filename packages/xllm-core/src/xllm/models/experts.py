"""A mixture of experts, in the place of an MLP."""

from torch import Tensor, nn

from xllm.backend import RouterSpec
from xllm.models.builder import Builder, activation_named
from xllm.models.design import Design


class Mixture(nn.Module):
    """`matrices` name each expert's gate, up and down projections; or two stacks of all: gate with up, and down."""

    def __init__(
        self,
        design: Design,
        build: Builder,
        spec: RouterSpec,
        inner: int,
        *,
        gate: str = "gate",
        matrices: tuple[str, ...] = ("gate_proj", "up_proj", "down_proj"),
        bias: str | None = None,
        shared: nn.Module | None = None,
    ) -> None:
        super().__init__()
        width, count = design.config.hidden_size, spec.experts
        names = (
            matrices if len(matrices) == 2 else tuple(f"experts.{{}}.{name}" for name in matrices)
        )
        self.gate, self.shared = build.unquantized().linear(width, {gate: count}), shared
        self.router = build.router(spec, bias)
        self.gate_up = build.experts(
            names[:-1], count, 2 * inner, width, activation_named(design.activation)
        )
        self.down = build.experts(names[-1:], count, width, inner)
        self.idle_parameters = 3 * width * inner * (count - spec.chosen)

    def forward(self, x: Tensor) -> Tensor:
        rows, counts, routes = self.router.dispatch(x, self.gate(x))
        mixed = self.router.combine(self.down(self.gate_up(rows, counts), counts), routes)
        return mixed if self.shared is None else mixed + self.shared(x)
