"""Load onto one device its part of the model, and of a second model that guesses tokens."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple, cast

import numpy as np
from attrs import evolve, frozen
from numpy.typing import NDArray

from xllm.backend import Attention, AttentionSpec, Code, Collectives, MemoryInfo
from xllm.backend.active import Backend
from xllm.checkpoint.weights import DummyWeights, StoredWeights, Weights
from xllm.config import EngineConfig
from xllm.console import log, progress_bar
from xllm.engine.stats import ModelSize
from xllm.errors import CheckpointError, ConfigError, describe
from xllm.models.builder import Builder
from xllm.models.checkpoint import Checkpoint
from xllm.models.decoder import Decoder
from xllm.models.design import Design
from xllm.models.experts import Mixture
from xllm.models.sharding import Shard, ShardBuilder
from xllm.models.vision import Vision
from xllm.worker.memory import count_pages, has_room

_COPY_PAYS_FROM = 1 << 27  # bytes of weights; a smaller model's steps are not spent on reading them
_VOCABULARY_PADDING = 1024


class Ranks(NamedTuple):
    """This process's place among several that run one model."""

    shard: Shard
    collectives: Collectives
    on_this_machine: int
    gather: Callable[[Any], list[Any]]
    """What each rank gives, which must be JSON."""
    agree: Callable[[dict[str, Any]], None]
    """Raises unless all ranks give the same."""


class Model(NamedTuple):
    decoder: Decoder
    size: ModelSize
    bytes: int
    vision: Vision | None = None


class Models(NamedTuple):
    main: Model
    draft: Model | None
    pages: int
    rope_axes: NDArray[np.int64] | None
    """As the vision part says, which only rank 0 has."""


