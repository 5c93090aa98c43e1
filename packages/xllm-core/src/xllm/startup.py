"""From settings to a running engine. The only module that knows every part.

`prepare` reads what needs no device. `connect` then gives a client, of an engine that `start` has
loaded either in this process or in one of its own.
"""

import time
from collections.abc import Iterator, Sequence
from contextlib import suppress
from functools import partial
from typing import NamedTuple, cast

import numpy as np
import torch
from attrs import evolve

from xllm.backend.active import Backend
from xllm.backend.discovery import Plugin, discover, select
from xllm.checkpoint.hub import Location
from xllm.client.audio_queue import AudioQueue, windows_in_batch
from xllm.client.process import ProcessClient
from xllm.client.service import EngineService
from xllm.client.thread import ThreadClient
from xllm.config import EngineConfig, dtype_name
from xllm.console import log, size
from xllm.distributed.executor import DistributedExecutor
from xllm.distributed.placement import placement_of
from xllm.distributed.rank_group import RankGroup
from xllm.engine.cache.layout import CacheLayout, GroupSpec
from xllm.engine.cache.pages import PagePool
from xllm.engine.cache.states import StateStore
from xllm.engine.client import EngineClient
from xllm.engine.commands import Build, Executor
from xllm.engine.core import Engine
from xllm.engine.encoder_core import EncoderEngine
from xllm.engine.loop import EngineLoop
from xllm.engine.messages import CrossPages
from xllm.engine.protocol import EngineInfo, ImageMarkers
from xllm.engine.scheduler import Policy, Scheduler
from xllm.engine.speculation.head import HeadProposer
from xllm.engine.speculation.speculator import DEFAULT_DRAFT_TOKENS, Speculator
from xllm.errors import ConfigError
from xllm.frontend.speech.prompts import check_audio_extra
from xllm.frontend.text.reasoning import reasoning_format
from xllm.frontend.text.tokenizer import Tokenizer
from xllm.frontend.text.tokenizer_files import load_tokenizer, read_chat_template
from xllm.frontend.text.tool_formats import tool_format
from xllm.models.checkpoint import Checkpoint
from xllm.models.kv_cache import KVCache
from xllm.params import SamplingParams
from xllm.waits import waiting_for
from xllm.worker.late_weights import LateWeights
from xllm.worker.memory import host_growth
from xllm.worker.proposers import choose_proposers
from xllm.worker.speech import AudioEncoder, check_speech_settings
from xllm.worker.text_encoder.loader import (
    TextEncoderWorker,
    check_encoder_settings,
    load_text_encoder,
)
from xllm.worker.warm_up import run_one_token
from xllm.worker.worker import Worker, load_worker, return_memory, starting_backend


class Plan(NamedTuple):
    """What is to run, and on which device."""

    config: EngineConfig
    checkpoint: Checkpoint
    tokenizer: Tokenizer
    plugin: Plugin
    device_index: int


@waiting_for("Reading the config and the tokenizer")
def prepare(config: EngineConfig) -> Plan:
    """Choose the backend, and read the checkpoint's small files. No device is touched."""
    plugin, index = select(discover(), config.device, config.extensions, config.plugin_options)
    features = plugin.detection.capabilities.features
    checkpoint = Checkpoint.of(config, features)
    if checkpoint.encoder:
        check_encoder_settings(config)
    if checkpoint.speech:
        check_audio_extra()
        check_speech_settings(config)
    plugin.prepare(plugin.storage_dtype(config.dtype, checkpoint.stated_dtype))
    tokenizer = load_tokenizer(
        Location(config.tokenizer).folder if config.tokenizer else checkpoint.folder,
        checkpoint.config,
        base=checkpoint.base.folder,
        optional=config.load_format == "dummy",
        chat_template=read_chat_template(config.chat_template),
    )

    # An unknown parser is refused now, and not once the weights have loaded.
    tool_format(config.tool_call_parser, tokenizer.chat_template)
    reasoning_format(config.reasoning_parser, tokenizer.chat_template)
    return Plan(config, checkpoint, tokenizer, plugin, index)


