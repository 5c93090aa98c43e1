"""Loads this rank's part of the model, and of a draft model if there is to be one."""

from collections import deque
from collections.abc import Callable, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any, NamedTuple, cast

from attrs import evolve, frozen
from torch import nn

from xllm.backend import Code, Collectives, MemoryInfo
from xllm.backend.active import Backend
from xllm.checkpoint.config import CheckpointConfig
from xllm.checkpoint.weights import DummyWeights, StoredWeights, Tally, Weights
from xllm.config import EngineConfig
from xllm.console import log
from xllm.engine.stats import ModelSize
from xllm.errors import CheckpointError, ConfigError, describe
from xllm.models import whisper
from xllm.models.builder import Builder
from xllm.models.checkpoint import Checkpoint
from xllm.models.decoder import Decoder, cache_specs
from xllm.models.deferred import DeferringBuilder
from xllm.models.heads.base import HeadSpec
from xllm.models.heads.eagle3 import Eagle3Checkpoint, is_eagle3
from xllm.models.heads.mtp import mtp_head
from xllm.models.kv_cache import KVCache, Role
from xllm.models.layers.experts import Mixture
from xllm.models.lora import Adapters
from xllm.models.model import Model
from xllm.models.sharding import Shard
from xllm.models.spec import LayerCacheSpec
from xllm.models.vision import Vision
from xllm.waits import waiting_for
from xllm.worker.adapters import AdapterLoader, room_for_adapters
from xllm.worker.cache_budget import CacheBudget, least_sizes, log_rows
from xllm.worker.calibration import calibrate
from xllm.worker.late_weights import LateWeights
from xllm.worker.memory import count_pages, has_room

if TYPE_CHECKING:
    from xllm.models.via_transformers.model import Original

_COPY_PAYS_FROM = 1 << 27  # bytes of weights; a smaller model's steps are not spent on reading them
_VOCABULARY_PADDING = 1024
_BYTES_PER_WEIGHT = {"int8": 8.5 / 8, "int4": 5 / 8}


class Ranks(NamedTuple):
    """This process's position among several that run one model."""

    shard: Shard
    collectives: Collectives
    on_this_machine: int
    gather: Callable[[Any], list[Any]]
    """What each rank gives, which must be JSON."""
    agree: Callable[[dict[str, Any]], None]
    """Raises unless all ranks give the same."""
    settle: Callable[[str, Any], Any]
    """What the first rank to name this subject gave. It waits for nobody."""


def gatherer(ranks: Ranks | None) -> Callable[[Any], list[Any]]:
    """`Ranks.gather`, also for a process that runs alone."""
    return ranks.gather if ranks else lambda own: [own]


class LoadedModel(NamedTuple):
    """A model on the device, and how large it is."""

    model: Model
    size: ModelSize
    bytes: int
    """Of its weights on this rank."""
    vision: Vision | None = None
    late: LateWeights | None = None
    """Of a copy that is built after serving begins. It must not run until they are ready."""
    audio_encoder: whisper.WhisperEncoder | None = None


class Models(NamedTuple):
    """All that one rank has loaded, and the KV pages for which that leaves room."""

    main: LoadedModel
    draft: LoadedModel | None
    pool_sizes: list[int]
    """The pages in each pool of the cache, and then a recurrent model's state slots."""
    budget: CacheBudget
    adapter_loader: AdapterLoader | None = None

    @property
    def late(self) -> LateWeights | None:
        return self.draft.late if self.draft else None


class _Source(NamedTuple):
    """What a model is built from. A quantized copy shares it with the model."""

    checkpoint: Checkpoint
    cache: KVCache
    weights: Weights
    original: "Original | None" = None
    """For a model that runs through Transformers."""
    adapters: Adapters | None = None


