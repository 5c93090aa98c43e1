"""The layers that text encoders, vision towers and speech encoders share.

Attention is bidirectional and has no cache. Sequences lie one below the other, without padding.
"""

from collections.abc import Callable, Iterable
from typing import Literal, NamedTuple

import torch
from attrs import frozen
from torch import Tensor, nn

from xllm.backend import Norm, Rope
from xllm.backend.ops.packed_attention import PackedAttentionSpec
from xllm.backend.ops.plain_activation import PlainActivation, PlainActivationSpec
from xllm.models.builder import Builder, Size, activation_named
from xllm.models.sharding import Split

_PLAIN_ONLY: dict[str, PlainActivation] = {
    "quick_gelu": "quick_gelu",
    "relu": "relu",
    "tanh": "tanh",
}


class EncoderNames(NamedTuple):
    """The modules of one layer, as its checkpoint names them."""

    qkv: tuple[str, ...]
    """The three projections, or one that holds them in that order."""
    out: str
    up: tuple[str, ...]
    """One projection. A gated MLP has the gate's and then the other, or one that holds both."""
    down: str
    attention_norm: str | None
    """`None` in a pre-norm layer whose input is normed already."""
    mlp_norm: str


@frozen(kw_only=True)
class EncoderSpec:
    """One layer of an encoder: attention and an MLP, each with a norm and a residual connection."""

    names: EncoderNames
    width: int
    heads: int
    head_size: int
    inner_size: int
    activation: str
    """As Transformers names it."""
    gated: bool = False
    post_norm: bool = False
    """Whether a norm follows each residual sum, as in BERT, and does not precede each branch."""
    norm: Literal["layer", "rms"] = "layer"
    norm_eps: float
    norm_bias: bool = True
    attention_bias: bool = True
    """Whether the projections have one. A bias that no layer stores, as Whisper's keys', is 0."""
    mlp_bias: bool = True
    window: int | None = None
    """A row sees so many rows on each side of its own."""


class PackedBatch(NamedTuple):
    """Which rows make up each sequence."""

    starts: Tensor
    """int32: each sequence's first row, and then the end of the last."""
    longest: int
    """No sequence has more rows."""
    positions: Tensor | None = None
    """What the layers' RoPE takes, if they have any."""


def encoder_norm(spec: EncoderSpec, build: Builder, name: str, width: int | None = None) -> Norm:
    """A norm of the kind that such layers have, over their width unless another is given."""
    width = width or spec.width
    if spec.norm == "rms":
        return build.norm(name, width, spec.norm_eps)
    return build.layer_norm(name, width, spec.norm_eps, bias=spec.norm_bias)


def plain_activation(build: Builder, name: str) -> Callable[[Tensor], Tensor]:
    """The activation that Transformers calls so. It may overwrite its input."""
    activation = _PLAIN_ONLY.get(name) or activation_named(name)
    return build.backend.make(PlainActivationSpec(activation=activation))


class EncoderMlp(nn.Module):
    """A plain or a gated MLP, with the inner channels split among ranks."""

    def __init__(self, spec: EncoderSpec, build: Builder) -> None:
        super().__init__()
        inner = build.shard.channels(spec.inner_size)
        outputs = _projections(spec.names.up, inner, 2 if spec.gated else 1)
        self.up = build.linear(spec.width, outputs, bias=spec.mlp_bias)
        self.down = build.linear(inner, {spec.names.down: spec.width}, bias=spec.mlp_bias)

        self.activation: Callable[[Tensor], Tensor]
        if spec.gated:
            self.activation = build.backend.gated_activation(activation_named(spec.activation))
        else:
            self.activation = plain_activation(build, spec.activation)

    def forward(self, x: Tensor) -> Tensor:
        return self.down(self.activation(self.up(x)))