def connect(plan: Plan) -> EngineClient:
    """Start an engine where `engine_mode` says."""
    mode = plan.config.engine_mode
    if mode == "process" or (mode == "auto" and plan.plugin.detection.capabilities.own_process):
        config = evolve(plan.config, device=f"{plan.plugin.name}:{plan.device_index}")
        return ProcessClient(config, threads=torch.get_num_threads())
    return ThreadClient(start(plan))


def start(plan: Plan) -> EngineService:
    """A running engine in this process, with however many ranks the settings ask for."""
    config, checkpoint, _, plugin, index = plan
    is_mesh = plugin.detection.capabilities.mesh
    if is_mesh and config.nnodes > 1:
        raise ConfigError(f"backend {plugin.name} shards within one process, so it takes no nnodes")

    if config.tp_size == 1 or is_mesh:
        with starting_backend(config, checkpoint, plugin, index) as backend:
            if checkpoint.encoder:
                service = _start_encoder(plan, load_text_encoder(config, checkpoint, backend))
            else:
                worker = load_worker(config, checkpoint, backend)
                service = _start_engine(plan, worker, worker.executors())
        service.loop.on_exit = partial(_shut_down, backend, None)
        return service

    rank_group = RankGroup(config, plugin, index, placement_of(config))
    with rank_group.loading(checkpoint) as worker:
        executors = [
            DistributedExecutor(rank_group, number, own)
            for number, own in enumerate(worker.executors())
        ]
        service = _start_engine(plan, worker, executors)
    service.loop.on_exit = partial(_shut_down, worker.backend, rank_group)
    _fail_together(service.loop, rank_group)
    return service


def _fail_together(loop: EngineLoop, rank_group: RankGroup) -> None:
    heartbeat = rank_group.rendezvous.heartbeat
    loop.on_failure = rank_group.abort
    heartbeat.on_failure = lambda failure: loop.fail(f"the engine has failed: {failure}")
    if heartbeat.failure:
        heartbeat.on_failure(heartbeat.failure)


def _shut_down(backend: Backend, rank_group: RankGroup | None, cleanly: bool) -> None:
    if rank_group and cleanly:
        with suppress(RuntimeError):  # a rank has gone already
            rank_group.commands.send(None)
        rank_group.close()
    backend.close()
    if cleanly:
        return_memory(backend.target.device)


def _start_engine(plan: Plan, worker: Worker, executors: Sequence[Executor]) -> EngineService:
    """`executors` stand for the worker's runners, and those of any other ranks."""
    config = worker.config
    checkpoint = plan.checkpoint
    policy = _policy(config)
    scheduler = Scheduler(_cache_layout(plan, worker), policy)
    info = _describe(plan, worker, scheduler)
    late = worker.models.late
    proposers = {} if checkpoint.pooling else choose_proposers(worker, executors, policy)
    head = next((each for each in proposers.values() if isinstance(each, HeadProposer)), None)

    able_to_run = executors[:1] if late or head else executors
    for executor, runner in zip(able_to_run, worker.runners, strict=False):
        one_page_each = Scheduler(_least_layout(runner.model.model.cache, policy), policy)
        _warm_up(Engine(one_page_each, executor), info, checkpoint)

    speculator = None
    if proposers:
        speculator = Speculator(
            scheduler=scheduler,
            proposers=proposers,
            most=config.num_speculative_tokens or DEFAULT_DRAFT_TOKENS,
            adaptive=config.enable_adaptive_speculation,
            stats=worker.stats,
        )
    overlap = config.enable_schedule_overlap
    if overlap is None:
        overlap = worker.backend.capabilities.asynchronous

    _log_loaded(worker, checkpoint, info, list(proposers))
    engine = Engine(scheduler, executors[0], overlap=overlap, speculator=speculator, head=head)
    worker.stats.building_draft = late is not None
    chores = _build_copy(late, executors[1], worker) if late else None
    loop = EngineLoop(engine, chores)
    return EngineService(info, loop, worker, plan.tokenizer, _audio_queue(plan, worker, loop))


