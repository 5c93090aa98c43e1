"""What a family declares: a design for the whole decoder, and from that a spec for each layer."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any, NamedTuple

from attrs import Factory, evolve, field, frozen
from torch import Tensor, nn

from xllm.backend import IndexerSpec, StepInputs
from xllm.errors import CheckpointError
from xllm.models.builder import Builder
from xllm.models.sharding import Shard

Mixer = Callable[["Design", Builder], nn.Module]
"""Makes the module that mixes tokens, which is called with its input and a `Context`."""
MlpFactory = Callable[["Design", Builder, int], nn.Module]
"""Makes the MLP of the layer with this index."""

_LAYER_TYPES = ("full_attention", "sliding_attention")


@frozen(kw_only=True)
class CacheSpec:
    """A layer's KV cache, and the attention that reads it. Like layers have equal specs."""

    heads: int
    kv_heads: int
    head_size: int
    scale: float
    soft_cap: float | None = None
    window: int | None = None
    """How many keys a query sees, its own included. `None` is all."""
    chunked: bool = False
    """Whether windows are chunks, which start at multiples of their size."""
    latent_size: int | None = None
    """For latent attention, in which a value is so many leading channels of its key."""
    sinks: bool = False
    """Whether the mixer passes `attend` a learned logit for each head."""
    bidirectional: bool = False
    """Whether the tokens of an image all see each other."""
    indexer: IndexerSpec | None = None
    """For sparse attention, in which the mixer passes `attend` the keys that were chosen."""
    reuses_choice: bool = False
    """Whether those are an earlier layer's choice, so that this one caches no indexer's keys."""
    cross_rows: int | None = None
    """For cross-attention: the rows of the encoder's output. Such layers come after all others."""

    def on_rank(self, shard: Shard) -> "CacheSpec":
        heads, kv_heads = shard.heads(self.heads, self.kv_heads)
        return evolve(self, heads=len(heads), kv_heads=len(kv_heads))


@frozen
class SharedCache:
    """The KV cache of an earlier layer, whose heads, window and RoPE this one must have too."""

    layer: int

    def on_rank(self, shard: Shard) -> "SharedCache":
        return self


class StateSpec(ABC):
    """A layer's recurrent state: float32 arrays with a slot for each sequence."""

    @abstractmethod
    def shapes(self, log_rows: int) -> list[tuple[int, ...]]:
        """Of a slot in each array, with room to log so many draft tokens."""

    @abstractmethod
    def on_rank(self, shard: Shard) -> "StateSpec":
        """This rank's part."""


LayerCacheSpec = CacheSpec | SharedCache | StateSpec


@frozen(kw_only=True)
class RotarySpec:
    """A layer's RoPE. Layers with equal specs share a table."""

    head_size: int
    layer_type: str | None = None
    """The key of its parameters, where the config has a set for each type of layer."""


@frozen(kw_only=True)
class ImageSpec:
    """How a decoder takes images."""

    mrope_axes: tuple[int, ...] | None = None
    """For each frequency of M-RoPE, whether it counts time (0), rows (1) or columns (2)."""
    deepstack_layers: int = 0
    """After so many of the first layers, more of an image's features are added."""
    bidirectional_layers: frozenset[int] = frozenset()
    """Those in which the tokens of an image all see each other."""


@frozen(kw_only=True)
class LayerSpec:
    """One block of the decoder."""

    mixer: Mixer | None
    mlp: MlpFactory | None
    """A block may lack either, and then the norms around it too."""
    cache: LayerCacheSpec | None
    """`None` if the mixer keeps nothing between steps."""
    rope: RotarySpec | None
    """`None` if it has no positional embedding (NoPE)."""
    mixer_name: str = "self_attn"
    """The mixer's name in the checkpoint."""
    design: "Design | None" = field(default=None, eq=False, repr=False)
    """What the block is built from, if it differs from the model's, as in its heads."""

    @property
    def reads_earlier_layer(self) -> bool:
        """Whether its mixer needs more of a step than the hidden state."""
        if isinstance(self.cache, CacheSpec):
            return self.cache.reuses_choice
        return isinstance(self.cache, SharedCache)

    @property
    def splits_heads(self) -> bool:
        """Whether the mixer declares that ranks share out its heads. If not, each runs it whole.

        The declaration is not inherited, since a subclass may add weights that need it too.
        """
        return bool(getattr(self.mixer, "__dict__", {}).get("splits_heads"))


