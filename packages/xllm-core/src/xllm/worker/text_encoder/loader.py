"""Loads a text encoder onto one device, and warms it up."""

from contextlib import nullcontext
from typing import NamedTuple, cast

import numpy as np

from xllm.backend import Code, Linear
from xllm.backend.active import Backend
from xllm.checkpoint.weights import DummyWeights, StoredWeights, Weights
from xllm.config import EngineConfig
from xllm.console import size
from xllm.engine.messages import Request
from xllm.engine.stats import DeviceStats, ModelSize
from xllm.errors import ConfigError, TooLittleMemoryError
from xllm.models.builder import Builder
from xllm.models.checkpoint import Checkpoint
from xllm.models.deferred import DeferringBuilder
from xllm.models.text_encoder import TextEncoder, classifier_head, dense_head
from xllm.params import SamplingParams
from xllm.waits import waiting_for
from xllm.worker.calibration import calibration_tokens
from xllm.worker.memory import has_room
from xllm.worker.selfcheck.run import SelfCheck
from xllm.worker.stream import CheckedStream
from xllm.worker.text_encoder.runner import LEAST_BUCKET, TextEncoderRunner
from xllm.worker.worker import warms_up

_CALIBRATION_TEXTS = 16
_CALIBRATION_LENGTH = 16
_FOR_GENERATING = {"draft_model": None, "speculative_algorithm": "auto", "kv_cache_dtype": "auto"}
"""The settings that mean nothing to an encoder, with the only values that it takes."""


class TextEncoderWorker(NamedTuple):
    """A backend with the text encoder that is loaded on it."""

    config: EngineConfig
    """With nothing left open."""
    backend: Backend
    stats: DeviceStats
    runner: TextEncoderRunner
    size: ModelSize
    bytes: int


def check_encoder_settings(config: EngineConfig) -> None:
    """Refuse what an encoder cannot do."""
    if config.tp_size > 1:
        raise ConfigError(
            f"{config.model} is a text encoder, which runs on one device; "
            "in place of tp_size or nnodes, start a server on each"
        )
    if config.enable_lora:
        raise ConfigError(
            f"{config.model} is a text encoder, which serves no adapters beside it; "
            "give one adapter as the model, and it is merged"
        )
    asked = [name for name, usual in _FOR_GENERATING.items() if getattr(config, name) != usual]
    if config.num_speculative_tokens:
        asked.append("num_speculative_tokens")
    if asked:
        raise ConfigError(
            f"{asked[0]} is for models that generate, and {config.model} is a text encoder"
        )


def load_text_encoder(
    config: EngineConfig, checkpoint: Checkpoint, backend: Backend
) -> TextEncoderWorker:
    config = _resolved(config, checkpoint, backend)
    weights = _weights(config, checkpoint, backend)
    text_config = checkpoint.text_config

    check = SelfCheck(backend, None) if config.enable_self_check else None
    with check.loading(text_config.hidden_size) if check else nullcontext(), weights.counting():
        runner = _build(config, checkpoint, backend, weights)

    graphs = backend.graphs()
    runner.graphs = graphs if getattr(graphs, "takes_encoders", False) else None
    _warm_up(runner, text_config.vocab_size, all_buckets=warms_up(config, backend))
    runner.stats.forget_steps()

    held_bytes = weights.loaded * weights.itemsize - weights.bytes_saved
    body = weights.loaded - text_config.vocab_size * text_config.hidden_size
    model_size = ModelSize(body, 0, held_bytes / weights.loaded)
    return TextEncoderWorker(config, backend, runner.stats, runner, model_size, held_bytes)


def _resolved(config: EngineConfig, checkpoint: Checkpoint, backend: Backend) -> EngineConfig:
    context = checkpoint.encoder_design.context
    return config.resolved(
        context=context,
        usual_context=min(checkpoint.text_settings.max_length or context, context),
        page_sizes=backend.capabilities.page_sizes,
        tokens_per_batch=backend.capabilities.tokens_per_batch,
    )


def _weights(config: EngineConfig, checkpoint: Checkpoint, backend: Backend) -> Weights:
    if config.load_format == "dummy":
        return DummyWeights(backend.target.dtype)

    weights = StoredWeights(checkpoint, backend.target.dtype)
    expected = weights.stored * (1 if config.quantization else weights.itemsize)
    memory = backend.memory_info()
    if memory.free is not None and not has_room(config, memory, expected - config.max_cache_size):
        raise TooLittleMemoryError(
            f"too little memory: the weights take {size(expected)}, more than "
            f"max_memory_utilization and memory_reserve allow of the {size(memory.free)} free"
        )
    return weights


@waiting_for("Loading weights")
def _build(
    config: EngineConfig, checkpoint: Checkpoint, backend: Backend, weights: Weights
) -> TextEncoderRunner:
    """On the host, a step of random tokens shows each matrix its inputs before it is quantized."""
    assert checkpoint.pooling
    quantization = cast(Code | None, config.quantization)
    calibrates = quantization and backend.capabilities.on_host
    build = (DeferringBuilder if calibrates else Builder)(backend, weights, quantization)

    stats = DeviceStats()
    runner = TextEncoderRunner(
        model=TextEncoder(checkpoint.encoder_design, build, cast(int, config.max_model_len)),
        modes=checkpoint.pooling.modes,
        head=_head(checkpoint, build),
        stream=CheckedStream(backend.stream, stats),
        device=backend.target.device,
        activation_dtype=backend.target.activation_dtype,
        static_shapes=backend.capabilities.static_shapes,
        config=config,
        stats=stats,
    )
    if calibrates:
        length = min(_CALIBRATION_LENGTH, runner.model.context)
        vocab_size = checkpoint.text_config.vocab_size
        runner(_random_texts(vocab_size, _CALIBRATION_TEXTS * length, length))
    return runner


def _head(checkpoint: Checkpoint, build: Builder) -> list[Linear]:
    assert checkpoint.pooling
    if checkpoint.labels:
        return classifier_head(checkpoint.encoder_design, build, len(checkpoint.labels.names))
    pooled_width = checkpoint.text_config.hidden_size * len(checkpoint.pooling.modes)
    return dense_head(checkpoint.pooling.dense, build, pooled_width)


@waiting_for("Warming up")
def _warm_up(runner: TextEncoderRunner, vocab_size: int, *, all_buckets: bool) -> None:
    """At least one step, which compiles the kernels, so that a backend which cannot run fails."""
    most_rows = cast(int, runner.config.max_tokens_per_batch) if all_buckets else 0
    rows = LEAST_BUCKET
    while rows == LEAST_BUCKET or rows < 2 * most_rows:
        runner(_random_texts(vocab_size, rows, runner.model.context))
        rows *= 2


def _random_texts(vocab_size: int, rows: int, longest: int) -> list[Request]:
    texts = np.split(calibration_tokens(vocab_size, rows), range(longest, rows, longest))
    params = SamplingParams(max_tokens=0)
    return [
        Request(
            id="",
            prompt=text.tolist(),
            params=params,
            seed=0,
            max_tokens=0,
            stop_tokens=frozenset(),
        )
        for text in texts
    ]
