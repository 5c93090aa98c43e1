"""Gemma 4's text model: heads that differ by layer, shared KV, per-layer embeddings, experts."""

from functools import partial
from typing import Any

import torch
from attrs import evolve
from torch import Tensor, nn

from xllm.backend import RouterSpec, StepInputs
from xllm.backend.graphs import IMAGE_MASK
from xllm.backend.ops.expert_affine import ExpertAffineSpec
from xllm.backend.ops.qk_norm import norm_heads
from xllm.backend.ops.select_rows import SelectRowsSpec
from xllm.checkpoint.saved import derived
from xllm.errors import CheckpointError
from xllm.models.builder import Builder, activation_named
from xllm.models.families.gemma import NORMS
from xllm.models.families.llama import sliding_windows
from xllm.models.layers.context import Context
from xllm.models.layers.experts import Experts, Mixture
from xllm.models.layers.mlp import Mlp
from xllm.models.layers.norm import qk_norm, rms_norm, weightless_norm
from xllm.models.sharding import Split
from xllm.models.spec import Design, LayerEnds, LayerSpec, SharedCache, usual_layer


def gemma4(config: Any) -> Design:
    if config.use_bidirectional_attention == "all":
        raise CheckpointError("a Gemma 4 model that attends in both directions is not supported")

    heads = derived(_heads_by_layer, config)
    kv_heads, head_size = heads[0]
    return Design(
        config=config,
        layer=partial(_layer, heads),
        attention=_Attention,
        heads=config.num_attention_heads,
        kv_heads=kv_heads,
        head_size=head_size,
        attention_scale=1.0,
        windows=sliding_windows(config),
        qkv_bias=config.attention_bias,
        out_bias=config.attention_bias,
        mlp=_MlpAndExperts if config.enable_moe_block else _mlp,
        activation=config.hidden_activation,
        layer_ends=_PerLayerEmbeddings if config.hidden_size_per_layer_input else _LayerScalars,
        norms=NORMS._replace(before_mlp=None) if config.enable_moe_block else NORMS,
        embedding_scale=config.hidden_size**0.5,
        logit_soft_cap=config.final_logit_softcapping,
    )


def _heads_by_layer(config: Any) -> list[list[int]]:
    """Each layer's number of KV heads, and their size."""
    layers = (config.per_layer_config[index] for index in range(config.num_hidden_layers))
    return [[layer.num_key_value_heads, layer.head_dim] for layer in layers]


def _first_sharing_layer(config: Any) -> int:
    return int(config.num_hidden_layers - config.num_kv_shared_layers)


def _layer(heads: list[list[int]], design: Design, index: int) -> LayerSpec:
    config = design.config
    kv_heads, head_size = heads[index]
    layer = usual_layer(evolve(design, kv_heads=kv_heads, head_size=head_size), index)
    layer_type = config.layer_types[index]

    if index < _first_sharing_layer(config):
        keys_are_values = config.attention_k_eq_v and layer_type == "full_attention"
        return evolve(layer, mixer=_KeysAsValues) if keys_are_values else layer

    owner_types = config.layer_types[: _first_sharing_layer(config)]
    owners = [owner for owner, each in enumerate(owner_types) if each == layer_type]
    if not owners:
        raise CheckpointError(f"layer {index} has no earlier {layer_type} layer to share KV with")
    return evolve(layer, mixer=_SharingAttention, cache=SharedCache(owners[-1]))


def _mlp(design: Design, build: Builder, layer: int) -> nn.Module:
    config = design.config
    is_double = config.use_double_wide_mlp and layer >= _first_sharing_layer(config)
    return Mlp(design, build.within("mlp"), config.intermediate_size * (2 if is_double else 1))