@frozen
class Loader:
    """Turns checkpoints into models on one backend. Every rank makes the same calls."""

    config: EngineConfig
    backend: Backend
    ranks: Ranks | None

    def load(self, checkpoint: Checkpoint) -> Models:
        config = self.config
        quantization = cast(Code | None, config.quantization)
        memory = self._memory()

        head = self._head_spec(checkpoint)
        draft_checkpoint = None if head else self._draft_checkpoint(checkpoint)
        source = self._open(checkpoint, "target" if head or draft_checkpoint else "alone")
        adapters = room_for_adapters(config, checkpoint, self.backend)
        source = source._replace(adapters=adapters)
        draft_source = self._open(draft_checkpoint, "draft") if draft_checkpoint else None
        if head:
            draft_source = self._open_head(head, source)

        budget = CacheBudget(config, source.cache, draft_source.cache if draft_source else None)
        page_bytes = budget.unit_bytes[0]
        pages_beside = partial(count_pages, config, memory, budget.pages_per_position, page_bytes)
        expected_pages = pages_beside(self._expected_bytes(source))
        budget.divide(expected_pages)  # both refuse before reading what cannot fit

        main = self._build(source, quantization)
        self._check_expert_parallelism(checkpoint, main)
        main = self._with_vision(main, source)
        main = self._with_audio_encoder(main, source, quantization)

        draft = None
        if head and draft_source:
            draft = self._build_head(head, draft_source, main)
        elif draft_source:
            draft = self._build(draft_source, quantization)
        elif all(self._of_each_rank(self._wants_copy(checkpoint, main, memory))):
            draft = self._copy(source, main)

        weight_bytes = main.bytes + (draft.bytes if draft else 0)
        if adapters and not self.backend.capabilities.on_host:  # there, empty slots take none
            weight_bytes += adapters.parameters * self.backend.target.dtype.itemsize
        pages = pages_beside(weight_bytes // self.backend.target.devices)
        sizes = least_sizes(self._of_each_rank(budget.divide(pages)))
        loader = AdapterLoader(adapters, checkpoint, gatherer(self.ranks)) if adapters else None
        return Models(main, draft, sizes, budget, loader)

    @property
    def _shard(self) -> Shard:
        return self.ranks.shard if self.ranks else Shard()

    def _of_each_rank(self, value: Any) -> list[Any]:
        return gatherer(self.ranks)(value)

    def _memory(self) -> MemoryInfo:
        memory = self.backend.memory_info()
        if memory.free is None and not self.config.max_cache_size:
            log.warning(
                "the device's memory is unknown, so the KV cache is small; set max_cache_size"
            )
        if self.ranks and self.backend.capabilities.on_host:
            return evolve(memory, devices=self.ranks.on_this_machine)
        return memory

    def _head_spec(self, checkpoint: Checkpoint) -> HeadSpec | None:
        """The draft head that the settings ask for, if any."""
        config = self.config
        name = config.draft_model
        if checkpoint.pooling or not config.asks_for_speculation:
            return None
        is_mtp = config.speculative_algorithm == "mtp"
        if not is_mtp and not (name and is_eagle3(CheckpointConfig(name).settings)):
            return None

        if checkpoint.definition:
            raise ConfigError(
                "MTP and EAGLE-3 need a model with a native definition, "
                f"and {checkpoint.name} runs through Transformers"
            )
        dummy = config.load_format == "dummy"
        if name:
            return Eagle3Checkpoint(name, checkpoint, dummy=dummy).head()
        return mtp_head(checkpoint, dummy=dummy)

    def _draft_checkpoint(self, checkpoint: Checkpoint) -> Checkpoint | None:
        name = self.config.draft_model
        if name and checkpoint.pooling:
            raise ConfigError("draft_model is for models that generate, and this one embeds")
        if not name or self.config.num_speculative_tokens == 0:
            return None

        draft = Checkpoint(name, "llm")
        wanted = checkpoint.text_config.vocab_size
        found = draft.text_config.vocab_size
        if abs(wanted - found) > _VOCABULARY_PADDING:
            raise ConfigError(
                f"draft_model needs the model's tokenizer, but has {found} tokens and not {wanted}"
            )
        return draft

    def _open(self, checkpoint: Checkpoint, role: Role) -> _Source:
        """The cache comes first, so that a model which cannot run is not downloaded."""
        if checkpoint.definition:
            return self._open_in_transformers(checkpoint, role)

        if checkpoint.speech:
            cache = self._cache(whisper.cache_specs(checkpoint.config), role)
        else:
            cache = self._cache(cache_specs(checkpoint.layers, self._shard), role)
        return _Source(checkpoint, cache, self._weights(checkpoint))

    def _open_head(self, head: HeadSpec, target: _Source) -> _Source:
        cache = self._cache(cache_specs([head.layer], self._shard), "draft")
        is_own_layer = head.checkpoint is target.checkpoint
        weights = target.weights if is_own_layer else self._weights(head.checkpoint)
        return _Source(target.checkpoint, cache, weights)

    def _weights(self, checkpoint: CheckpointConfig) -> Weights:
        dtype = self.backend.target.dtype
        if self.config.load_format == "dummy":
            return DummyWeights(dtype, tied=checkpoint.tied)
        weights = StoredWeights(checkpoint, dtype)
        if self.ranks:
            self.ranks.agree({"the digest of the weights": weights.digest()})
        return weights

    def _open_in_transformers(self, checkpoint: Checkpoint, role: Role) -> _Source:
        """Here the weights come first, since only running the model shows what it caches."""
        from xllm.models.via_transformers.model import Original

        config = self.config
        assert checkpoint.definition is not None
        if config.ep_size > 1:
            raise ConfigError("ep_size is not supported for a model that runs through Transformers")
        dummy = config.load_format == "dummy"
        if self.ranks and not dummy:
            digest = checkpoint.tensor_files.digest(sampled=True)
            self.ranks.agree({"the digest of the weights": digest})

        context = cast(int, config.max_model_len)
        original = Original(checkpoint.definition, self.backend.target.dtype, context, dummy=dummy)
        cache = self._cache(original.cache_specs(self._shard), role)
        return _Source(checkpoint, cache, original.weights, original)

    def _cache(self, layers: Sequence[LayerCacheSpec | None], role: Role) -> KVCache:
        return KVCache(
            self.backend,
            layers,
            page_size=cast(int, self.config.block_size),
            max_context=cast(int, self.config.max_model_len),
            role=role,
            cache_dtype="int8" if self.config.kv_cache_dtype == "int8" else None,
            log_rows=log_rows(self.config, self.backend.capabilities),
        )

    def _expected_bytes(self, source: _Source) -> int:
        """What the weights will take on one device, judged by the files' headers."""
        if self.config.quantization:
            bits = 4 if self.config.quantization == "int4" else 8
        else:
            bits = source.checkpoint.quantized_bits or 8 * source.weights.itemsize
        return source.weights.stored * bits // 8 // self.config.tp_size

    def _build(self, source: _Source, quantization: Code | None) -> LoadedModel:
        weights = source.weights
        own_head = _has_own_head(source)
        build = self._builder(source, quantization)
        expected = weights.stored // self.config.tp_size
        with waiting_for("Loading weights", expected) as wait, weights.counting(wait.reach):
            model = _decoder(source, build)
            self._calibrate(model, build)

        if source.original:
            from xllm.worker.transformers_check import check_on_device

            check_on_device(model, source.original, self.config)

        table = model.vocab_size * model.hidden_size
        main = self._measured(model, weights, tables=2 * table if own_head else table, head=table)
        width = self._bytes_per_parameter(weights, main.size, tied=0 if own_head else table)
        return main._replace(size=evolve(main.size, bytes_per_parameter=width))

    def _build_head(self, spec: HeadSpec, source: _Source, main: LoadedModel) -> LoadedModel:
        """A draft head, which is quantized as the model is."""
        weights = source.weights
        build = self._builder(source, cast(Code | None, self.config.quantization))
        with weights.counting():
            head = spec.make(cast(Decoder, main.model), build, source.cache)
            self._calibrate(head, build, target=main.model)

        width = head.hidden_size
        return self._measured(head, weights, head.table_rows * width, head.logit_count * width)

    def _builder(self, source: _Source, quantization: Code | None) -> Builder:
        is_text_only = not source.checkpoint.speech  # random tokens are no sample of audio
        calibrates = quantization and self.backend.capabilities.on_host and is_text_only
        kind = DeferringBuilder if calibrates else Builder
        return kind(*self._builder_fields(source, quantization))

    def _calibrate(self, model: Model, build: Builder, target: Model | None = None) -> None:
        is_deferred = isinstance(build, DeferringBuilder)
        calibrate(model, self.config, for_weights=is_deferred, target=target)
        if isinstance(build, DeferringBuilder):
            build.build_all()

    def _measured(self, model: Model, weights: Weights, tables: int, head: int) -> LoadedModel:
        """A model that has just been read, with so many parameters in token tables and its head."""
        held_bytes = _held_bytes(weights)
        body = sum(self._of_each_rank(weights.loaded)) - tables - model.idle_parameters
        return LoadedModel(model, ModelSize(body, head, held_bytes / weights.loaded), held_bytes)

    def _bytes_per_parameter(self, weights: Weights, size: ModelSize, tied: int) -> float:
        """The mean over what a token reads: some experts, `tied` of the tables, and all the rest.

        A checkpoint may hold each of those three in another width.
        """
        experts, tables = weights.experts, weights.tables
        dense = weights.loaded - experts.parameters - tables.parameters
        in_dtype = dense - weights.projections.parameters  # such as norms and biases
        rest = Tally(dense, weights.projections.bytes + in_dtype * weights.itemsize)
        of_rest = sum(self._of_each_rank(rest.parameters))
        of_experts = size.body + size.head - tied - of_rest if experts.parameters else 0

        parts = (of_rest, rest), (of_experts, experts), (tied, tables)
        read_bytes = sum(count * tally.bytes_per_parameter for count, tally in parts)
        return read_bytes / sum(count for count, _ in parts)

    def _copy(self, source: _Source, main: LoadedModel) -> LoadedModel:
        """The quantized copy. A backend that has one by default gets 4 bits, and gets them late.

        It needs no calibration: reading the model's exact keys and values makes up for that.
        """
        config = self.config
        is_usual = "quantized" in self.backend.capabilities.proposers
        kind: Code = "int4" if is_usual or config.quantization else "int8"

        # A table that is only looked up, or has 8 bits already, gains nothing from a copy.
        shares_table = _has_own_head(source) or config.quantization
        table = cast(Decoder, main.model).embedding if shares_table else None
        build = DeferringBuilder(*self._builder_fields(source, kind), table=table)
        model = _decoder(source, build)

        body = main.size.body + main.model.idle_parameters
        head = main.size.head if _has_own_head(source) or not shares_table else 0
        all_bytes = body * _BYTES_PER_WEIGHT[kind] + head * _BYTES_PER_WEIGHT["int8"]
        size = evolve(main.size, bytes_per_parameter=_BYTES_PER_WEIGHT[kind])
        copy = LoadedModel(model, size, int(all_bytes / self._shard.size))

        if is_usual and config.enable_adaptive_speculation and not config.enable_warm_up:
            late = LateWeights(deque(build.deferred), source.weights, self._of_each_rank)
            return copy._replace(late=late)
        with source.weights.counting():
            build.build_all()
        return copy

    def _builder_fields(
        self, source: _Source, quantization: Code | None
    ) -> tuple[Backend, Weights, Code | None, Shard, Collectives | None, Adapters | None]:
        collectives = self.ranks.collectives if self.ranks else None
        return self.backend, source.weights, quantization, self._shard, collectives, source.adapters

    def _check_expert_parallelism(self, checkpoint: Checkpoint, main: LoadedModel) -> None:
        ep_size = self.config.ep_size
        modules = cast(nn.Module, main.model).modules()
        if ep_size > 1 and not any(isinstance(module, Mixture) for module in modules):
            raise ConfigError(f"ep_size is {ep_size}, but {checkpoint.name} has no experts")

    def _with_vision(self, main: LoadedModel, source: _Source) -> LoadedModel:
        """Rank 0 alone encodes images."""
        checkpoint = source.checkpoint
        weights = source.weights
        make_vision = checkpoint.vision
        if checkpoint.kind != "vlm" or make_vision is None or self._shard.rank > 0:
            return main

        folder = checkpoint.folder_with("*processor_config.json")
        try:
            with weights.counting():
                vision = make_vision(checkpoint.config, folder, Builder(self.backend, weights))
        except (OSError, ValueError, KeyError) as error:
            raise CheckpointError(
                f"cannot load the vision part of {checkpoint.name}: {describe(error)}"
            ) from error

        return main._replace(vision=vision, bytes=main.bytes + _held_bytes(weights))

    def _with_audio_encoder(
        self, main: LoadedModel, source: _Source, quantization: Code | None
    ) -> LoadedModel:
        if not source.checkpoint.speech:
            return main
        weights = source.weights
        with weights.counting():
            build = Builder(self.backend, weights, quantization)
            encoder = whisper.WhisperEncoder(source.checkpoint.config, build)
        held_bytes = weights.loaded * weights.itemsize - weights.bytes_saved
        return main._replace(audio_encoder=encoder, bytes=main.bytes + held_bytes)

    def _wants_copy(self, checkpoint: Checkpoint, main: LoadedModel, memory: MemoryInfo) -> bool:
        """Whether a quantized copy of the model is to propose its draft tokens."""
        config = self.config
        algorithm = config.speculative_algorithm
        if checkpoint.pooling or config.num_speculative_tokens == 0 or algorithm == "lookup":
            return False
        if algorithm == "quantized":
            if checkpoint.quantized_bits or config.quantization == "int4":
                raise ConfigError(
                    "speculative_algorithm quantized needs a model that can be quantized further"
                )
            return True

        if checkpoint.speech or "quantized" not in self.backend.capabilities.proposers:
            return False
        if checkpoint.quantized_bits or config.quantization or not self.backend.batch_invariant:
            return False
        if main.model.idle_parameters:  # several tokens use more experts, so checking is dear
            return False
        return main.bytes >= _COPY_PAYS_FROM and has_room(config, memory, 3 * main.bytes)


def _held_bytes(weights: Weights) -> int:
    """Of what was last counted."""
    return weights.loaded * weights.itemsize - weights.bytes_saved


def _has_own_head(source: _Source) -> bool:
    return not (source.weights.tied or source.checkpoint.pooling)


def _decoder(source: _Source, build: Builder) -> Model:
    if source.original:
        return source.original.build(build, source.cache)
    checkpoint = source.checkpoint
    if checkpoint.speech:
        return whisper.WhisperDecoder(checkpoint.config, build, source.cache)
    return Decoder(
        checkpoint.design,
        checkpoint.layers,
        checkpoint.images,
        build,
        source.cache,
        own_head=_has_own_head(source),
    )
