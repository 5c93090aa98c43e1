"""EAGLE-3: a draft head that is trained for one model, and published apart from it."""

from functools import cached_property, partial
from typing import Any, cast

import torch
from attrs import evolve
from torch import Tensor

from xllm.backend import StepInputs
from xllm.checkpoint.config import CheckpointConfig
from xllm.checkpoint.names import EMBEDDING, tensor_key
from xllm.checkpoint.tensor_files import TensorFiles, weight_files
from xllm.errors import CheckpointError, ConfigError
from xllm.models.builder import Builder
from xllm.models.checkpoint import Checkpoint
from xllm.models.decoder import Block, Decoder, Ropes
from xllm.models.families.llama import llama
from xllm.models.heads.base import DraftHead, HeadSpec
from xllm.models.kv_cache import KVCache
from xllm.models.layers.attention import SelfAttention
from xllm.models.layers.norm import rms_norm
from xllm.models.rope import rope_table
from xllm.models.spec import Design, LayerSpec, Norms, RotarySpec

_HEAD = "draft_head"  # our name for its `lm_head`, which has fewer rows than the vocabulary
_LAYERS = "eagle_aux_hidden_state_layer_ids"
_LAYER_TYPES = ("llama", "qwen3")
_COMPARED_ROWS = slice(None, None, 97)


def is_eagle3(settings: dict[str, Any]) -> bool:
    """Whether this config.json is meant as a draft head, and not as a whole model."""
    names_it = "eagle3" in str(settings.get("architectures")).lower()
    return names_it or "draft_vocab_size" in settings or "speculators_model_type" in settings