class _Attention(nn.Module):
    """Attention with a norm on each head of queries, keys and values."""

    splits_heads = True
    kv_projections: tuple[str, ...] = ("k_proj", "v_proj")

    def __init__(self, design: Design, build: Builder) -> None:
        super().__init__()
        width = design.config.hidden_size
        self.head_size = design.head_size
        heads, kv_heads = build.shard.heads(design.heads, design.kv_heads)
        q = heads * design.head_size

        projections = {"q_proj": q} | dict.fromkeys(self.kv_projections, kv_heads * self.head_size)
        self.sizes = [len(each) for each in projections.values()]
        self.qkv = build.linear(width, projections, bias=design.qkv_bias)
        self.qk_norm = qk_norm(design, build, None)
        self.v_norm = weightless_norm(design, build, design.head_size)
        self.out = build.linear(q, {"o_proj": width}, bias=design.out_bias)

    def forward(self, x: Tensor, context: Context) -> Tensor:
        q, *kv = self.qkv(x).split_with_sizes(self.sizes, dim=-1)
        v = norm_heads(self.v_norm, kv[-1], self.head_size)  # first, as the keys' may overwrite
        q, k = self.qk_norm(q, kv[0])
        return self.out(context.rotate_and_attend(q, k, v))


class _KeysAsValues(_Attention):
    """One projection gives both keys and values."""

    splits_heads = True
    kv_projections = ("k_proj",)


class _SharingAttention(nn.Module):
    """Attention to the keys and values of an earlier layer."""

    splits_heads = True

    def __init__(self, design: Design, build: Builder) -> None:
        super().__init__()
        width = design.config.hidden_size
        self.head_size = design.head_size
        heads, _ = build.shard.heads(design.heads, design.kv_heads)
        q = heads * design.head_size

        self.q = build.linear(width, {"q_proj": q}, bias=design.qkv_bias)
        self.q_norm = rms_norm(design, build, "q_norm", design.head_size)
        self.out = build.linear(q, {"o_proj": width}, bias=design.out_bias)

    def forward(self, x: Tensor, context: Context) -> Tensor:
        q = norm_heads(self.q_norm, self.q(x), self.head_size)
        k, v = context.shared_keys_and_values()
        return self.out(context.rotate_and_attend(q, k, v))


class _ScaledExperts(Experts):
    """Each expert's result has a learned factor."""

    def __init__(self, design: Design, build: Builder, count: Split, inner: Split) -> None:
        super().__init__(design, build, count, inner)
        factors = build.read({"router.per_expert_scale": count}, dtype=torch.float32)
        biases = torch.zeros(len(count), design.config.hidden_size)
        self.scale = build.backend.make(ExpertAffineSpec(), factors=factors, biases=biases)

    def forward(self, rows: Tensor, counts: Tensor) -> Tensor:
        return self.scale(super().forward(rows, counts), counts)


class _MlpAndExperts(nn.Module):
    """An MLP beside a mixture. Each of them, and the router, has its own norms."""

    def __init__(self, design: Design, build: Builder, layer: int) -> None:
        super().__init__()
        config = design.config
        width = config.hidden_size
        self.before_mlp = rms_norm(design, build, "pre_feedforward_layernorm")
        self.mlp = _mlp(design, build, layer)
        self.after_mlp = rms_norm(design, build, "post_feedforward_layernorm_1")

        router_weight = build.read({"router.scale": width}, dtype=torch.float32) * width**-0.5
        router_weight = router_weight.to(build.backend.target.activation_dtype)
        self.before_router = build.backend.norm(router_weight, config.rms_norm_eps)
        self.before_experts = rms_norm(design, build, "pre_feedforward_layernorm_2")
        self.mixture = Mixture(
            design,
            build,
            RouterSpec(experts=config.num_experts, chosen=config.top_k_experts),
            config.moe_intermediate_size,
            gate="router.proj",
            experts=_ScaledExperts,
        )
        self.after_experts = rms_norm(design, build, "post_feedforward_layernorm_2")

    def forward(self, x: Tensor) -> Tensor:
        for_mlp, _ = self.before_mlp(x, None)
        dense, _ = self.after_mlp(self.mlp(for_mlp), None)

        for_router, _ = self.before_router(x, None)
        for_experts, _ = self.before_experts(x, None)
        routed, _ = self.after_experts(self.mixture(for_router, for_experts), None)
        return dense + routed


