"""Put an engine together from its settings, a checkpoint and a backend."""

import random
from functools import partial
from typing import NamedTuple, cast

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
from xllm.models import architecture
from xllm.models.builder import Builder
from xllm.models.checkpoint import Checkpoint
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


def load(config: EngineConfig, checkpoint: Checkpoint, plugin: Plugin, index: int, eos: frozenset[int]) -> Loaded:
    model_class, shape, able = architecture(checkpoint), checkpoint.config, plugin.detection.capabilities
    config = config.resolved(
        context=shape.max_position_embeddings, page_sizes=able.page_sizes, tokens_per_batch=able.tokens_per_batch
    )
    context, page_size, budget = cast(
        tuple[int, ...], (config.max_model_len, config.block_size, config.max_tokens_per_batch)
    )
    backend, stats = Backend(plugin, index, config.dtype, checkpoint.dtype), DeviceStats()
    stream, memory, dtype = CheckedStream(backend.stream, stats), backend.memory_info(), backend.target.dtype
    weights = DummyWeights(dtype) if config.load_format == "dummy" else StoredWeights(checkpoint, dtype)

    with progress_bar() as bar:
        spec = model_class.attention_spec(shape, page_size, context)
        attention = backend.attention(spec)
        pages_beside = partial(count_pages, config, spec, memory, attention.bytes_per_page)
        pages_beside(weights.stored * dtype.itemsize)  # refuses before reading what cannot fit
        task = bar.add_task("Loading weights", total=weights.stored or None)
        weights.on_read = lambda loaded: bar.update(task, completed=loaded)
        model = model_class(shape, Builder(backend, weights), attention, context)
        pages = pages_beside(weights.loaded * dtype.itemsize)
    with stream.scope():
        caches = attention.allocate(pages + 1)
    forward = Forward(
        model=model,
        attention=attention,
        caches=caches,
        graphs=backend.graphs(),
        stream=stream,
        device=backend.target.device,
        config=config,
        page_size=page_size,
        stats=stats,
    )
    runner = Runner(forward, model.head, backend.sampler(shape.vocab_size), stream, able.static_shapes)

    policy = Policy(
        page_size=page_size,
        max_tokens=budget,
        max_sequences=config.max_seqs_per_batch,
        max_chunk=config.max_tokens_per_chunk_for_prefill if config.enable_chunked_prefill else None,
        prefix_cache=config.enable_prefix_cache,
    )
    admission = Admission(
        vocab_size=shape.vocab_size,
        context=context,
        pool_tokens=pages * page_size,
        eos_tokens=frozenset(token for token in checkpoint.eos_tokens | eos if 0 <= token < shape.vocab_size),
        sampling_defaults=checkpoint.sampling_defaults,
        seeds=random.Random(config.random_seed),
    )
    overlap = able.asynchronous if config.enable_schedule_overlap is None else config.enable_schedule_overlap
    engine = Engine(Scheduler(PagePool(pages), policy), runner, overlap=overlap)
    engine.add(admission.admit([0], SamplingParams(max_tokens=0, seed=0)))
    while engine.requests:  # compiles the kernels, so that a backend which cannot run fails here
        engine.step()
    log.info(
        "model loaded",
        model=config.model,
        device=f"{backend.name}:{index}",
        dtype=dtype_name(dtype),
        weights=size(weights.loaded * dtype.itemsize),
        context=context,
        kv_tokens=admission.pool_tokens,
        batch_invariant=backend.batch_invariant,
    )
    if memory.free is None and not config.max_cache_size:
        log.warning("the device's memory is unknown, so the KV cache is small; set max_cache_size")
    if backend.fallbacks:
        log.warning("these ops run on the reference backend", ops=sorted(backend.fallbacks))
    if admission.pool_tokens < admission.context:
        log.warning("the KV cache is smaller than the context", longest_request=admission.pool_tokens)
    table = shape.vocab_size * shape.hidden_size
    body = weights.loaded - table * (1 if shape.tie_word_embeddings else 2)
    return Loaded(config, backend, admission, engine, stats, ModelSize(body, table, dtype.itemsize))
