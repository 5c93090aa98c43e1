"""From settings to a running engine. The only module that knows every part."""

import random
from collections.abc import Sequence
from contextlib import suppress
from typing import cast

from attrs import evolve

from xllm.backend.discovery import Plugin
from xllm.config import EngineConfig, dtype_name
from xllm.console import log, size
from xllm.distributed import serialization
from xllm.distributed.executor import DistributedExecutor
from xllm.distributed.placement import placement_of
from xllm.distributed.rank_group import RankGroup
from xllm.engine.admission import Admission
from xllm.engine.cache.pages import PagePool
from xllm.engine.core import Engine
from xllm.engine.loop import EngineLoop
from xllm.engine.scheduler import Policy, Scheduler
from xllm.engine.speculation.proposers import Cost, DraftModel, PromptLookup, Proposer
from xllm.engine.speculation.speculator import Speculator
from xllm.engine.step import Executor
from xllm.errors import ConfigError
from xllm.models.checkpoint import Checkpoint
from xllm.params import SamplingParams
from xllm.worker.worker import Worker, load_worker, start_backend

_GUESSES = 7


def start(
    config: EngineConfig, checkpoint: Checkpoint, plugin: Plugin, index: int, eos: frozenset[int]
) -> tuple[Worker, EngineLoop, Admission]:
    """A running engine, on however many ranks the settings ask for."""
    if plugin.detection.capabilities.mesh and (config.nnodes > 1 or config.ep_size > 1):
        raise ConfigError(
            f"backend {plugin.name} shards within one process, so it takes neither nnodes nor ep_size"
        )
    if config.tp_size == 1 or plugin.detection.capabilities.mesh:
        device = load_worker(config, checkpoint, start_backend(config, checkpoint, plugin, index))
        engine, admission = load_engine(device, device.runners, checkpoint, eos)
        return device, EngineLoop(engine), admission
    rank_group = RankGroup(config, plugin, index, placement_of(config))
    with rank_group.loading(checkpoint) as device:
        leaders = [
            DistributedExecutor(rank_group, number, runner)
            for number, runner in enumerate(device.runners)
        ]
        engine, admission = load_engine(device, leaders, checkpoint, eos)
        _tie(loop := EngineLoop(engine), rank_group)
    return device, loop, admission


def _tie(loop: EngineLoop, rank_group: RankGroup) -> None:
    """When either ends, so does the other."""

    def end(failure: str | None) -> None:
        if failure:
            rank_group.rendezvous.report(failure)
        else:
            with suppress(RuntimeError):
                serialization.send(rank_group.orders, {})
        rank_group.close(cleanly=not failure)

    loop.on_end, rank_group.rendezvous.on_failure = (
        end,
        lambda failure: loop.fail(f"the engine has failed: {failure}"),
    )
    if rank_group.rendezvous.failure:
        rank_group.rendezvous.on_failure(rank_group.rendezvous.failure)


def load_engine(
    device: Worker, executors: Sequence[Executor], checkpoint: Checkpoint, eos: frozenset[int]
) -> tuple[Engine, Admission]:
    """`executors` stand for the device's runners, and those of any other ranks."""
    config, backend, (main, draft, pages, _) = device.config, device.backend, device.models
    vocab_size = checkpoint.text_config.vocab_size
    policy = Policy(
        page_size=cast(int, config.block_size),
        max_tokens=cast(int, config.max_tokens_per_batch),
        max_sequences=config.max_seqs_per_batch,
        max_chunk=config.max_tokens_per_chunk_for_prefill
        if config.enable_chunked_prefill
        else None,
        prefix_cache=config.enable_prefix_cache,
        max_prompt_beside_streams=cast(int, config.max_prefill_tokens_beside_decode),
    )
    admission = Admission(
        vocab_size=vocab_size,
        context=cast(int, config.max_model_len),
        pool_tokens=pages * policy.page_size,
        eos_tokens=frozenset(
            token for token in checkpoint.eos_tokens | eos if 0 <= token < vocab_size
        ),
        sampling_defaults=checkpoint.sampling_defaults,
        seeds=random.Random(config.random_seed),
    )
    scheduler = Scheduler(PagePool(pages), policy)
    for (
        executor
    ) in executors:  # compiles the kernels, so that a backend which cannot run fails here
        engine, trial = (
            Engine(scheduler, executor),
            admission.admit([0], SamplingParams(max_tokens=0, seed=0)),
        )
        engine.add(evolve(trial, pooling="last") if checkpoint.pooling else trial)
        engine.step()

    proposers = {} if checkpoint.pooling else _proposers(device, executors, policy)
    speculator = Speculator(
        scheduler=scheduler,
        proposers=proposers,
        most=config.num_speculative_tokens or _GUESSES,
        adaptive=config.enable_adaptive_speculation,
        stats=device.stats,
    )
    log.info(
        "model loaded",
        model=config.model,
        kind=checkpoint.kind,
        device=f"{backend.name}:{backend.target.index}",
        **({"tp_size": config.tp_size} if config.tp_size > 1 else {}),
        dtype=dtype_name(backend.target.dtype),
        weights=size(main.bytes),
        speculation=",".join(proposers) or None,
        **({"draft_weights": size(draft.bytes)} if draft else {}),
        context=admission.context,
        kv_tokens=admission.pool_tokens,
        batch_invariant=backend.batch_invariant,
    )
    if backend.fallbacks:
        log.warning("these ops run on the reference backend", ops=sorted(backend.fallbacks))
    if admission.pool_tokens < admission.context:
        log.warning(
            "the KV cache is smaller than the context", longest_request=admission.pool_tokens
        )
    asked = config.enable_schedule_overlap
    overlap = backend.capabilities.asynchronous if asked is None else asked
    return Engine(
        scheduler, executors[0], overlap=overlap, speculator=speculator if proposers else None
    ), admission


def _proposers(
    device: Worker, executors: Sequence[Executor], policy: Policy
) -> dict[str, Proposer]:
    """Unasked, only a backend whose bits do not depend on the batch guesses: there the output cannot tell."""
    config, (main, draft, *_) = device.config, device.models
    asked = (
        config.num_speculative_tokens
        or config.draft_model
        or config.speculative_algorithm != "auto"
    )
    proposers: dict[str, Proposer] = {}
    if config.num_speculative_tokens == 0 or not (asked or device.backend.batch_invariant):
        return proposers
    if draft:
        name, chance = ("draft_model", 0.75) if config.draft_model else ("quantized", 0.95)
        vocab_size = draft.decoder.design.config.vocab_size
        cost = Cost(
            draft.bytes / main.bytes,
            (draft.size.body + draft.size.head) / (main.size.body + main.size.head),
        )
        proposers[name] = DraftModel(
            executors[1], policy, vocab_size, not config.draft_model, chance, cost
        )
    if config.speculative_algorithm != "quantized":
        proposers["lookup"] = PromptLookup()
    return proposers