class EncoderLayer(nn.Module):
    """One layer, with its heads split among ranks.

    The hidden state comes and goes as two terms, which the next norm adds. After a post-norm layer
    the second is `None`. The halves around `attention` treat each row by itself.
    """

    def __init__(
        self,
        spec: EncoderSpec,
        build: Builder,
        *,
        rope: Rope | None = None,
        head_order: Tensor | None = None,
        relative_bias: Tensor | None = None,
    ) -> None:
        """`head_order` is the checkpoint's channel for each that RoPE wants in a head of q and k.

        `relative_bias` is as for `PackedAttentionSpec`, with the heads of all ranks.
        """
        super().__init__()
        names = spec.names
        heads, _ = build.shard.heads(spec.heads, spec.heads)
        channels = heads * spec.head_size
        self.post_norm = spec.post_norm
        self.rope = rope

        order = None if head_order is None else _qkv_order(head_order, len(heads))
        outputs = _projections(names.qkv, channels, 3)
        self.qkv = build.linear(spec.width, outputs, bias=spec.attention_bias, order=order)
        self.out = build.linear(channels, {names.out: spec.width}, bias=spec.attention_bias)

        [own] = heads.held
        attention = PackedAttentionSpec(
            heads=len(own),
            kv_heads=len(own),
            head_size=spec.head_size,
            scale=spec.head_size**-0.5,
            window=spec.window,
        )
        bias = None if relative_bias is None else relative_bias[own.start : own.stop]
        self.attention = build.backend.make(attention, bias=bias)

        self.attention_norm = None
        if names.attention_norm:
            self.attention_norm = encoder_norm(spec, build, names.attention_norm)
        self.mlp_norm = encoder_norm(spec, build, names.mlp_norm)
        self.mlp = EncoderMlp(spec, build)

    def forward(
        self, x: Tensor, residual: Tensor | None, batch: PackedBatch
    ) -> tuple[Tensor, Tensor | None]:
        q, k, v, residual = self.before_attention(x, residual, batch.positions)
        attended = self.attention(q, k, v, batch.starts, batch.longest)
        return self.after_attention(attended, residual)

    def before_attention(
        self, x: Tensor, residual: Tensor | None, positions: Tensor | None
    ) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        """The queries, keys and values, and the residual."""
        if self.attention_norm and not self.post_norm:
            x, residual = self.attention_norm(x, residual)
        else:
            x = residual = x if residual is None else x + residual

        q, k, v = self.qkv(x).chunk(3, dim=-1)
        if self.rope:
            assert positions is not None
            q, k = self.rope(q, k, positions)
        return q, k, v, residual

    def after_attention(self, attended: Tensor, residual: Tensor) -> tuple[Tensor, Tensor | None]:
        if not self.post_norm:
            x, residual = self.mlp_norm(self.out(attended), residual)
            return self.mlp(x), residual

        assert self.attention_norm
        x, _ = self.attention_norm(self.out(attended), residual)
        x, _ = self.mlp_norm(self.mlp(x), x)
        return x, None


class EncoderStack(nn.Module):
    """Layers, one after another. Pre-norm layers leave a sum for a final norm to take."""

    def __init__(self, layers: Iterable[nn.Module]) -> None:
        super().__init__()
        self.layers = nn.ModuleList(layers)

    def forward(
        self, x: Tensor, residual: Tensor | None, batch: PackedBatch, layers: range | None = None
    ) -> tuple[Tensor, Tensor | None]:
        """Through all layers, or only through these."""
        for index in range(len(self.layers)) if layers is None else layers:
            x, residual = self.layers[index](x, residual, batch)
        return x, residual


def _projections(names: tuple[str, ...], outputs: Split, count: int) -> dict[str, Size]:
    """So many projections of one size, whether the checkpoint has them apart or fused."""
    if len(names) == count:
        return dict.fromkeys(names, outputs)
    [fused] = names
    return {fused: sum([outputs] * (count - 1), outputs)}


def _qkv_order(head_order: Tensor, heads: int) -> Tensor:
    order = torch.arange(3 * heads * len(head_order)).view(3, heads, -1)
    order[:2] = order[:2, :, head_order]
    return order.flatten()
