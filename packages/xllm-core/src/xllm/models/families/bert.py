"""The text encoders. Each family is its differences from BERT."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from attrs import evolve
from torch import Tensor

from xllm.errors import CheckpointError
from xllm.models.builder import Builder
from xllm.models.encoder import EncoderNames, EncoderSpec
from xllm.models.spec import RotarySpec
from xllm.models.text_encoder import ClassifierDesign, EncoderDesign, HeadLayer

_BERT = EncoderNames(
    qkv=("attention.self.query", "attention.self.key", "attention.self.value"),
    out="attention.output.dense",
    up=("intermediate.dense",),
    down="output.dense",
    attention_norm="attention.output.LayerNorm",
    mlp_norm="output.LayerNorm",
)
_MPNET = _BERT._replace(
    qkv=("attention.attn.q", "attention.attn.k", "attention.attn.v"),
    out="attention.attn.o",
    attention_norm="attention.LayerNorm",
)
_DISTILBERT = EncoderNames(
    qkv=("attention.q_lin", "attention.k_lin", "attention.v_lin"),
    out="attention.out_lin",
    up=("ffn.lin1",),
    down="ffn.lin2",
    attention_norm="sa_layer_norm",
    mlp_norm="output_layer_norm",
)
_NOMIC = EncoderNames(
    qkv=("attn.Wqkv",),
    out="attn.out_proj",
    up=("mlp.fc12", "mlp.fc11"),
    down="mlp.fc2",
    attention_norm="norm1",
    mlp_norm="norm2",
)
_MODERNBERT = EncoderNames(
    qkv=("attn.Wqkv",),
    out="attn.Wo",
    up=("mlp.Wi",),
    down="mlp.Wo",
    attention_norm="attn_norm",
    mlp_norm="mlp_norm",
)

_POOLER = ClassifierDesign(HeadLayer("pooler.dense", "tanh"), "classifier")
_ROBERTA_HEAD = ClassifierDesign(HeadLayer("classifier.dense", "tanh"), "classifier.out_proj")

_MPNET_BUCKETS = 32  # whatever the size of its table
_MPNET_FARTHEST = 128


def bert(config: Any) -> EncoderDesign:
    _require(config, position_embedding_type="absolute")
    return EncoderDesign(config=config, layers=_layers(config, _BERT), classifier=_POOLER)


def roberta(config: Any) -> EncoderDesign:
    return evolve(bert(config), classifier=_ROBERTA_HEAD, padding_token=config.pad_token_id)


def mpnet(config: Any) -> EncoderDesign:
    return EncoderDesign(
        config=config,
        layers=_layers(config, _MPNET),
        classifier=_ROBERTA_HEAD,
        relative_bias=partial(_mpnet_bias, config),
        padding_token=1,
        type_table=None,
    )


def distilbert(config: Any) -> EncoderDesign:
    layer = EncoderSpec(
        names=_DISTILBERT,
        width=config.dim,
        heads=config.n_heads,
        head_size=config.dim // config.n_heads,
        inner_size=config.hidden_dim,
        activation=config.activation,
        post_norm=True,
        norm_eps=1e-12,
    )
    return EncoderDesign(
        config=config,
        layers=[layer] * config.n_layers,
        classifier=ClassifierDesign(HeadLayer("pre_classifier", "relu"), "classifier"),
        layer_prefix="transformer.layer",
        type_table=None,
    )


def nomic_bert(config: Any) -> EncoderDesign:
    # Nomic's own code reads these, and Transformers would ignore them.
    _require(
        config,
        activation_function="swiglu",
        prenorm=False,
        qkv_proj_bias=False,
        mlp_fc1_bias=False,
        rotary_emb_base=config.rope_parameters["rope_theta"],
        rotary_emb_fraction=1,
        rotary_emb_interleaved=False,
        n_head=config.num_attention_heads,
        n_layer=config.num_hidden_layers,
    )
    layers = [
        evolve(layer, head_size=config.head_dim, gated=True, attention_bias=False, mlp_bias=False)
        for layer in _layers(config, _NOMIC)
    ]
    return EncoderDesign(
        config=config,
        layers=layers,
        classifier=_POOLER,
        ropes=[RotarySpec(head_size=config.head_dim)] * len(layers),
        layer_prefix="encoder.layers",
        position_table=None,
        embedding_norm="emb_ln",
    )


def modernbert(config: Any) -> EncoderDesign:
    full = EncoderSpec(
        names=_MODERNBERT,
        width=config.hidden_size,
        heads=config.num_attention_heads,
        head_size=config.hidden_size // config.num_attention_heads,
        inner_size=config.intermediate_size,
        activation=config.hidden_activation,
        gated=True,
        norm_eps=config.norm_eps,
        norm_bias=config.norm_bias,
        attention_bias=config.attention_bias,
        mlp_bias=config.mlp_bias,
    )
    sliding = evolve(full, window=config.local_attention // 2)
    layers = [sliding if kind == "sliding_attention" else full for kind in config.layer_types]
    layers[0] = evolve(layers[0], names=_MODERNBERT._replace(attention_norm=None))

    head = HeadLayer(
        "head.dense", config.classifier_activation, config.classifier_bias, "head.norm"
    )
    return EncoderDesign(
        config=config,
        layers=layers,
        classifier=ClassifierDesign(head, "classifier", config.classifier_pooling),
        ropes=[
            RotarySpec(head_size=full.head_size, layer_type=kind) for kind in config.layer_types
        ],
        layer_prefix="layers",
        token_table="embeddings.tok_embeddings",
        position_table=None,
        type_table=None,
        embedding_norm="embeddings.norm",
        final_norm="final_norm",
    )


TEXT_ENCODERS: dict[str, Callable[[Any], EncoderDesign]] = {
    "bert": bert,
    "distilbert": distilbert,
    "modernbert": modernbert,
    "mpnet": mpnet,
    "nomic_bert": nomic_bert,
    "roberta": roberta,
    "xlm-roberta": roberta,
}
"""By `model_type`."""


def _layers(config: Any, names: EncoderNames) -> list[EncoderSpec]:
    layer = EncoderSpec(
        names=names,
        width=config.hidden_size,
        heads=config.num_attention_heads,
        head_size=config.hidden_size // config.num_attention_heads,
        inner_size=config.intermediate_size,
        activation=config.hidden_act,
        post_norm=True,
        norm_eps=config.layer_norm_eps,
    )
    return [layer] * int(config.num_hidden_layers)


def _require(config: Any, **settings: object) -> None:
    """Refuse a config that gives any of these another value."""
    for name, wanted in settings.items():
        found = getattr(config, name, wanted)
        if found != wanted:
            raise CheckpointError(
                f"{name} is {found!r}, but xllm runs {config.model_type} only with {wanted!r}"
            )


def _mpnet_bias(config: Any, build: Builder) -> Tensor:
    """T5's buckets, half for each direction: one for each short distance, then ever wider ones."""
    table = build.read(
        {"encoder.relative_attention_bias.weight": config.relative_attention_num_buckets},
        config.num_attention_heads,
        dtype=torch.float32,
    )
    per_direction = _MPNET_BUCKETS // 2
    exact = per_direction // 2

    offsets = torch.arange(-_MPNET_FARTHEST, _MPNET_FARTHEST + 1)
    distances = offsets.abs()
    share = torch.log(distances.clamp(min=exact) / exact) / math.log(_MPNET_FARTHEST / exact)
    wide = (exact + (share * exact).long()).clamp(max=per_direction - 1)
    buckets = torch.where(distances < exact, distances, wide) + per_direction * (offsets > 0)
    return table[buckets].T.contiguous()
