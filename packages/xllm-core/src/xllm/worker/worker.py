"""One device, loaded and ready to run steps. Every rank has one."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any, NamedTuple, cast

import torch
from torch import Tensor
from torch.nn import functional

from xllm.backend import Graphs, Linear
from xllm.backend.active import Backend
from xllm.backend.discovery import Plugin
from xllm.config import EngineConfig
from xllm.engine.stats import DeviceStats
from xllm.models.checkpoint import Checkpoint
from xllm.models.model import Model
from xllm.models.rope import longest_context, usual_context
from xllm.worker.graph_runner import CaptureVerdict, GraphRunner
from xllm.worker.loader import Loader, Models, Ranks
from xllm.worker.model_runner import ModelRunner
from xllm.worker.stream import CheckedStream


class Worker(NamedTuple):
    """A backend with the models that are loaded on it, and their runners."""

    config: EngineConfig
    """With nothing left open."""
    backend: Backend
    stats: DeviceStats
    models: Models
    runners: list[ModelRunner]
    """The model's, and then the draft's if there is one."""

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
    """Load the models, allocate the KV cache, and make a runner for each model."""
    text = checkpoint.text_config
    config = config.resolved(
        context=longest_context(text),
        usual_context=usual_context(text),
        page_sizes=backend.capabilities.page_sizes,
        tokens_per_batch=backend.capabilities.tokens_per_batch,
    )
    models = Loader(config, backend, ranks).load(checkpoint)

    stats = DeviceStats()
    stream = CheckedStream(backend.stream, stats)
    graphs = _graphs(backend, ranks)
    sampler = backend.sampler(text.vocab_size)

    def allocate(model: Model) -> list[Any]:
        with stream.scope():
            return model.cache.allocate(models.pages + 1)  # with the scratch page

    def runner(model: Model, caches: list[Any]) -> ModelRunner:
        forward = GraphRunner(
            model=model,
            attentions=model.cache.attentions,
            caches=caches,
            graphs=graphs,
            stream=stream,
            device=backend.target.device,
            config=config,
            page_size=cast(int, config.block_size),
            stats=stats,
            capture_verdict=capture_verdict,
        )
        head: Linear = model.logits
        if model.vocab_size != text.vocab_size:
            head = partial(_resized, head, text.vocab_size)
        return ModelRunner(forward, head, sampler, stream, backend.capabilities.static_shapes)

    caches = allocate(models.main.model)
    runners = [runner(models.main.model, caches)]
    if models.draft:
        if config.draft_model:  # a quantized copy shares the model's instead
            caches = allocate(models.draft.model)
        runners.append(runner(models.draft.model, caches))
    return Worker(config, backend, stats, models, runners)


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
