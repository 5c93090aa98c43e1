"""What can be measured: a model in this process, or a server."""

import json
import time
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext, suppress
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol

import httpx
from prometheus_client.parser import text_string_to_metric_families
from prometheus_client.samples import Sample

from xllm.bench.workload import Prompt
from xllm.config import dtype_name
from xllm.engine.stats import ModelSize
from xllm.errors import XllmError, describe
from xllm.frontend.text.conversation import ChatOptions
from xllm.params import SamplingParams

if TYPE_CHECKING:
    from xllm.llm import LLM

_LOOPBACK = ("127.0.0.1", "localhost", "::1")


class Timing(NamedTuple):
    started: float
    arrivals: list[float]
    """Of each piece of the reply."""
    prompt_tokens: int
    cached_tokens: int
    output_tokens: int


class Hardware(NamedTuple):
    """A model on a device that this process can time."""

    size: ModelSize
    device: str
    dtype: str
    """Of the arithmetic."""
    scope: Callable[[], AbstractContextManager[object]] = nullcontext


class Subject(Protocol):
    name: str

    def complete(self, prompt: Prompt, tokens: int) -> Timing: ...

    def memory_used(self) -> int | None:
        """Bytes of the device that are in use, by anyone."""

    def hardware(self) -> Hardware | None: ...


class Local:
    def __init__(self, llm: "LLM") -> None:
        self._llm, self.name = llm, llm.name

    def complete(self, prompt: Prompt, tokens: int) -> Timing:
        started, params = (
            time.perf_counter(),
            SamplingParams(max_tokens=tokens, temperature=1, ignore_eos=True),
        )
        input_processor = self._llm.input_processor
        generation = (
            input_processor.completion(prompt, params)
            if isinstance(prompt, str)
            else input_processor.chat(prompt, params, ChatOptions())
        )
        arrivals = [time.perf_counter() for _ in self._llm.batch([generation])]
        usage = generation.output.usage
        return Timing(
            started,
            arrivals,
            usage.num_prompt_tokens,
            usage.num_cached_tokens,
            usage.num_generated_tokens,
        )

    def memory_used(self) -> int | None:
        memory = self._llm.backend.memory_info()
        return None if memory.free is None or memory.total is None else memory.total - memory.free

    def hardware(self) -> Hardware:
        target, scope = self._llm.backend.target, self._llm.backend.stream.scope
        return Hardware(
            self._llm.model_size, str(target.device), dtype_name(target.activation_dtype), scope
        )


class Remote:
    """Memory and the model's size are known only if the server is xllm, from its metrics."""

    def __init__(self, url: str, model: str | None, api_key: str | None) -> None:
        headers = {"Authorization": f"Bearer {api_key}"} if api_key else {}
        base, limits = url.rstrip("/").removesuffix("/v1"), httpx.Limits(max_connections=None)
        try:
            self._client = httpx.Client(base_url=base, headers=headers, timeout=3600, limits=limits)
            self.name = (
                model
                or self._client.get("/v1/models", timeout=30)
                .raise_for_status()
                .json()["data"][0]["id"]
            )
        except (httpx.HTTPError, httpx.InvalidURL, ValueError, LookupError) as error:
            raise XllmError(f"cannot list the models at {url}: {describe(error)}") from error
        self._is_xllm = "xllm_model_body_parameters" in self._metrics()

    def complete(self, prompt: Prompt, tokens: int) -> Timing:
        path, field = (
            ("/v1/completions", "prompt")
            if isinstance(prompt, str)
            else ("/v1/chat/completions", "messages")
        )
        body = {
            "model": self.name,
            field: prompt,
            "max_tokens": tokens,
            "temperature": 1,
            "ignore_eos": True,
        }
        body |= {"stream": True, "stream_options": {"include_usage": True}}
        started, arrivals, usage = time.perf_counter(), [], dict[str, Any]()
        try:
            with self._client.stream("POST", path, json=body) as response:
                if response.is_error:
                    raise XllmError(
                        f"the server answered {response.status_code}: {response.read()[:300]!r}"
                    )
                for line in response.iter_lines():
                    if line.startswith("data:") and "[DONE]" not in line[:12]:
                        event = json.loads(line[5:])
                        usage = event.get("usage") or usage
                        if event.get("choices"):
                            arrivals.append(time.perf_counter())
        except (httpx.HTTPError, ValueError) as error:
            raise XllmError(f"a request failed: {describe(error)}") from error
        if not usage or not arrivals:
            raise XllmError(
                "a stream ended without text or without its usage, so tokens cannot be counted"
            )
        cached = (usage.get("prompt_tokens_details") or {}).get("cached_tokens") or 0
        return Timing(started, arrivals, usage["prompt_tokens"], cached, usage["completion_tokens"])

    def memory_used(self) -> int | None:
        metrics = self._metrics() if self._is_xllm else {}
        free, total = (
            metrics.get(f"xllm_device_memory_{part}_bytes") for part in ("free", "total")
        )
        return None if free is None or total is None else int(total.value - free.value)

    def hardware(self) -> Hardware | None:
        if not self._is_xllm or self._client.base_url.host not in _LOOPBACK:
            return None
        metrics = self._metrics()
        body, head, width = (metrics[f"xllm_model_{name}"].value for name in _SIZE_METRICS)
        size = ModelSize(int(body), int(head), width)
        labels = metrics["xllm_device_info"].labels
        return (
            Hardware(size, labels["device"], labels["arithmetic"])
            if labels["device"] == "cpu"
            else None
        )

    def _metrics(self) -> dict[str, Sample]:
        with suppress(httpx.HTTPError, ValueError):
            text = self._client.get("/metrics", timeout=30).raise_for_status().text
            return {
                each.name: each
                for family in text_string_to_metric_families(text)
                for each in family.samples
            }
        return {}


_SIZE_METRICS = ("body_parameters", "head_parameters", "bytes_per_parameter")
