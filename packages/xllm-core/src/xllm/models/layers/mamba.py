"""Mamba-2: a selective state space."""

from collections.abc import Callable

import torch
from attrs import frozen
from torch import Tensor, nn

from xllm.backend.ops.gate import GateSpec
from xllm.backend.ops.matrix import keep_tensor
from xllm.models.builder import Builder
from xllm.models.layers import recurrent
from xllm.models.layers.context import Context
from xllm.models.layers.recurrent import CONV_STATE, SCAN_STATE, ScanState
from xllm.models.sharding import Shard
from xllm.models.spec import Design, LayerSpec


@frozen(kw_only=True)
class MambaSpec:
    """A Mamba-2 mixer, whose settings each family's config names in its own way.

    In the scan's terms, its groups are key heads, and its state size is that of a key.
    """

    state: ScanState
    conv_bias: bool
    projection_bias: bool
    norm_eps: float

    def layer(
        self, name: str, mlp: Callable[[Design, Builder, int], nn.Module] | None
    ) -> LayerSpec:
        def mixer(design: Design, build: Builder) -> nn.Module:
            return Mamba2(self, design.config.hidden_size, build)

        mixer.__dict__["splits_heads"] = True
        return LayerSpec(mixer=mixer, mlp=mlp, cache=self.state, rope=None, mixer_name=name)


class Mamba2(nn.Module):
    """A short convolution, the scan, an output gate and a norm on each group of heads."""

    def __init__(self, spec: MambaSpec, width: int, build: Builder) -> None:
        super().__init__()
        whole = spec.state.scan
        own = spec.state.on_rank(build.shard)
        heads, groups = build.shard.heads(whole.heads, whole.key_heads)
        inner = heads * whole.value_size
        keys = groups * whole.key_size
        channels = inner + keys + keys
        self.sizes = [len(inner), len(channels), len(heads)]
        self.conv_sizes = [len(inner), len(keys), len(keys)]

        bias = spec.projection_bias
        self.into = build.linear(width, {"in_proj": inner + channels + heads}, bias=bias)
        self.conv = recurrent.short_conv(build, "conv1d", own.conv, channels, bias=spec.conv_bias)
        self.scan = recurrent.scan(build, own.scan, heads, skip="D")
        self.output_gate = build.backend.make(GateSpec(function="silu"))
        self.norm = _GroupNorm(spec, build)
        self.out = build.linear(inner, {"out_proj": width}, bias=bias)

    def forward(self, x: Tensor, context: Context) -> Tensor:
        z, channels, step = self.into(x).split_with_sizes(self.sizes, dim=-1)
        channels = context.recur(self.conv, CONV_STATE, channels)
        v, k, q = channels.split_with_sizes(self.conv_sizes, dim=-1)
        mixed = context.recur(self.scan, SCAN_STATE, q, k, v, step, step)
        return self.out(self.norm(self.output_gate(z, mixed)))


class _GroupNorm(nn.Module):
    """An RMSNorm on each group of heads, with a weight for each channel.

    With more ranks than groups, a rank needs the others' channels to find a group's size.
    """

    def __init__(self, spec: MambaSpec, build: Builder) -> None:
        super().__init__()
        scan = spec.state.scan
        backend = build.backend
        shards = [Shard(rank, build.shard.size) for rank in range(build.shard.size)]
        inners = [each.heads(scan.heads, scan.key_heads)[0] * scan.value_size for each in shards]
        inner = inners[build.shard.rank]
        self.own_channels = inner.held[0]
        self.widths = [len(each) for each in inners]
        self.collectives = build.collectives if len(shards) > scan.key_heads else None

        self.group_size = inner.length // scan.key_heads
        ones = torch.ones(self.group_size, dtype=backend.target.activation_dtype)
        self.norm = backend.norm(ones, spec.norm_eps)
        self.multiply = backend.make(GateSpec(function="identity"))
        weight = recurrent.floats(build, "norm.weight", inner)
        with backend.stream.scope():
            self.weight = keep_tensor(weight[None], backend.target)

    def forward(self, x: Tensor) -> Tensor:
        if self.collectives:
            x = self.collectives.gather(x, self.widths)
        normed, _ = self.norm(x.reshape(-1, self.group_size), None)
        normed = normed.view(len(x), -1)
        if self.collectives:
            normed = normed.narrow(1, self.own_channels.start, len(self.own_channels))
        return self.multiply(self.weight.expand(len(x), -1), normed)
