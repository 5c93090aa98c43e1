"""One device, loaded and ready to run steps. Every rank has one."""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from functools import partial
from typing import NamedTuple, cast

import torch
from torch import Tensor
from torch.nn import functional

from xllm.backend import Graphs, Linear, Sampler, StepLimits
from xllm.backend.active import Backend
from xllm.backend.cases import CaseData
from xllm.backend.discovery import Plugin
from xllm.backend.graphs import HeadGraphs
from xllm.config import EngineConfig
from xllm.engine.sampling import SampleRow
from xllm.engine.stats import DeviceStats
from xllm.errors import TooLittleMemoryError
from xllm.models.checkpoint import Checkpoint
from xllm.models.heads.base import DraftHead
from xllm.models.model import Model
from xllm.models.rope import longest_context, usual_context
from xllm.worker.cache_budget import least_sizes
from xllm.worker.executor import LocalExecutor
from xllm.worker.graph_budget import GraphBudget
from xllm.worker.graph_runner import CaptureVerdict, GraphRunner
from xllm.worker.loader import Loader, Models, Ranks, gatherer
from xllm.worker.memory import pages_after_profile, with_memory_defaults
from xllm.worker.model_runner import ModelRunner
from xllm.worker.selfcheck.run import SelfCheck
from xllm.worker.speech import TimestampSampler
from xllm.worker.stream import CheckedStream
from xllm.worker.warm_up import run_largest_step, sampling_kinds, warm_up, warm_up_tower


class Worker(NamedTuple):
    """A backend with the models that are loaded on it, and their runners."""

    config: EngineConfig
    """With nothing left open."""
    backend: Backend
    stats: DeviceStats
    models: Models
    runners: list[ModelRunner]
    """The model's, and then the draft's if there is one."""

    def executors(self) -> list[LocalExecutor]:
        """One for each runner."""
        loader = self.models.adapter_loader
        executors = [LocalExecutor(runner, adapter_loader=loader) for runner in self.runners]
        if late := self.models.late:
            executors[1] = LocalExecutor(self.runners[1], late.build_next)
        return executors

    def free_graphs(self) -> None:
        """Once the device has finished what is queued."""
        stream = self.runners[0].stream
        with stream.scope():
            stream.fetch()
            for runner in self.runners:
                runner.model.free_graphs()


@contextmanager
def starting_backend(
    config: EngineConfig, checkpoint: Checkpoint, plugin: Plugin, index: int
) -> Iterator[Backend]:
    """A backend, which is shut down again if the block fails."""
    mesh = (config.tp_size, config.ep_size) if plugin.detection.capabilities.mesh else (1, 1)
    backend = Backend(
        plugin, index, config.dtype, checkpoint.dtype, *mesh, batch_invariant=config.batch_invariant
    )
    try:
        yield backend
    except BaseException:
        backend.close()
        raise


def return_memory(device: torch.device) -> None:
    """Hand the driver what torch's allocator has kept of the tensors that are gone."""
    module = torch.get_device_module(device)
    if hasattr(module, "empty_cache"):  # the CPU's and JAX's have no caching allocator
        module.empty_cache()


def load_worker(
    config: EngineConfig,
    checkpoint: Checkpoint,
    backend: Backend,
    ranks: Ranks | None = None,
    capture_verdict: CaptureVerdict = lambda failure: failure,
) -> Worker:
    """Load and check the models, size and allocate the KV cache, and warm up."""
    config = _resolved(config, checkpoint, backend)
    gather = gatherer(ranks)
    check = SelfCheck(backend, ranks) if config.enable_self_check else None
    with check.loading(checkpoint.text_config.hidden_size) if check else nullcontext():
        models = Loader(config, backend, ranks).load(checkpoint)
        sampler = backend.sampler(checkpoint.text_config.vocab_size)

    graphs = _graphs(backend, ranks)
    budget = GraphBudget(graphs, cast(int, config.max_graph_memory), gather)
    worker = Worker(config, backend, DeviceStats(), models, [])
    if checkpoint.speech:
        stream = CheckedStream(backend.stream, worker.stats)
        sampler = TimestampSampler(sampler, checkpoint.speech.timestamps, stream)
    for loaded in filter(None, (models.main, models.draft)):
        worker.runners.append(_runner(worker, loaded.model, sampler, budget, capture_verdict))
    if models.draft and isinstance(models.draft.model, DraftHead):
        worker.runners[1].target = worker.runners[0]

    if _profiles(backend) and not config.max_cache_size:
        with_graphs = graphs is not None and config.enable_graph
        profiled = _profiled_sizes(worker, checkpoint, with_graphs=with_graphs)
        sizes = least_sizes([models.pool_sizes, *gather(profiled)])
        worker = worker._replace(models=models._replace(pool_sizes=sizes))
    _allocate(worker, worker.models.pool_sizes)

    for runner in worker.runners:
        runner.model.graphs = graphs
    if check and graphs and config.enable_graph:
        check.graphs([runner.model for runner in worker.runners], checkpoint.config.model_type)
    _add_head_graphs(worker)

    if warms_up(config, backend):
        for runner in worker.runners:
            warm_up(runner, _sampling_kinds(backend, checkpoint))
        if vision := models.main.vision:
            warm_up_tower(vision, worker.runners[0].stream)
    worker.stats.forget_steps()
    return worker