class Eagle3Checkpoint(CheckpointConfig):
    """An EAGLE-3 draft in the original layout, or in that of the `speculators` library."""

    def __init__(self, name: str, target: Checkpoint, *, dummy: bool) -> None:
        super().__init__(name)
        self.dummy = dummy
        self.target = target
        self._eagle_config = self.settings.get("eagle_config") or {}
        self.options = self.settings | self._eagle_config
        """What the two layouts say of the head, beyond its layer."""
        if "speculators_model_type" in self.settings:
            self.options.setdefault("norm_before_residual", True)
            of_layer = self.options.get("transformer_layer_config") or {}
            self.settings = {"model_type": "llama"} | of_layer

        self._check_kind()
        self._check_fit()

    @property
    def tied(self) -> bool:
        return False

    @cached_property
    def tensor_files(self) -> TensorFiles:
        return TensorFiles(weight_files(self.base), _key)

    def has(self, key: str) -> bool:
        return not self.dummy and key in self.tensor_files.entries

    @property
    def target_layers(self) -> tuple[int, ...]:
        """Those whose inputs it reads. In `eagle_config`, a number stands for a layer's output."""
        if of_outputs := self._eagle_config.get(_LAYERS):
            return tuple(sorted(layer + 1 for layer in of_outputs))
        count = self.target.text_config.num_hidden_layers
        return tuple(sorted(self.options.get(_LAYERS) or (2, count // 2, count - 3)))

    @property
    def logit_count(self) -> int:
        return int(self.options.get("draft_vocab_size") or self.text_config.vocab_size)

    def logit_tokens(self) -> Tensor:
        """The model's token for each of the draft's logits. `d2t` holds the differences."""
        tokens = torch.arange(self.logit_count)
        vocab_size = self.target.text_config.vocab_size
        if self.has("d2t"):
            offsets = self.tensor_files.entries["d2t"].read()
            if offsets.shape != tokens.shape:
                raise CheckpointError(f"d2t of {self.name} must have {len(tokens)} entries")
            tokens += offsets.long()
        elif len(tokens) != self.text_config.vocab_size and not self.dummy:
            raise CheckpointError(f"{self.name} has a reduced vocabulary, but lacks the tensor d2t")

        if tokens.min() < 0 or tokens.max() >= vocab_size:
            raise CheckpointError(f"{self.name} drafts tokens beyond the model's {vocab_size}")
        return tokens

    def has_own_embedding(self) -> bool:
        """Most drafts store none, or a copy of the model's, which would only take memory."""
        if self.text_config.hidden_size != self.target.text_config.hidden_size:
            return True
        if not self.has(EMBEDDING):
            return False
        own = self.tensor_files.entries[EMBEDDING].read()
        of_target = self.target.tensor_files.read(EMBEDDING)
        if of_target is None:
            return True
        return not own[_COMPARED_ROWS].float().equal(of_target[_COMPARED_ROWS].float())

    def head(self) -> HeadSpec:
        design = evolve(
            llama(self.text_config),
            attention=_PairAttention,
            qk_norm=self.has("layers.0.self_attn.q_norm.weight"),
            norms=Norms(before_attention=None),
        )
        [layer] = design.layer_specs()
        return HeadSpec(self, layer, partial(Eagle3Head, self, design, layer))

    def _needs_original_config(self) -> bool:
        return False

    def _check_kind(self) -> None:
        options = self.options
        kind = options.get("speculators_model_type", "eagle3")
        layer_type = self.settings.get("model_type")
        if kind != "eagle3":
            problem = f"is a speculator of the type {kind!r}"
        elif layer_type not in _LAYER_TYPES:
            problem = f"has a layer of the type {layer_type!r}"
        elif self.text_config.num_hidden_layers != 1:
            problem = f"has {self.text_config.num_hidden_layers} layers"
        elif options.get("use_aux_hidden_state") is False:
            problem = "has use_aux_hidden_state off"
        elif options.get("parallel_drafting") or "pard_token" in options:
            problem = "drafts in parallel"
        else:
            return
        raise CheckpointError(
            f"the draft_model {self.name} {problem}; "
            "xllm runs EAGLE-3 heads of one Llama or Qwen3 layer"
        )

    def _check_fit(self) -> None:
        listed = self.options.get(_LAYERS) or []
        if not isinstance(listed, list) or not all(isinstance(each, int) for each in listed):
            raise CheckpointError(f"{_LAYERS} of {self.name} must be a list of integers")

        config = self.target.text_config
        width = self.options.get("target_hidden_size") or self.text_config.hidden_size
        layers = self.target_layers
        if width != config.hidden_size:
            problem = f"hidden states of size {width}, not {config.hidden_size}"
        elif layers[0] < 0 or layers[-1] > config.num_hidden_layers:
            problem = f"the layers {list(layers)}, and there are {config.num_hidden_layers}"
        else:
            return
        raise ConfigError(f"the draft_model {self.name} is for another model: it reads {problem}")


def _key(name: str) -> str:
    return tensor_key(name).replace("midlayer.", "layers.0.").replace("lm_head.", f"{_HEAD}.")


class _PairAttention(SelfAttention):
    """Attention whose input is a token's embedding beside a state."""

    splits_heads = True

    def __init__(self, design: Design, build: Builder) -> None:
        super().__init__(design, build, inputs=2 * design.config.hidden_size)


class Eagle3Head(DraftHead):
    """A Llama layer whose residual stream is the state.

    The first state is a projection of the inputs of an early, a middle and a late layer.
    """

    def __init__(
        self,
        checkpoint: Eagle3Checkpoint,
        design: Design,
        layer: LayerSpec,
        target: Decoder,
        build: Builder,
        cache: KVCache,
    ) -> None:
        options = checkpoint.options
        layers = checkpoint.target_layers
        width = design.config.hidden_size
        features = len(layers) * target.hidden_size
        super().__init__(target, cache, width, layers)
        self.target_width = target.hidden_size
        self.norms_residual = bool(options.get("norm_before_residual"))
        self.norms_state = bool(options.get("norm_output"))

        self.embedding = target.embedding
        if checkpoint.has_own_embedding():
            self.embedding = build.embedding("embed_tokens", self.vocab_size, width)
            self.table_rows += self.vocab_size

        self.features_norm = None
        if options.get("norm_before_fc"):
            self.features_norm = rms_norm(design, build, "input_norm", features)
        self.feature_norms = [
            rms_norm(design, build, f"fc_norm.{index}", target.hidden_size)
            for index in range(len(layers) if options.get("fc_norm") else 0)
        ]
        self.projection = build.linear(features, {"fc": width})

        in_layer = build.within("layers.0")
        table = rope_table(design.config, cast(RotarySpec, layer.rope), cache.max_context)
        self.token_norm = rms_norm(design, in_layer, "input_layernorm")
        self.state_norm = rms_norm(design, in_layer, "hidden_norm")
        self.block = Block(design, in_layer, 0, layer, Ropes(build.backend.rope(table)), cache)
        self.final_norm = rms_norm(design, build, "norm")

        self.head = target.head
        self.logit_tokens: Tensor | None = None
        if checkpoint.dummy or checkpoint.has(f"{_HEAD}.weight") or width != target.hidden_size:
            self._build_own_head(checkpoint, build)

    def first_state(self, target_states: Tensor) -> Tensor:
        features = target_states[:, self.target_width :]
        if self.features_norm:
            features, _ = self.features_norm(features, None)
        if self.feature_norms:
            of_layers = features.chunk(len(self.feature_norms), -1)
            parts = zip(self.feature_norms, of_layers, strict=True)
            features = torch.cat([norm(part, None)[0] for norm, part in parts], dim=-1)
        return self.projection(features)

    def mix(self, state: Tensor, step: StepInputs) -> tuple[Tensor, Tensor | None]:
        embedded, _ = self.token_norm(self.embedding.lookup(step.tokens), None)
        normed, state = self.state_norm(state, None)
        x, _ = self.block.mix(torch.cat([embedded, normed], dim=-1), None, step, {})
        return x, normed if self.norms_residual else state

    def next_state(self, x: Tensor, residual: Tensor) -> Tensor:
        return self.final_norm(x, residual)[0] if self.norms_state else x + residual

    def logits(self, hidden: Tensor) -> Tensor:
        if not self.norms_state:
            hidden, _ = self.final_norm(hidden, None)
        logits = self.head(hidden)
        if self.logit_tokens is None:
            return logits

        of_all_tokens = logits.new_full((len(logits), self.vocab_size), -torch.inf)
        return of_all_tokens.index_copy_(1, self.logit_tokens, logits)

    def _build_own_head(self, checkpoint: Eagle3Checkpoint, build: Builder) -> None:
        tokens = checkpoint.logit_tokens()
        self.logit_count = len(tokens)
        self.table_rows += len(tokens)
        self.head = build.head(_HEAD, len(tokens), self.hidden_size)
        if not tokens.equal(torch.arange(self.vocab_size)):
            with build.backend.stream.scope():
                self.logit_tokens = tokens.to(build.backend.target.device)
