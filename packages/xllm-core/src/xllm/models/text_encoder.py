"""The text encoder that BERT and its relatives share: embeddings, layers and a head."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from attrs import frozen
from torch import Tensor, nn

from xllm.backend import Embedding, Linear, Norm, StepInputs, StepOutputs
from xllm.checkpoint.pooling import Dense
from xllm.models.builder import Builder
from xllm.models.encoder import (
    EncoderLayer,
    EncoderSpec,
    EncoderStack,
    PackedBatch,
    encoder_norm,
    plain_activation,
)
from xllm.models.rope import rope_table
from xllm.models.spec import RotarySpec

# The names in `StepInputs.named`.
TOKEN_TYPES = "token_types"
"""1 in the rows of a pair's second text, and otherwise 0."""
SEQUENCE_STARTS = "sequence_starts"
"""As in `PackedBatch`."""


class HeadLayer(NamedTuple):
    """A projection of the pooled vector, as wide as the hidden state."""

    name: str
    activation: str
    bias: bool = True
    norm: str | None = None


class ClassifierDesign(NamedTuple):
    """The head of a family's `ForSequenceClassification`."""

    hidden: HeadLayer
    output: str
    pooling: str = "cls"


@frozen(kw_only=True)
class EncoderDesign:
    """A family of text encoders. The modules' names default to BERT's."""

    config: Any
    layers: Sequence[EncoderSpec]
    classifier: ClassifierDesign
    ropes: Sequence[RotarySpec] = ()
    """One for each layer, if they have RoPE."""
    relative_bias: Callable[[Builder], Tensor] | None = None
    """Reads the bias that all layers' attention adds."""
    padding_token: int | None = None
    """If given, this token has its id as its position, and the others count on from there."""

    layer_prefix: str = "encoder.layer"
    token_table: str = "embeddings.word_embeddings"
    position_table: str | None = "embeddings.position_embeddings"
    type_table: str | None = "embeddings.token_type_embeddings"
    embedding_norm: str = "embeddings.LayerNorm"
    final_norm: str | None = None

    @property
    def context(self) -> int:
        """The most tokens that it has positions for."""
        unused = 0 if self.padding_token is None else self.padding_token + 1
        return int(self.config.max_position_embeddings) - unused


class Embeddings(nn.Module):
    """The normed sum of the embeddings of a token, its type and its position."""

    def __init__(self, design: EncoderDesign, build: Builder) -> None:
        super().__init__()
        config = design.config
        spec = design.layers[0]

        def small_table(name: str | None, rows: str) -> Embedding | None:
            if name is None:
                return None
            return build.unquantized().embedding(name, getattr(config, rows), spec.width)

        self.tokens = build.embedding(design.token_table, config.vocab_size, spec.width)
        self.types = small_table(design.type_table, "type_vocab_size")
        self.positions = small_table(design.position_table, "max_position_embeddings")
        self.norm = encoder_norm(spec, build, design.embedding_norm)

    def forward(self, step: StepInputs) -> Tensor:
        x = self.tokens.lookup(step.tokens)
        if self.types:
            x = x + self.types.lookup(step.named[TOKEN_TYPES])
        positions = self.positions.lookup(step.positions) if self.positions else None
        normed, _ = self.norm(x, positions)
        return normed


class TextEncoder(nn.Module):
    """From the tokens of packed texts to their hidden states. It keeps no cache."""

    def __init__(self, design: EncoderDesign, build: Builder, context: int) -> None:
        super().__init__()
        self.context = context
        self.padding_token = design.padding_token
        self.token_types: int = design.config.type_vocab_size if design.type_table else 1
        self.embeddings = Embeddings(design, build)

        bias = design.relative_bias(build) if design.relative_bias else None
        ropes = {
            spec: build.backend.rope(rope_table(design.config, spec, context))
            for spec in dict.fromkeys(design.ropes)
        }
        self.stack = EncoderStack(
            EncoderLayer(
                spec,
                build.within(f"{design.layer_prefix}.{index}"),
                rope=ropes[design.ropes[index]] if ropes else None,
                relative_bias=bias,
            )
            for index, spec in enumerate(design.layers)
        )
        final_norm = design.final_norm
        self.norm = encoder_norm(design.layers[-1], build, final_norm) if final_norm else None

    def forward(self, step: StepInputs) -> StepOutputs:
        """It is traceable. A step that stops early leaves the last layer to `finish`."""
        layers = range(len(self.stack.layers) - step.stops_early)
        x, residual = self.stack(self.embeddings(step), None, self._batch(step), layers)
        if step.stops_early:
            return StepOutputs(x if residual is None else x + residual, [])
        return StepOutputs(self._normed(x, residual), [])

    def finish(self, hidden: Tensor, step: StepInputs, rows: Tensor) -> Tensor:
        """The hidden states of only these rows. The others stop at the last layer's attention."""
        last = self.stack.layers[-1]
        assert isinstance(last, EncoderLayer)
        batch = self._batch(step)

        q, k, v, residual = last.before_attention(hidden, None, step.positions[: len(hidden)])
        attended = last.attention(q, k, v, batch.starts, batch.longest)
        return self._normed(*last.after_attention(attended[rows], residual[rows]))

    def _batch(self, step: StepInputs) -> PackedBatch:
        longest = min(len(step.tokens), self.context)
        return PackedBatch(step.named[SEQUENCE_STARTS], longest, step.positions)

    def _normed(self, x: Tensor, residual: Tensor | None) -> Tensor:
        return self.norm(x, residual)[0] if self.norm else x


def classifier_head(design: EncoderDesign, build: Builder, labels: int) -> list[Linear]:
    """The ops that take a pooled vector to its logits, in their order."""
    spec = design.layers[-1]
    hidden, output, _ = design.classifier
    build = build.unquantized()

    ops: list[Linear] = [
        build.linear(spec.width, {hidden.name: spec.width}, bias=hidden.bias),
        plain_activation(build, hidden.activation),
    ]
    if hidden.norm:
        norm: Norm = encoder_norm(spec, build, hidden.norm)
        ops.append(lambda x: norm(x, None)[0])
    return [*ops, build.linear(spec.width, {output: labels}, bias=True)]


def dense_head(modules: Sequence[Dense], build: Builder, width: int) -> list[Linear]:
    """The ops that take a pooled vector of this width to its embedding, in their order."""
    dtype = build.backend.target.dtype
    ops: list[Linear] = []
    for module in modules:
        weight, bias = module.read(width)
        ops.append(build.backend.linear(weight.to(dtype), None if bias is None else bias.to(dtype)))
        if module.activation:
            ops.append(plain_activation(build, module.activation))
        width = module.outputs
    return ops
