"""Prometheus metrics: those of requests are kept here, and the engine's are read when scraped."""

import math
from bisect import bisect_left
from collections.abc import Callable, Iterator, Mapping, Sequence
from itertools import accumulate

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector
from prometheus_client.core import (
    CounterMetricFamily,
    GaugeMetricFamily,
    HistogramMetricFamily,
    InfoMetricFamily,
    Metric,
)
from prometheus_client.registry import Collector
from prometheus_client.utils import floatToGoString

from xllm.backend import MemoryInfo
from xllm.engine.protocol import EngineInfo
from xllm.engine.stats import DeviceStats, EngineStats, ModelSize
from xllm.errors import GenerationError
from xllm.llm import LLM
from xllm.outputs import Usage
from xllm.server.hosting import HostedModel

OUTCOMES = ("ok", "invalid", "rejected", "aborted", "failed")

_SECONDS = [step * 10.0**power for power in range(-3, 3) for step in (1, 2.5, 5)]
_TOKENS = [step * 10**power for power in range(6) for step in (1, 2, 5)]


class Metrics:
    """The metrics of one server, in a registry of their own."""

    def __init__(
        self, models: Sequence[HostedModel], count_active_requests: Callable[[], int]
    ) -> None:
        self.registry = CollectorRegistry()
        self.registry.register(_EngineCollector(models))
        ProcessCollector(registry=self.registry)

        active = Gauge("xllm_active_requests", "Concurrent requests", registry=self.registry)
        active.set_function(count_active_requests)
        self.requests = self._counter("requests", "Generation requests that have ended", "outcome")
        for outcome in OUTCOMES:
            self.requests.labels(outcome)

        self.first_token = self._histogram(
            "time_to_first_token_seconds", "From a request's arrival to its first token", _SECONDS
        )
        self.between_tokens = _TokenHistogram(
            "xllm_time_between_tokens_seconds", "Between two tokens of one choice", _SECONDS
        )
        self.registry.register(self.between_tokens)
        self.duration = self._histogram(
            "request_duration_seconds", "From arrival to the end, of successful requests", _SECONDS
        )

        self._prompt_tokens = self._histogram(
            "request_prompt_tokens", "Prompt tokens of each admitted request", _TOKENS
        )
        self._generated_tokens = self._histogram(
            "request_generated_tokens", "Tokens generated for each admitted request", _TOKENS
        )
        self._cached_tokens = self._counter(
            "prefix_cache_hit_tokens", "Prompt tokens from the prefix cache"
        )

    def count_tokens(self, usage: Usage) -> None:
        self._prompt_tokens.observe(usage.num_prompt_tokens)
        self._generated_tokens.observe(usage.num_generated_tokens)
        self._cached_tokens.inc(usage.num_cached_tokens)

    def _counter(self, name: str, doc: str, *labels: str) -> Counter:
        return Counter(f"xllm_{name}", doc, labels, registry=self.registry)

    def _histogram(self, name: str, doc: str, buckets: Sequence[float]) -> Histogram:
        return Histogram(f"xllm_{name}", doc, buckets=buckets, registry=self.registry)


class _TokenHistogram(Collector):
    """A histogram that is cheap enough for every token: one thread observes, and takes no lock."""

    def __init__(self, name: str, doc: str, bounds: Sequence[float]) -> None:
        self._name = name
        self._doc = doc
        self._bounds = [*bounds, math.inf]
        self._counts = [0] * len(self._bounds)
        self._sum = 0.0

    def observe(self, value: float) -> None:
        self._counts[bisect_left(self._bounds, value)] += 1
        self._sum += value

    def collect(self) -> Iterator[Metric]:
        labels = map(floatToGoString, self._bounds)
        buckets = list(zip(labels, accumulate(self._counts), strict=True))
        yield HistogramMetricFamily(self._name, self._doc, buckets, self._sum)


