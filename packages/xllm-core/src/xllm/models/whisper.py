"""Whisper: an encoder of log-mel frames, and a decoder that cross-attends to its output.

The keys and values of that output are computed once, and kept in a cache group of their own.
"""

from collections.abc import Generator
from typing import Any, cast

import torch
from torch import Tensor, nn
from torch.nn import functional

from xllm.backend import Linear, StepInputs, StepOutputs
from xllm.backend.ops.matrix import keep_tensor
from xllm.models.builder import Builder
from xllm.models.encoder import (
    EncoderLayer,
    EncoderMlp,
    EncoderNames,
    EncoderSpec,
    PackedBatch,
    encoder_norm,
    plain_activation,
)
from xllm.models.encoder_pieces import Block, cut_into_blocks, through_layer
from xllm.models.kv_cache import KVCache, LayerCache
from xllm.models.model import NamedInput
from xllm.models.spec import CacheSpec

_TAPS = 3
_NAMES = EncoderNames(
    qkv=("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"),
    out="self_attn.out_proj",
    up=("fc1",),
    down="fc2",
    attention_norm="self_attn_layer_norm",
    mlp_norm="final_layer_norm",
)


def cache_specs(config: Any) -> list[CacheSpec]:
    """The self-attention of each layer of the decoder, and then the cross-attention of each."""
    heads = config.decoder_attention_heads
    size = config.d_model // heads
    return [
        CacheSpec(heads=heads, kv_heads=heads, head_size=size, scale=size**-0.5, cross_rows=rows)
        for rows in (None, config.max_source_positions)
        for _ in range(config.decoder_layers)
    ]


def _layer_spec(config: Any, heads: int, inner_size: int) -> EncoderSpec:
    return EncoderSpec(
        names=_NAMES,
        width=config.d_model,
        heads=heads,
        head_size=config.d_model // heads,
        inner_size=inner_size,
        activation=config.activation_function,
        norm_eps=1e-5,
    )


def _position_table(build: Builder, rows: int, width: int) -> Tensor:
    target = build.backend.target
    table = build.read({"embed_positions.weight": rows}, width, dtype=target.activation_dtype)
    with build.backend.stream.scope():
        return keep_tensor(table, target)


class Convolution(nn.Module):
    """A convolution over time and its GELU, as one product of each row with its neighbours."""

    def __init__(self, build: Builder, inputs: int, outputs: int, stride: int) -> None:
        super().__init__()
        weight = build.read({"weight": outputs}, inputs, _TAPS).transpose(1, 2).flatten(1)
        self.linear = build.backend.linear(weight, bias=build.read({"bias": outputs}))
        self.activation = plain_activation(build, "gelu")
        self.stride = stride

    def forward(self, x: Tensor) -> Tensor:
        padded = functional.pad(x, (0, 0, 1, 1))
        taps = [padded[tap : tap + len(x) : self.stride] for tap in range(_TAPS)]
        return self.activation(self.linear(torch.cat(taps, dim=1)))


class WhisperEncoder(nn.Module):
    """From a window of audio to what each layer of the decoder cross-attends to."""

    def __init__(self, config: Any, build: Builder) -> None:
        super().__init__()
        width = config.d_model
        spec = _layer_spec(config, config.encoder_attention_heads, config.encoder_ffn_dim)
        self.rows: int = config.max_source_positions
        self.cut = cut_into_blocks(self.rows, width, build.backend.capabilities)

        own = build.within("model.encoder")
        self.convolutions = nn.Sequential(
            Convolution(own.within("conv1"), config.num_mel_bins, width, stride=1),
            Convolution(own.within("conv2"), width, width, stride=2),
        )
        self.positions = _position_table(own, self.rows, width)
        self.layers = nn.ModuleList(
            EncoderLayer(spec, own.within(f"layers.{index}"))
            for index in range(config.encoder_layers)
        )
        self.norm = encoder_norm(spec, own, "layer_norm")
        with build.backend.stream.scope():
            starts = torch.tensor([0, self.rows], dtype=torch.int32)
            self.batch = PackedBatch(starts.to(build.backend.target.device), self.rows)

        self.keys_and_values: list[Linear] = []
        """For each layer of the decoder, the projection of this encoder's output."""
        for index in range(config.decoder_layers):
            cross = build.within(f"model.decoder.layers.{index}.encoder_attn")
            outputs = {"k_proj": width, "v_proj": width}
            self.keys_and_values.append(cross.linear(width, outputs, bias=True))

    def encode(self, frames: Tensor) -> Generator[Tensor, None, Tensor]:
        """`[2 * rows, mel bins]` to `[rows, width]`. Yields the latest tensor after each piece."""
        x = self.convolutions(frames) + self.positions
        yield x

        x = functional.pad(x, (0, 0, 0, self.cut.rows - self.rows))
        blocks = [Block(x[rows]) for rows in self.cut.blocks]
        for layer in self.layers:
            yield from through_layer(cast(EncoderLayer, layer), blocks, self.batch)
        normed = [self.norm(block.x, block.residual)[0] for block in blocks]
        return torch.cat(normed)[: self.rows]