def _audio_queue(plan: Plan, worker: Worker, loop: EngineLoop) -> AudioQueue | None:
    main = worker.models.main
    if not (plan.checkpoint.speech and main.audio_encoder):
        return None
    slot_bytes = main.model.cache.cross_pages * main.model.cache.unit_bytes[-1]
    pool = _page_pool(worker, _audio_slots(worker), slot_bytes)
    encoder = AudioEncoder(main.audio_encoder, worker.runners[0].model)
    return AudioQueue(encoder, pool, plan.checkpoint.speech, loop)


def _audio_slots(worker: Worker) -> int:
    """How many windows of audio the cross-attention's pages hold."""
    pages = worker.models.main.model.cache.cross_pages
    return pages and worker.models.pool_sizes[-1] // pages


def _start_encoder(plan: Plan, worker: TextEncoderWorker) -> EngineService:
    config = worker.config
    backend = worker.backend
    context = cast(int, config.max_model_len)
    info = EngineInfo(
        config=config,
        backend=backend.name,
        device=str(backend.target.device),
        activation_dtype=dtype_name(backend.target.activation_dtype),
        model_size=worker.size,
        vocab_size=plan.checkpoint.text_config.vocab_size,
        context=context,
        pool_tokens=context,
        eos_tokens=frozenset(),
        sampling_defaults={},
        images=None,
    )
    _log_model(backend, plan.checkpoint, info, worker.bytes)

    whole_texts = evolve(_policy(config), max_chunk=None, prefix_cache=False)
    engine = EncoderEngine(Scheduler(CacheLayout([]), whole_texts), worker.runner)
    return EngineService(info, EngineLoop(engine), worker, plan.tokenizer)


def _build_copy(late: LateWeights, executor: Executor, worker: Worker) -> Iterator[None]:
    """Has all ranks build the quantized copy, and pauses after each matrix."""
    started = time.monotonic()
    while late.ops:
        yield
        executor.submit(Build())

    if late.failure:
        log.warning("cannot build the quantized copy, so it will not draft", reason=late.failure)
    else:
        yield
        run_one_token(executor, worker.runners[1].model)
        log.info("draft ready", seconds=round(time.monotonic() - started, 2))
    worker.stats.building_draft = False


def _policy(config: EngineConfig) -> Policy:
    max_chunk = config.max_tokens_per_chunk_for_prefill if config.enable_chunked_prefill else None
    return Policy(
        page_size=cast(int, config.block_size),
        max_tokens=cast(int, config.max_tokens_per_batch),
        max_sequences=config.max_seqs_per_batch,
        max_chunk=max_chunk,
        prefix_cache=config.enable_prefix_cache,
        max_prompt_beside_streams=cast(int, config.max_prefill_tokens_beside_decode),
        deadlines=config.priority_strategy == "deadline",
    )


def _cache_layout(plan: Plan, worker: Worker) -> CacheLayout:
    models = worker.models
    cache = models.main.model.cache
    pools = list(map(partial(_page_pool, worker), models.pool_sizes, models.budget.unit_bytes))
    groups = [
        GroupSpec(pools[pool], window, lookahead=_bidirectional_tokens(worker))
        for pool, window in zip(cache.group_pools, cache.windows, strict=True)
    ][: cache.token_groups]
    if not cache.bytes_per_slot:
        return CacheLayout(groups)

    states = StateStore(
        pool=pools[-1],
        page_size=cast(int, worker.config.block_size),
        log_rows=cache.log_rows,
        takes_snapshots=worker.config.enable_prefix_cache,
        turn_ends=plan.checkpoint.eos_tokens | plan.tokenizer.eos_tokens,
        serves_draft_model=bool(models.draft and models.draft.model.cache.bytes_per_slot),
    )
    return CacheLayout(groups, states)


