"""Put an engine together from its settings, a checkpoint and a backend."""

import random
from functools import partial
from typing import NamedTuple, cast

from attrs import evolve

from xllm.backend.active import Backend
from xllm.backend.discovery import Plugin
from xllm.config import EngineConfig, dtype_name
from xllm.console import log, progress_bar, size
from xllm.engine.admission import Admission
from xllm.engine.core import Engine
from xllm.engine.forward import Forward
from xllm.engine.pages import PagePool
from xllm.engine.runner import Runner
from xllm.engine.scheduler import Policy, Scheduler
from xllm.engine.sizing import count_pages
from xllm.engine.stats import DeviceStats, ModelSize
from xllm.engine.stream import CheckedStream
from xllm.errors import BackendError, CheckpointError, describe
from xllm.models.builder import Builder
from xllm.models.checkpoint import Checkpoint
from xllm.models.decoder import Decoder
from xllm.models.rope import usual_context
from xllm.models.vision import Vision
from xllm.models.weights import DummyWeights, StoredWeights
from xllm.params import SamplingParams


class Loaded(NamedTuple):
    config: EngineConfig
    """With nothing left open."""
    backend: Backend
    admission: Admission
    engine: Engine
    stats: DeviceStats
    model_size: ModelSize
    vision: Vision | None


class _Model(NamedTuple):
    decoder: Decoder
    vision: Vision | None
    size: ModelSize
    bytes: int
    pages: int


def load(config: EngineConfig, checkpoint: Checkpoint, plugin: Plugin, index: int, eos: frozenset[int]) -> Loaded:
    text, able = checkpoint.text_config, plugin.detection.capabilities
    if checkpoint.kind == "vlm" and able.static_shapes:
        raise BackendError(f"backend {plugin.name} cannot run images; --backend llm serves this model's text alone")
    config = config.resolved(
        context=text.max_position_embeddings,
        usual_context=usual_context(text),
        page_sizes=able.page_sizes,
        tokens_per_batch=able.tokens_per_batch,
    )
    context, page_size = cast(tuple[int, int], (config.max_model_len, config.block_size))
    backend, stats = Backend(plugin, index, config.dtype, checkpoint.dtype), DeviceStats()
    model = _build(config, checkpoint, backend, context, page_size)
    admission = Admission(
        vocab_size=text.vocab_size,
        context=context,
        pool_tokens=model.pages * page_size,
        eos_tokens=frozenset(token for token in checkpoint.eos_tokens | eos if 0 <= token < text.vocab_size),
        sampling_defaults=checkpoint.sampling_defaults,
        seeds=random.Random(config.random_seed),
    )
    engine = _engine(config, backend, model, stats, page_size)
    trial = admission.admit([0], SamplingParams(max_tokens=0, seed=0))
    engine.add(evolve(trial, pooling="last") if checkpoint.pooling else trial)
    while engine.requests:  # compiles the kernels, so that a backend which cannot run fails here
        engine.step()

    log.info(
        "model loaded",
        model=config.model,
        kind=checkpoint.kind,
        device=f"{backend.name}:{index}",
        dtype=dtype_name(backend.target.dtype),
        weights=size(model.bytes),
        context=context,
        kv_tokens=admission.pool_tokens,
        batch_invariant=backend.batch_invariant,
    )
    if backend.fallbacks:
        log.warning("these ops run on the reference backend", ops=sorted(backend.fallbacks))
    if admission.pool_tokens < context:
        log.warning("the KV cache is smaller than the context", longest_request=admission.pool_tokens)
    return Loaded(config, backend, admission, engine, stats, model.size, model.vision)


def _build(config: EngineConfig, checkpoint: Checkpoint, backend: Backend, context: int, page_size: int) -> _Model:
    text, architecture, dtype = checkpoint.text_config, checkpoint.architecture, backend.target.dtype
    design, memory = architecture.design(text), backend.memory_info()
    if memory.free is None and not config.max_cache_size:
        log.warning("the device's memory is unknown, so the KV cache is small; set max_cache_size")
    weights = DummyWeights(dtype) if config.load_format == "dummy" else StoredWeights(checkpoint.location, dtype)
    attention = backend.attention(spec := design.attention_spec(page_size, context))
    pages_beside = partial(count_pages, config, spec, memory, attention.bytes_per_page)
    pages_beside(weights.stored * dtype.itemsize)  # refuses before reading what cannot fit

    with progress_bar() as bar:
        task, build = bar.add_task("Loading weights", total=weights.stored or None), Builder(backend, weights)
        weights.on_read = lambda loaded: bar.update(task, completed=loaded)
        own_head = not (checkpoint.tied or checkpoint.pooling)
        decoder = Decoder(design, build, attention, context, own_head=own_head)
        in_decoder, sees = weights.loaded, checkpoint.kind == "vlm" and architecture.vision
        try:
            vision = sees(checkpoint.config, checkpoint.folder, build) if sees else None
        except (OSError, ValueError, KeyError) as error:
            raise CheckpointError(f"cannot load the vision part of {checkpoint.name}: {describe(error)}") from error
    table = text.vocab_size * text.hidden_size
    body = in_decoder - table * (1 + own_head) - decoder.idle_parameters
    total = in_decoder * dtype.itemsize + (weights.loaded - in_decoder) * backend.target.activation_dtype.itemsize
    return _Model(decoder, vision, ModelSize(body, table, dtype.itemsize), total, pages_beside(total))


def _engine(config: EngineConfig, backend: Backend, model: _Model, stats: DeviceStats, page_size: int) -> Engine:
    stream, decoder, able = CheckedStream(backend.stream, stats), model.decoder, backend.capabilities
    with stream.scope():
        caches = decoder.attention.allocate(model.pages + 1)
    forward = Forward(
        model=decoder,
        attention=decoder.attention,
        caches=caches,
        graphs=backend.graphs(),
        stream=stream,
        device=backend.target.device,
        activation_dtype=backend.target.activation_dtype,
        angles=partial(decoder.angles, model.vision.rope_axes if model.vision else None),
        config=config,
        page_size=page_size,
        stats=stats,
    )
    runner = Runner(
        forward, decoder.logits, backend.sampler(decoder.design.config.vocab_size), stream, able.static_shapes
    )
    policy = Policy(
        page_size=page_size,
        max_tokens=cast(int, config.max_tokens_per_batch),
        max_sequences=config.max_seqs_per_batch,
        max_chunk=config.max_tokens_per_chunk_for_prefill if config.enable_chunked_prefill else None,
        prefix_cache=config.enable_prefix_cache,
    )
    overlap = able.asynchronous if config.enable_schedule_overlap is None else config.enable_schedule_overlap
    return Engine(Scheduler(PagePool(model.pages), policy), runner, overlap=overlap)