def layer_type_of(config: Any, index: int, *known: str) -> str:
    """What the config's `layer_types` says of a layer, which must be one of those known."""
    layer_types = getattr(config, "layer_types", None)
    layer_type = layer_types[index] if layer_types else "full_attention"
    if layer_type not in known:
        raise CheckpointError(
            f"layer {index} has the type {layer_type!r}, which xllm does not run in a "
            f"{config.model_type} model; it runs: {', '.join(known)}"
        )
    return layer_type


def usual_layer(design: "Design", index: int, *other_types: str) -> LayerSpec:
    """Full or sliding-window attention with RoPE, and the design's MLP.

    `other_types` of layers pass as full attention, which the caller then changes.
    """
    config = design.config
    layer_type = layer_type_of(config, index, *_LAYER_TYPES, *other_types)

    cache = attention_cache(design, design.windows[index])
    one_rope_for_all = "rope_type" in rope_parameters(config)
    rope = RotarySpec(
        head_size=design.rope_size or design.head_size,
        layer_type=None if one_rope_for_all else layer_type,
    )
    return LayerSpec(mixer=design.attention, mlp=design.mlp, cache=cache, rope=rope, design=design)


def attention_cache(design: "Design", window: int | None) -> CacheSpec:
    return CacheSpec(
        heads=design.heads,
        kv_heads=design.kv_heads,
        head_size=design.head_size,
        scale=design.attention_scale,
        soft_cap=design.soft_cap,
        window=window,
    )


def rope_parameters(config: Any) -> dict[str, Any]:
    """Empty for a model without RoPE."""
    return getattr(config, "rope_parameters", None) or {}


class LayerEnds(nn.Module, ABC):
    """What a model does to its hidden state after each layer, as Gemma 4 does."""

    @abstractmethod
    def inputs(self, embedded: Tensor, step: StepInputs) -> Tensor | None:
        """What all layers need of a step's embeddings, which later ops may overwrite."""

    @abstractmethod
    def forward(self, layer: int, hidden: Tensor, inputs: Tensor | None) -> Tensor: ...


class Norms(NamedTuple):
    """The names of the norms in the checkpoint. `None` is no norm."""

    before_attention: str | None = "input_layernorm"
    after_attention: str | None = None
    before_mlp: str | None = "post_attention_layernorm"
    after_mlp: str | None = None
    final: str = "norm"


@frozen(kw_only=True)
class Design:
    """All the ways in which a family differs from the shared decoder. Sizes are for all ranks."""

    config: Any
    layer: Callable[["Design", int], LayerSpec] = usual_layer
    """Gives the spec of the layer with this index. Layers that differ are told apart here."""

    attention: Mixer
    heads: int
    kv_heads: int
    head_size: int
    attention_scale: float
    windows: tuple[int | None, ...]
    """Each layer's sliding window."""
    soft_cap: float | None = None
    """Of the attention scores."""
    rope_size: int | None = None
    """The size of the heads that RoPE sees, if the cache has others."""
    rope_interleaved: bool = False
    """Whether the checkpoint rotates neighbouring channels, not the halves of a head."""
    indexer_rope_interleaved: bool = False
    """Likewise, in the indexer of sparse attention."""
    qkv_bias: bool = False
    out_bias: bool = False
    fused_qkv: bool = False
    qk_norm: bool = False
    output_gate: bool = False
    """Whether each head of `q_proj` is followed by a sigmoid gate on that head's output."""

    mlp: MlpFactory
    activation: str = "silu"
    mlp_bias: bool = False
    fused_gate_up: bool = False

    layer_ends: Callable[["Design", Builder], "LayerEnds"] | None = None
    """Makes what follows each layer, from the builder of the whole stack."""

    norms: Norms = Factory(Norms)
    norm_eps: float | None = None
    """`None` is the config's `rms_norm_eps`."""
    norm_offset: float = 0.0
    """Added to every norm's weight."""
    embedding_scale: float = 1.0
    residual_scale: float = 1.0
    logit_scale: float = 1.0
    logit_soft_cap: float | None = None

    def layer_specs(self) -> tuple[LayerSpec, ...]:
        return tuple(self.layer(self, index) for index in range(self.config.num_hidden_layers))
