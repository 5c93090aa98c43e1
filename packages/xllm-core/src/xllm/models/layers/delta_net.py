"""Gated DeltaNet: linear attention by the gated delta rule."""

from typing import Any

import torch
from torch import Tensor, nn

from xllm.backend import Linear
from xllm.backend.ops.gate import GateSpec
from xllm.backend.ops.scan import ScanSpec
from xllm.models.builder import Builder
from xllm.models.layers import recurrent
from xllm.models.layers.context import Context
from xllm.models.layers.recurrent import CONV_STATE, SCAN_STATE, ScanState
from xllm.models.sharding import Split
from xllm.models.spec import Design


def delta_net_state(config: Any) -> ScanState:
    recurrent.require_activation(config.model_type, config.hidden_act, "silu", "swish")
    scan = ScanSpec(
        heads=config.linear_num_value_heads,
        key_heads=config.linear_num_key_heads,
        key_size=config.linear_key_head_dim,
        value_size=config.linear_value_head_dim,
        delta_rule=True,
    )
    return ScanState(scan, taps=config.linear_conv_kernel_dim)


class GatedDeltaNet(nn.Module):
    """Qwen3.5's: a short convolution, the scan, a norm on each head and an output gate."""

    splits_heads = True

    def __init__(self, design: Design, build: Builder) -> None:
        super().__init__()
        config = design.config
        whole = delta_net_state(config)
        own = whole.on_rank(build.shard)
        heads, key_heads = build.shard.heads(whole.scan.heads, whole.scan.key_heads)
        keys = key_heads * whole.scan.key_size
        values = heads * whole.scan.value_size
        self.value_size = whole.scan.value_size
        self.sizes = [len(keys), len(keys), len(values)]

        self.qkvz, self.gates = self.projections(config, build, heads, key_heads)
        channels = keys + keys + values
        self.conv = recurrent.short_conv(build, "conv1d", own.conv, channels, bias=False)
        self.scan = recurrent.scan(build, own.scan, heads, skip=None)
        self.norm = build.norm("norm", self.value_size, config.rms_norm_eps)
        self.output_gate = build.backend.make(GateSpec(function="silu"))
        self.out = build.linear(values, {"out_proj": config.hidden_size})

    @staticmethod
    def projections(
        config: Any, build: Builder, heads: Split, key_heads: Split
    ) -> tuple[Linear, Linear]:
        """One for q, k, v and the output gate, and a small one for beta and the step.

        The second is never quantized: its errors would add up in the state.
        """
        width = config.hidden_size
        keys = key_heads * config.linear_key_head_dim
        values = heads * config.linear_value_head_dim
        return (
            build.linear(width, {"in_proj_qkv": keys + keys + values, "in_proj_z": values}),
            build.unquantized().linear(width, {"in_proj_b": heads, "in_proj_a": heads}),
        )

    def forward(self, x: Tensor, context: Context) -> Tensor:
        qkv, z = self.qkvz(x).split_with_sizes([sum(self.sizes), self.sizes[-1]], dim=-1)
        gates = self.gates(x)
        beta, step = gates.split_with_sizes([gates.shape[1] // 2] * 2, dim=-1)

        q, k, v = context.recur(self.conv, CONV_STATE, qkv).split_with_sizes(self.sizes, dim=-1)
        mixed = context.recur(self.scan, SCAN_STATE, q, k, v, step, beta)
        normed, _ = self.norm(mixed.reshape(-1, self.value_size), None)
        return self.out(self.output_gate(z, normed.view(len(x), -1)))


class InterleavedDeltaNet(GatedDeltaNet):
    """Qwen3-Next's, whose checkpoint keeps all the rows for one key head together."""

    splits_heads = True

    @staticmethod
    def projections(
        config: Any, build: Builder, heads: Split, key_heads: Split
    ) -> tuple[Linear, Linear]:
        per_key_head = heads.length // key_heads.length
        first = heads.held[0].start - key_heads.held[0].start * per_key_head
        own_heads = slice(first, first + len(heads))  # among those of this rank's key heads

        def linear(build: Builder, name: str, key_sizes: list[int], value_size: int) -> Linear:
            """Each key head has parts of these sizes, and then two with so much for each head."""
            sizes = [*key_sizes, per_key_head * value_size, per_key_head * value_size]
            stored = key_heads * sum(sizes)
            parts = torch.arange(len(stored)).view(len(key_heads), -1).split_with_sizes(sizes, 1)
            of_heads = [part.reshape(-1, value_size)[own_heads] for part in parts[-2:]]
            order = torch.cat([part.flatten() for part in (*parts[:-2], *of_heads)])
            return build.linear(config.hidden_size, {name: stored}, order=order)

        key_sizes = [config.linear_key_head_dim] * 2
        return (
            linear(build, "in_proj_qkvz", key_sizes, config.linear_value_head_dim),
            linear(build.unquantized(), "in_proj_ba", [], 1),
        )