def _bidirectional_tokens(worker: Worker) -> int:
    """The most tokens of an image that no step may split."""
    vision = worker.models.main.vision
    tokens = vision.bidirectional_tokens if vision else 0
    config = worker.config
    if config.enable_chunked_prefill and tokens > cast(int, config.max_tokens_per_batch):
        raise ConfigError(
            f"max_tokens_per_batch is {config.max_tokens_per_batch}, but this model reads an "
            f"image's {tokens} tokens in one step; raise it, or set backend to llm for text alone"
        )
    return tokens


def _least_layout(cache: KVCache, policy: Policy) -> CacheLayout:
    """With room for one token."""
    pools = [PagePool(cache.group_pools.count(pool)) for pool in range(cache.page_pools)]
    states = StateStore(pool=PagePool(1), page_size=policy.page_size, log_rows=0)
    groups = [GroupSpec(pools[pool]) for pool in cache.group_pools[: cache.token_groups]]
    return CacheLayout(groups, states if cache.bytes_per_slot else None)


def _page_pool(worker: Worker, pages: int, page_bytes: int) -> PagePool:
    config = worker.config
    if not worker.backend.capabilities.on_host:
        return PagePool(pages)

    ranks_here = config.tp_size // config.nnodes
    growth = host_growth(config, worker.backend.memory_info, page_bytes * ranks_here)
    return PagePool(pages, growth)


def _describe(plan: Plan, worker: Worker, scheduler: Scheduler) -> EngineInfo:
    config = worker.config
    target = worker.backend.target
    vision = worker.models.main.vision
    vocab_size = plan.checkpoint.text_config.vocab_size
    eos_tokens = plan.checkpoint.eos_tokens | plan.tokenizer.eos_tokens
    return EngineInfo(
        config=config,
        backend=worker.backend.name,
        device=str(target.device),
        activation_dtype=dtype_name(target.activation_dtype),
        model_size=worker.models.main.size,
        vocab_size=vocab_size,
        context=cast(int, config.max_model_len),
        pool_tokens=scheduler.cache.longest_sequence(cast(int, config.max_model_len)),
        eos_tokens=frozenset(token for token in eos_tokens if 0 <= token < vocab_size),
        sampling_defaults={
            **plan.checkpoint.sampling_defaults,
            **config.override_generation_config,
        },
        images=ImageMarkers(vision.placeholder, vision.image_token) if vision else None,
        audio_windows=windows_in_batch(_audio_slots(worker)),
    )


@waiting_for("Running a first step")
def _warm_up(engine: Engine, info: EngineInfo, checkpoint: Checkpoint) -> None:
    """Run one step, which compiles the kernels, so that a backend which cannot run fails here."""
    request = info.admission().admit([0], SamplingParams(max_tokens=0, seed=0))
    if checkpoint.speech:
        request = evolve(request, cross_pages=CrossPages(np.zeros(1, np.int32), rows=1))
    engine.add(evolve(request, pooling="last") if checkpoint.pooling else request)
    engine.step()


def _log_loaded(
    worker: Worker, checkpoint: Checkpoint, info: EngineInfo, proposers: list[str]
) -> None:
    draft = worker.models.draft
    _log_model(
        worker.backend,
        checkpoint,
        info,
        worker.models.main.bytes,
        speculation=",".join(proposers) or None,
        **({"draft_weights": size(draft.bytes)} if draft else {}),
        kv_tokens=info.pool_tokens,
    )
    if info.pool_tokens < info.context:
        log.warning("the KV cache is smaller than the context", longest_request=info.pool_tokens)


def _log_model(
    backend: Backend, checkpoint: Checkpoint, info: EngineInfo, weight_bytes: int, **facts: object
) -> None:
    config = info.config
    log.info(
        "model loaded",
        model=config.model,
        kind=checkpoint.kind,
        device=f"{backend.name}:{backend.target.index}",
        **({"extensions": backend.extensions} if backend.extensions else {}),
        **({"tp_size": config.tp_size} if config.tp_size > 1 else {}),
        dtype=dtype_name(backend.target.dtype),
        weights=size(weight_bytes),
        context=info.context,
        **facts,
        batch_invariant=backend.batch_invariant,
    )
    if backend.fallbacks:
        log.warning("these ops run on the reference backend", ops=sorted(backend.fallbacks))
