"""Prometheus metrics: those of requests are kept here, and the engine's are read when scraped."""

from collections.abc import Iterator

from prometheus_client import CollectorRegistry, Counter, Histogram, ProcessCollector
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, InfoMetricFamily, Metric
from prometheus_client.registry import Collector

from xllm.config import dtype_name
from xllm.llm import LLM
from xllm.outputs import Usage

OUTCOMES = ("ok", "invalid", "rejected", "aborted", "failed")

_SECONDS = [step * 10.0**power for power in range(-3, 3) for step in (1, 2.5, 5)]
_TOKENS = [step * 10**power for power in range(6) for step in (1, 2, 5)]


class Metrics:
    def __init__(self, llm: LLM) -> None:
        self.registry = registry = CollectorRegistry()
        registry.register(_EngineCollector(llm))
        ProcessCollector(registry=registry)
        self.requests = Counter(
            "xllm_requests", "Generation requests that have ended", ["outcome"], registry=registry
        )
        for outcome in OUTCOMES:
            self.requests.labels(outcome)

        def histogram(name: str, doc: str) -> Histogram:
            buckets = _SECONDS if name.endswith("seconds") else _TOKENS
            return Histogram(f"xllm_{name}", doc, buckets=buckets, registry=registry)

        self.first_token = histogram(
            "time_to_first_token_seconds", "From a request's arrival to its first token"
        )
        self.between_tokens = histogram(
            "time_between_tokens_seconds", "Between two tokens of one choice"
        )
        self.duration = histogram(
            "request_duration_seconds", "From arrival to the end, of requests that succeed"
        )
        self._prompt = histogram("request_prompt_tokens", "Prompt tokens of each admitted request")
        self._generated = histogram(
            "request_generated_tokens", "Tokens generated for each admitted request"
        )
        self._hits = Counter(
            "xllm_prefix_cache_hit_tokens", "Prompt tokens from the prefix cache", registry=registry
        )

    def count_tokens(self, usage: Usage) -> None:
        self._prompt.observe(usage.num_prompt_tokens)
        self._generated.observe(usage.num_generated_tokens)
        self._hits.inc(usage.num_cached_tokens)


class _EngineCollector(Collector):
    def __init__(self, llm: LLM) -> None:
        self._llm = llm

    def collect(self) -> Iterator[Metric]:
        stats, memory = self._llm.stats(), self._llm.backend.memory_info()
        device, size, target = stats.device, self._llm.model_size, self._llm.backend.target
        where = {"backend": self._llm.backend.name, "device": str(target.device)}
        yield InfoMetricFamily(
            "xllm_device",
            "Where the model runs",
            {**where, "arithmetic": dtype_name(target.activation_dtype)},
        )
        for name, doc, level in [
            ("running_sequences", "Sequences that hold KV pages", stats.running),
            ("waiting_sequences", "Sequences in the queue", stats.waiting),
            (
                "preempted_sequences",
                "Of those in the queue, the ones that were running before",
                stats.preempted,
            ),
            ("kv_pages_used", "KV pages that sequences hold", stats.used_pages),
            ("kv_pages", "KV pages in all", stats.total_pages),
            (
                "kv_usage_ratio",
                "The share of KV pages that sequences hold",
                stats.used_pages / stats.total_pages,
            ),
            ("device_memory_free_bytes", "Free memory of the device", memory.free),
            ("device_memory_total_bytes", "All memory of the device", memory.total),
            ("model_body_parameters", "Parameters that every token goes through", size.body),
            ("model_head_parameters", "Parameters that only sampled tokens go through", size.head),
            (
                "model_bytes_per_parameter",
                "Bytes in which a parameter is stored",
                size.bytes_per_parameter,
            ),
        ]:
            if level is not None:
                yield GaugeMetricFamily(f"xllm_{name}", doc, level)
        for name, doc, count in [
            ("preemptions", "Times that a sequence lost its pages", stats.preemptions),
            ("graph_captures", "Graphs captured", device.graph_captures),
            ("graph_replays", "Steps that ran as a graph", device.graph_replays),
            (
                "stream_wait_seconds",
                "Time spent waiting for the device",
                device.stream_wait_seconds,
            ),
            ("stream_errors", "Errors that the device reported", device.stream_errors),
        ]:
            yield CounterMetricFamily(f"xllm_{name}", doc, count)
        for name, doc, label, counts in [
            ("eager_steps", "Steps that ran without a graph", "reason", device.eager_steps),
            (
                "speculative_draft_tokens",
                "Tokens that were guessed",
                "proposer",
                device.draft_tokens,
            ),
            (
                "speculative_accepted_tokens",
                "Guesses that stood",
                "proposer",
                device.accepted_tokens,
            ),
            ("backend_events", "What the backend counts itself", "event", stats.backend),
        ]:
            family = CounterMetricFamily(f"xllm_{name}", doc, labels=[label])
            for value, count in counts.items():
                family.add_metric([value], count)
            yield family