class _EngineCollector(Collector):
    """Reads the engines' counts at each scrape. With several, each sample names its model."""

    def __init__(self, models: Sequence[HostedModel]) -> None:
        self._models = models

    def collect(self) -> Iterator[Metric]:
        families: dict[str, Metric] = {}
        for model in self._models:
            label = {"model": model.name} if len(self._models) > 1 else {}
            for own in _engine_metrics(model.llm):
                family = families.setdefault(
                    own.name, Metric(own.name, own.documentation, own.type)
                )
                for sample in own.samples:
                    family.add_sample(sample.name, sample.labels | label, sample.value)
        yield from families.values()


def _engine_metrics(llm: LLM) -> Iterator[Metric]:
    yield _gauge("model_loaded", "0 while the model is asleep or unloaded", not llm.is_sleeping)
    try:
        engine = llm.engine
    except GenerationError:
        return

    stats = engine.stats()
    yield from _device_metrics(engine.info, stats.memory)
    yield from _model_metrics(engine.info.model_size)
    yield from _scheduler_metrics(stats)
    yield from _step_metrics(stats.device)
    yield _counters("backend_events", "What the backend counts itself", "event", stats.backend)


def _device_metrics(info: EngineInfo, memory: MemoryInfo) -> Iterator[Metric]:
    labels = {"backend": info.backend, "device": info.device, "arithmetic": info.activation_dtype}
    yield InfoMetricFamily("xllm_device", "Where the model runs", labels)

    if memory.free is not None:
        yield _gauge("device_memory_free_bytes", "Free memory of the device", memory.free)
    if memory.total is not None:
        yield _gauge("device_memory_total_bytes", "All memory of the device", memory.total)


def _model_metrics(size: ModelSize) -> Iterator[Metric]:
    yield _gauge("model_body_parameters", "Parameters that every token goes through", size.body)
    yield _gauge("model_head_parameters", "Parameters that only sampled tokens use", size.head)
    yield _gauge(
        "model_bytes_per_parameter",
        "Bytes per parameter that a token reads",
        size.bytes_per_parameter,
    )


def _scheduler_metrics(stats: EngineStats) -> Iterator[Metric]:
    yield _gauge("running_sequences", "Sequences that hold KV pages", stats.running)
    yield _gauge("waiting_sequences", "Sequences in the queue", stats.waiting)
    yield _gauge("preempted_sequences", "Waiting sequences that ran before", stats.preempted)
    yield _counter("preemptions", "Times that a sequence lost its pages", stats.preemptions)

    usage = stats.used_pages / max(stats.total_pages, 1)
    yield _gauge("kv_pages_used", "KV pages that sequences hold", stats.used_pages)
    yield _gauge("kv_pages", "KV pages in all", stats.total_pages)
    yield _gauge("kv_usage_ratio", "The share of KV pages that sequences hold", usage)


def _step_metrics(stats: DeviceStats) -> Iterator[Metric]:
    yield _counter("graph_captures", "Graphs captured", stats.graph_captures)
    yield _counter("graph_replays", "Steps that ran as a graph", stats.graph_replays)
    yield _counters("eager_steps", "Steps that ran without a graph", "reason", stats.eager_steps)

    yield _counter("stream_wait_seconds", "Time waiting for the device", stats.stream_wait_seconds)
    yield _counter("stream_errors", "Errors that the device reported", stats.stream_errors)

    yield _gauge("speculative_draft_building", "1 until the draft is ready", stats.building_draft)
    yield _counters("speculative_draft_tokens", "Draft tokens", "proposer", stats.draft_tokens)
    yield _counters(
        "speculative_accepted_tokens", "Accepted draft tokens", "proposer", stats.accepted_tokens
    )


def _gauge(name: str, doc: str, value: float) -> Metric:
    return GaugeMetricFamily(f"xllm_{name}", doc, value)


def _counter(name: str, doc: str, value: float) -> Metric:
    return CounterMetricFamily(f"xllm_{name}", doc, value)


def _counters(name: str, doc: str, label: str, counts: Mapping[str, float]) -> Metric:
    family = CounterMetricFamily(f"xllm_{name}", doc, labels=[label])
    for value, count in counts.items():
        family.add_metric([value], count)
    return family
