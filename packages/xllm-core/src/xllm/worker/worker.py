"""One device, loaded and ready to run steps. Every rank has one."""

from functools import partial
from typing import Any, NamedTuple, cast

import torch
from torch import Tensor
from torch.nn import functional

from xllm.backend import Linear
from xllm.backend.active import Backend
from xllm.backend.discovery import Plugin
from xllm.config import EngineConfig
from xllm.engine.stats import DeviceStats
from xllm.errors import BackendError
from xllm.models.checkpoint import Checkpoint
from xllm.models.rope import usual_context
from xllm.worker.graph_runner import GraphRunner
from xllm.worker.loader import Loader, Model, Models, Ranks
from xllm.worker.model_runner import ModelRunner
from xllm.worker.stream import CheckedStream


class Worker(NamedTuple):
    config: EngineConfig
    """With nothing left open."""
    backend: Backend
    stats: DeviceStats
    models: Models
    runners: list[ModelRunner]
    """The model's, and then the draft's if there is one."""


def start_backend(
    config: EngineConfig, checkpoint: Checkpoint, plugin: Plugin, index: int
) -> Backend:
    able = plugin.detection.capabilities
    if checkpoint.kind == "vlm" and able.static_shapes:
        raise BackendError(
            f"backend {plugin.name} cannot run images; --backend llm serves this model's text alone"
        )
    return Backend(
        plugin, index, config.dtype, checkpoint.dtype, config.tp_size if able.mesh else 1
    )


def load_worker(
    config: EngineConfig, checkpoint: Checkpoint, backend: Backend, ranks: Ranks | None = None
) -> Worker:
    text, able, stats = checkpoint.text_config, backend.capabilities, DeviceStats()
    config = config.resolved(
        context=text.max_position_embeddings,
        usual_context=usual_context(text),
        page_sizes=able.page_sizes,
        tokens_per_batch=able.tokens_per_batch,
    )
    models = main, draft, pages, rope_axes = Loader(config, backend, ranks).load(checkpoint)
    stream, graphs, sampler = (
        CheckedStream(backend.stream, stats),
        backend.graphs(),
        backend.sampler(text.vocab_size),
    )

    def runner(model: Model, caches: list[Any] | None) -> ModelRunner:
        decoder = model.decoder
        with stream.scope():
            caches = caches or decoder.attention.allocate(pages + 1)
        forward = GraphRunner(
            model=decoder,
            attention=decoder.attention,
            caches=caches,
            graphs=graphs,
            stream=stream,
            device=backend.target.device,
            activation_dtype=backend.target.activation_dtype,
            angles=partial(decoder.angles, rope_axes),
            config=config,
            page_size=cast(int, config.block_size),
            stats=stats,
        )
        same = decoder.design.config.vocab_size == text.vocab_size
        head = decoder.logits if same else partial(_resized, decoder.logits, text.vocab_size)
        return ModelRunner(forward, head, sampler, stream, able.static_shapes)

    runners = [runner(main, None)]
    if draft:
        runners.append(runner(draft, None if config.draft_model else runners[0].model.caches))
    return Worker(config, backend, stats, models, runners)


def _resized(head: Linear, size: int, hidden: Tensor) -> Tensor:
    """Models with one tokenizer may pad their tables differently."""
    logits = head(hidden)[:, :size]
    return functional.pad(logits, (0, size - logits.shape[1]), value=-torch.inf)