class DecoderLayer(nn.Module):
    """Self-attention, cross-attention and an MLP, each after its norm."""

    def __init__(
        self, spec: EncoderSpec, build: Builder, own_cache: LayerCache, audio_cache: LayerCache
    ) -> None:
        super().__init__()
        width = spec.width
        self.self_norm = encoder_norm(spec, build, "self_attn_layer_norm")
        self.qkv = build.linear(width, dict.fromkeys(_NAMES.qkv, width), bias=True)
        self.own_cache = own_cache
        self.self_out = build.linear(width, {_NAMES.out: width}, bias=True)

        self.cross_norm = encoder_norm(spec, build, "encoder_attn_layer_norm")
        self.cross_query = build.linear(width, {"encoder_attn.q_proj": width}, bias=True)
        self.audio_cache = audio_cache
        self.cross_out = build.linear(width, {"encoder_attn.out_proj": width}, bias=True)

        self.mlp_norm = encoder_norm(spec, build, _NAMES.mlp_norm)
        self.mlp = EncoderMlp(spec, build)

    def forward(
        self, x: Tensor, residual: Tensor, zeros: Tensor, step: StepInputs
    ) -> tuple[Tensor, Tensor]:
        """Cross-attention has no new keys and values, so it stores `zeros` in the scratch page."""
        x, residual = self.self_norm(x, residual)
        q, k, v = self.qkv(x).chunk(3, dim=-1)
        x = self.self_out(self.own_cache.attend(q, k, v, step))

        x, residual = self.cross_norm(x, residual)
        x = self.cross_out(self.audio_cache.attend(self.cross_query(x), zeros, zeros, step))

        x, residual = self.mlp_norm(x, residual)
        return self.mlp(x), residual


class WhisperDecoder(nn.Module):
    """A `Model` whose cache has the layers of `cache_specs`."""

    idle_parameters = 0

    def __init__(self, config: Any, build: Builder, cache: KVCache) -> None:
        super().__init__()
        self.cache = cache
        self.named_inputs: dict[str, NamedInput] = {}
        self.vocab_size: int = config.vocab_size
        self.hidden_size: int = config.d_model
        spec = _layer_spec(config, config.decoder_attention_heads, config.decoder_ffn_dim)

        own = build.within("model.decoder")
        self.embedding = own.embedding("embed_tokens", self.vocab_size, self.hidden_size)
        self.positions = _position_table(own, config.max_target_positions, self.hidden_size)

        count = config.decoder_layers
        caches = [cast(LayerCache, cache.for_layer(index, None)) for index in range(2 * count)]
        self.layers = nn.ModuleList(
            DecoderLayer(spec, own.within(f"layers.{index}"), caches[index], caches[count + index])
            for index in range(count)
        )
        self.norm = encoder_norm(spec, own, "layer_norm")

        self.head: Linear = self.embedding
        if not config.tie_word_embeddings:
            self.head = build.head("proj_out", self.vocab_size, self.hidden_size)

    def forward(self, step: StepInputs) -> StepOutputs:
        step = step._replace(caches=list(step.caches))  # which the layers replace one by one
        x = self.embedding.lookup(step.tokens)
        residual = self.positions.index_select(0, step.positions)
        zeros = x * 0.0

        for layer in self.layers:
            x, residual = layer(x, residual, zeros, step)
        hidden, _ = self.norm(x, residual)
        return StepOutputs(hidden, step.caches)

    def logits(self, hidden: Tensor) -> Tensor:
        return self.head(hidden)