class _LayerScalars(LayerEnds):
    """A learned factor on the hidden state after each layer."""

    def __init__(self, design: Design, build: Builder) -> None:
        super().__init__()
        layers = range(design.config.num_hidden_layers)
        names = {f"layers.{layer}.layer_scalar": 1 for layer in layers}
        self.scalars: list[float] = build.read(names, dtype=torch.float32).tolist()

    def inputs(self, embedded: Tensor, step: StepInputs) -> Tensor | None:
        return None

    def forward(self, layer: int, hidden: Tensor, inputs: Tensor | None) -> Tensor:
        return hidden * self.scalars[layer]


class _PerLayerEmbeddings(_LayerScalars):
    """Per-layer embeddings (PLE): each layer also gets a small embedding of the token."""

    def __init__(self, design: Design, build: Builder) -> None:
        super().__init__(design, build)
        config = design.config
        vocab_size = config.vocab_size_per_layer_input
        if vocab_size < config.vocab_size:
            raise CheckpointError("vocab_size_per_layer_input is less than vocab_size")

        self.size = config.hidden_size_per_layer_input
        total = config.num_hidden_layers * self.size
        self.table = build.embedding("embed_tokens_per_layer", vocab_size, total)
        self.idle_parameters = (vocab_size - 1) * total
        self.projection = build.linear(config.hidden_size, {"per_layer_model_projection": total})
        self.projection_scale = config.hidden_size**-0.5
        self.norm = rms_norm(design, build, "per_layer_projection_norm", self.size)
        self.gates = nn.ModuleList(
            _PerLayerGate(design, build.within(f"layers.{layer}"))
            for layer in range(config.num_hidden_layers)
        )

        target = build.backend.target
        pad = config.pad_token_id or 0
        only_pad = Split(vocab_size, (range(pad, pad + 1),))
        row = build.read({"embed_tokens_per_layer.weight": only_pad}, total)
        self.image_row = nn.Buffer(row.to(target.device, target.activation_dtype, copy=True))
        """An image's tokens take the padding token's row of the table."""
        self.select = build.backend.make(SelectRowsSpec())

    def inputs(self, embedded: Tensor, step: StepInputs) -> Tensor:
        rows = self.table.lookup(step.tokens)
        if IMAGE_MASK in step.named:
            rows = self.select(step.named[IMAGE_MASK], self.image_row.expand(rows.shape), rows)

        projected = self.projection(embedded) * self.projection_scale
        projected = norm_heads(self.norm, projected, self.size)
        total: Tensor = (projected + rows * self.size**0.5) * 0.5**0.5
        return total

    def forward(self, layer: int, hidden: Tensor, inputs: Tensor | None) -> Tensor:
        assert inputs is not None
        own = inputs.narrow(1, layer * self.size, self.size)
        return super().forward(layer, hidden + self.gates[layer](hidden, own), None)


class _PerLayerGate(nn.Module):
    """What a layer adds of its own embedding, which the hidden state gates."""

    def __init__(self, design: Design, build: Builder) -> None:
        super().__init__()
        width = design.config.hidden_size
        size = design.config.hidden_size_per_layer_input
        self.gate = build.linear(width, {"per_layer_input_gate": size})
        self.activation = build.backend.gated_activation(activation_named(design.activation))
        self.up = build.linear(size, {"per_layer_projection": width})
        self.norm = rms_norm(design, build, "post_per_layer_input_norm")

    def forward(self, hidden: Tensor, embedding: Tensor) -> Tensor:
        gated = self.activation(torch.cat([self.gate(hidden), embedding], dim=-1))
        added, _ = self.norm(self.up(gated), None)
        return added