def _resolved(config: EngineConfig, checkpoint: Checkpoint, backend: Backend) -> EngineConfig:
    config = config.resolved(
        context=longest_context(checkpoint.text_config),
        usual_context=usual_context(checkpoint.text_config),
        page_sizes=backend.capabilities.page_sizes,
        tokens_per_batch=backend.capabilities.tokens_per_batch,
    )
    has_vision = checkpoint.kind == "vlm"
    memory = backend.memory_info()
    return with_memory_defaults(config, memory, profiles=_profiles(backend), has_vision=has_vision)


def warms_up(config: EngineConfig, backend: Backend) -> bool:
    capabilities = backend.capabilities
    wishes = config.enable_warm_up, capabilities.warm_up, capabilities.torch_device != "cpu"
    return next(wish for wish in wishes if wish is not None)


def _profiles(backend: Backend) -> bool:
    return "free_at_peak" in backend.served


def _runner(
    worker: Worker, model: Model, sampler: Sampler, budget: GraphBudget, verdict: CaptureVerdict
) -> ModelRunner:
    """It has no caches and no graphs yet."""
    config = worker.config
    backend = worker.backend
    stream = CheckedStream(backend.stream, worker.stats)
    tokens = cast(int, config.max_tokens_per_batch)
    limits = StepLimits(
        tokens=tokens,
        sequences=min(config.max_seqs_per_batch, tokens),
        context=cast(int, config.max_model_len),
        page_size=cast(int, config.block_size),
    )
    forward = GraphRunner(
        model=model,
        attentions=model.cache.attentions,
        caches=[],
        graphs=None,
        stream=stream,
        device=backend.target.device,
        config=config,
        limits=limits,
        budget=budget,
        stats=worker.stats,
        capture_verdict=verdict,
    )

    head: Linear = model.logits
    vocab_size = worker.models.main.model.vocab_size
    if model.vocab_size != vocab_size:
        head = partial(_resized, head, vocab_size)
    loader = worker.models.adapter_loader
    adapters = loader.adapters if loader else None
    return ModelRunner(forward, head, sampler, stream, backend.capabilities.static_shapes, adapters)


def _add_head_graphs(worker: Worker) -> None:
    for runner in worker.runners:
        graphs = runner.model.graphs
        if worker.config.enable_graph and isinstance(graphs, HeadGraphs):
            runner.head_graph = graphs.head_graph(runner.head)


def _allocate(worker: Worker, pool_sizes: list[int]) -> None:
    """Give each runner its caches. A quantized copy shares the model's."""
    main = worker.runners[0].model
    with_scratch = [size + 1 for size in pool_sizes]
    for runner in worker.runners:
        forward = runner.model
        if forward is main or forward.model.cache is not main.model.cache:
            with forward.stream.scope():
                forward.caches = forward.model.cache.allocate(with_scratch)
        else:
            forward.caches = main.caches


def _profiled_sizes(worker: Worker, checkpoint: Checkpoint, *, with_graphs: bool) -> list[int]:
    """Run the largest step eagerly on the scratch page alone, and see what memory it leaves."""
    config = worker.config
    limits = worker.runners[0].model.limits
    tokens = limits.tokens if config.enable_chunked_prefill else max(limits.tokens, limits.context)
    kinds = _sampling_kinds(worker.backend, checkpoint)

    def work() -> None:
        for runner in worker.runners:
            run_largest_step(runner, tokens, kinds)

    try:
        _allocate(worker, [0] * len(worker.models.pool_sizes))
        with worker.runners[0].stream.scope():
            free = worker.backend.free_at_peak(work)
    except torch.OutOfMemoryError as error:
        raise TooLittleMemoryError(
            f"too little memory: the weights leave no room for a step of {tokens} tokens; "
            "lower max_tokens_per_batch, and keep enable_chunked_prefill on"
        ) from error
    if free is None:
        return worker.models.pool_sizes

    budget = worker.models.budget
    groups = budget.pages_per_position
    pages = pages_after_profile(config, free, groups, budget.unit_bytes[0], with_graphs=with_graphs)
    return budget.divide(pages)


def _sampling_kinds(backend: Backend, checkpoint: Checkpoint) -> list[SampleRow]:
    if checkpoint.pooling:
        return []
    return sampling_kinds(CaseData(backend.target), checkpoint.text_config.vocab_size)


def _graphs(backend: Backend, ranks: Ranks | None) -> Graphs | None:
    """Ranks vote on each capture, so either all of them capture or none."""
    graphs = backend.graphs()
    if ranks and not all(ranks.gather(graphs is not None)):
        return None
    return graphs


def _resized(head: Linear, size: int, hidden: Tensor) -> Tensor:
    """Models with one tokenizer may pad their tables differently."""
    logits = head(hidden)[:, :size]
    return functional.pad(logits, (0, size - logits.shape[1]), value=-torch.inf)