@frozen
class Loader:
    config: EngineConfig
    backend: Backend
    ranks: Ranks | None

    def load(self, checkpoint: Checkpoint) -> Models:
        config, memory = self.config, self._memory()
        if checkpoint.pooling and config.draft_model:
            raise ConfigError("draft_model is for models that generate, and this one embeds")
        drafts, kind = (
            config.draft_model and config.num_speculative_tokens != 0,
            cast(Code | None, config.quantization),
        )
        other = self._draft_checkpoint(checkpoint) if drafts else None
        weights, attention = self._weights(checkpoint), self._attention(checkpoint)
        other_attention = other and self._attention(other)
        page = attention.bytes_per_page + (other_attention.bytes_per_page if other_attention else 0)
        pages_beside = partial(count_pages, config, self._spec(checkpoint), memory, page)
        bits = {"int4": 4, "int8": 8}.get(
            kind or "", 8 if checkpoint.scheme else 8 * weights.itemsize
        )
        pages_beside(
            weights.stored * bits // 8 // config.tp_size
        )  # refuses before reading what cannot fit

        main = self._model(checkpoint, weights, attention, kind, vision=True)
        draft = None
        if other and other_attention:
            draft = self._model(other, self._weights(other), other_attention, kind)
        elif all(self._of_each_rank(self._wants_copy(checkpoint, main, memory))):
            draft = self._model(
                checkpoint, self._weights(checkpoint), attention, "int4" if kind else "int8"
            )
        on_each = (main.bytes + (draft.bytes if draft else 0)) // self.backend.target.devices
        axes = main.vision.rope_axes if main.vision else None
        listed = self._of_each_rank(None if axes is None else axes.tolist())[0]
        return Models(
            main, draft, min(self._of_each_rank(pages_beside(on_each))), listed and np.array(listed)
        )

    def _of_each_rank(self, value: Any) -> list[Any]:
        return self.ranks.gather(value) if self.ranks else [value]

    def _memory(self) -> MemoryInfo:
        memory = self.backend.memory_info()
        if memory.free is None and not self.config.max_cache_size:
            log.warning(
                "the device's memory is unknown, so the KV cache is small; set max_cache_size"
            )
        if self.ranks and self.backend.target.device.type == "cpu":
            return evolve(memory, devices=self.ranks.on_this_machine)
        return memory

    def _draft_checkpoint(self, checkpoint: Checkpoint) -> Checkpoint:
        draft = Checkpoint(cast(str, self.config.draft_model), "llm")
        own, theirs = checkpoint.text_config.vocab_size, draft.text_config.vocab_size
        if abs(own - theirs) > _VOCABULARY_PADDING:
            raise ConfigError(
                f"draft_model needs the model's tokenizer, but has {theirs} tokens and not {own}"
            )
        return draft

    def _wants_copy(self, checkpoint: Checkpoint, main: Model, memory: MemoryInfo) -> bool:
        config, backend = self.config, self.backend
        if (
            checkpoint.pooling
            or config.num_speculative_tokens == 0
            or config.speculative_algorithm == "lookup"
        ):
            return False
        if config.speculative_algorithm == "quantized":
            if checkpoint.scheme or config.quantization == "int4":
                raise ConfigError(
                    "speculative_algorithm quantized needs a model that can be quantized further"
                )
            return True
        able = backend.batch_invariant and "int8" in backend.capabilities.features
        # Several tokens use more experts than one does, so checking guesses is not nearly free there.
        dense = not (checkpoint.scheme or config.quantization or main.decoder.idle_parameters)
        return (
            able
            and dense
            and main.bytes >= _COPY_PAYS_FROM
            and has_room(config, memory, 3 * main.bytes)
        )

    def _designs(self, checkpoint: Checkpoint) -> tuple[Design, Design]:
        """The whole model's, and that of this rank's part."""
        whole = checkpoint.architecture.design(checkpoint.text_config)
        return whole, self.ranks.shard.design(whole) if self.ranks else whole

    def _spec(self, checkpoint: Checkpoint) -> AttentionSpec:
        page_size, context = cast(
            tuple[int, int], (self.config.block_size, self.config.max_model_len)
        )
        return self._designs(checkpoint)[1].attention_spec(page_size, context)

    def _attention(self, checkpoint: Checkpoint) -> Attention:
        return self.backend.attention(self._spec(checkpoint))

    def _weights(self, checkpoint: Checkpoint) -> Weights:
        if self.config.load_format == "dummy":
            return DummyWeights(self.backend.target.dtype, tied=checkpoint.tied)
        weights = StoredWeights(checkpoint, self.backend.target.dtype)
        if self.ranks:
            self.ranks.agree({"the digest of the weights": weights.digest()})
        return weights

    def _model(
        self,
        checkpoint: Checkpoint,
        weights: Weights,
        attention: Attention,
        kind: Code | None,
        *,
        vision: bool = False,
    ) -> Model:
        (whole, design), backend, ranks = self._designs(checkpoint), self.backend, self.ranks
        build, own_head = (
            Builder(backend, weights, kind),
            not (weights.tied or checkpoint.pooling),
        )
        if ranks:
            build = ShardBuilder(
                backend,
                weights,
                kind,
                shard=ranks.shard,
                whole=whole,
                collectives=ranks.collectives,
            )
        with progress_bar(show=not (ranks and ranks.shard.rank)) as bar:
            task = bar.add_task(
                "Loading weights", total=weights.stored // self.config.tp_size or None
            )
            weights.on_read = lambda loaded: bar.update(task, completed=loaded)
            decoder = Decoder(
                design, build, attention, cast(int, self.config.max_model_len), own_head=own_head
            )
            in_decoder = weights.loaded
            seeing = (
                self._vision(checkpoint, weights)
                if vision and not (ranks and ranks.shard.rank)
                else None
            )
        if (
            self.config.ep_size > 1
            and vision
            and not any(isinstance(each, Mixture) for each in decoder.modules())
        ):
            raise ConfigError(
                f"ep_size is {self.config.ep_size}, but {checkpoint.name} has no experts"
            )
        held = in_decoder * weights.itemsize - weights.bytes_saved
        table = whole.config.vocab_size * whole.config.hidden_size
        body = (
            sum(self._of_each_rank(in_decoder)) - table * (1 + own_head) - decoder.idle_parameters
        )
        in_tower = (weights.loaded - in_decoder) * backend.target.activation_dtype.itemsize
        return Model(decoder, ModelSize(body, table, held / in_decoder), held + in_tower, seeing)

    def _vision(self, checkpoint: Checkpoint, weights: Weights) -> Vision | None:
        if checkpoint.kind != "vlm" or not (vision := checkpoint.architecture.vision):
            return None
        folder = checkpoint.folder_with("*processor_config.json")
        try:
            return vision(checkpoint.config, folder, Builder(self.backend, weights))
        except (OSError, ValueError, KeyError) as error:
            raise CheckpointError(
                f"cannot load the vision part of {checkpoint.name}: {describe(error)}"
            ) from error
