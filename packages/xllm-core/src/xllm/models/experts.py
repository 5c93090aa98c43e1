"""A mixture of experts, in the place of an MLP."""

import torch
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
        width, count, backend = design.config.hidden_size, spec.experts, build.backend

        def stack(names: tuple[str, ...], outputs: int, inputs: int) -> Tensor:
            if len(matrices) == 2:
                return build.read({f"{names[0]}.weight": count}, outputs, inputs)
            each = {f"experts.{i}.{name}.weight": outputs // len(names) for i in range(count) for name in names}
            return build.read(each, inputs).view(count, outputs, inputs)

        self.gate, self.shared = build.linear(width, {gate: count}), shared
        self.router = backend.router(
            spec, build.read({bias: count}, dtype=torch.float32) if bias else torch.zeros(count)
        )
        self.gate_up = backend.grouped_matmul(
            stack(matrices[:-1], 2 * inner, width), activation_named(design.activation)
        )
        self.down = backend.grouped_matmul(stack(matrices[-1:], width, inner))
        self.idle_parameters = 3 * width * inner * (count - spec.chosen)

    def forward(self, x: Tensor) -> Tensor:
        rows, counts, routes = self.router.dispatch(x, self.gate(x))
        mixed = self.router.combine(self.down(self.gate_up(rows, counts), counts), routes)
        return mixed if self.shared is None else mixed + self.shared(x)
