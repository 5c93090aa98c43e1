"""MLPs."""

from typing import final

from torch import Tensor, nn

from xllm.backend.ops.gate import GateSpec
from xllm.models.builder import Builder, activation_named
from xllm.models.spec import Design


@final
class Mlp(nn.Module):
    """`down(activation(gate(x)) * up(x))`, with the inner channels split among ranks."""

    def __init__(self, design: Design, build: Builder, inner_size: int) -> None:
        super().__init__()
        width = design.config.hidden_size
        inner = build.shard.channels(inner_size)
        if design.fused_gate_up:
            projections = {"gate_up_proj": inner + inner}
        else:
            projections = {"gate_proj": inner, "up_proj": inner}

        self.activation = build.backend.gated_activation(activation_named(design.activation))
        self.gate_up = build.linear(width, projections, bias=design.mlp_bias)
        self.down = build.linear(inner, {"down_proj": width}, bias=design.mlp_bias)

    def forward(self, x: Tensor) -> Tensor:
        return self.down(self.activation(self.gate_up(x)))


@final
class SquaredReluMlp(nn.Module):
    """`down(relu(up(x)) ** 2)`, with the inner channels split among ranks."""

    def __init__(self, design: Design, build: Builder, inner_size: int) -> None:
        super().__init__()
        width = design.config.hidden_size
        inner = build.shard.channels(inner_size)
        self.up = build.linear(width, {"up_proj": inner}, bias=design.mlp_bias)
        self.relu_gate = build.backend.make(GateSpec(function="relu"))
        self.down = build.linear(inner, {"down_proj": width}, bias=design.mlp_bias)

    def forward(self, x: Tensor) -> Tensor:
        x = self.up(x)
        return self.down(self.relu_gate(x, x))


def dense_mlp(design: Design, build: Builder, layer: int) -> nn.Module:
    return Mlp(design, build.within("mlp"), design.config.intermediate_size)
