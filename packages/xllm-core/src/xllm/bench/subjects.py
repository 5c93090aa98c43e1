"""What can be measured: a model in this process, or a server."""

import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, nullcontext
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol

from prometheus_client.parser import text_string_to_metric_families
from prometheus_client.samples import Sample

from xllm.bench.workload import Prompt
from xllm.config import dtype_name
from xllm.engine.stats import ModelSize
from xllm.errors import BackendError, XllmError
from xllm.frontend.text.conversation import ChatOptions
from xllm.params import SamplingParams
from xllm.remote import RemoteModel, ServerError

if TYPE_CHECKING:
    from xllm.llm import LLM

_LOOPBACK = ("127.0.0.1", "localhost", "::1")
_SAMPLING: dict[str, Any] = {"temperature": 1, "ignore_eos": True}


class Timing(NamedTuple):
    """One request's times, by `time.perf_counter`, and its token counts."""

    started: float
    arrivals: list[float]
    """When each piece of the reply came."""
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
    """What a benchmark sends its requests to, from several threads."""

    name: str

    def complete(self, prompt: Prompt, tokens: int) -> Timing:
        """Generate exactly so many tokens."""

    def memory_used(self) -> int | None:
        """Bytes of the device that are in use, by anyone."""

    def hardware(self) -> Hardware | None:
        """`None` if this process cannot time the device."""


class Local:
    """A model in this process."""

    def __init__(self, llm: "LLM") -> None:
        self._llm = llm
        self.name = llm.name

    def complete(self, prompt: Prompt, tokens: int) -> Timing:
        started = time.perf_counter()
        params = SamplingParams(max_tokens=tokens, **_SAMPLING)
        if isinstance(prompt, str):
            request = self._llm.input_processor.completion(prompt, params)
        else:
            request = self._llm.input_processor.chat(prompt, params, ChatOptions())
        arrivals = [time.perf_counter() for _ in self._llm.batch([request])]

        usage = request.output.usage
        return Timing(
            started=started,
            arrivals=arrivals,
            prompt_tokens=usage.num_prompt_tokens,
            cached_tokens=usage.num_cached_tokens,
            output_tokens=usage.num_generated_tokens,
        )

    def memory_used(self) -> int | None:
        memory = self._llm.stats().memory
        if memory.free is None or memory.total is None:
            return None
        return memory.total - memory.free

    def hardware(self) -> Hardware | None:
        try:
            backend = self._llm.backend
        except BackendError:  # it is in the engine's own process
            return None
        return Hardware(
            size=self._llm.model_size,
            device=str(backend.target.device),
            dtype=dtype_name(backend.target.activation_dtype),
            scope=backend.stream.scope,
        )


class Remote:
    """An OpenAI-compatible server. Only xllm's metrics tell its memory and its model's size."""

    def __init__(self, url: str, model: str | None, api_key: str | None) -> None:
        self._model = RemoteModel(url, model, api_key)
        self.name = self._model.name
        self._is_xllm = "xllm_model_body_parameters" in self._metrics()

    def complete(self, prompt: Prompt, tokens: int) -> Timing:
        arrivals = []
        usage: dict[str, Any] = {}
        started = time.perf_counter()
        for event in self._stream(prompt, tokens):
            usage = event.get("usage") or usage
            if event.get("choices"):
                arrivals.append(time.perf_counter())
        if not usage or not arrivals:
            raise XllmError(
                "a stream ended without text or without its usage, so tokens cannot be counted"
            )

        details = usage.get("prompt_tokens_details") or {}
        return Timing(
            started=started,
            arrivals=arrivals,
            prompt_tokens=usage["prompt_tokens"],
            cached_tokens=details.get("cached_tokens") or 0,
            output_tokens=usage["completion_tokens"],
        )

    def memory_used(self) -> int | None:
        metrics = self._metrics() if self._is_xllm else {}
        free = metrics.get("xllm_device_memory_free_bytes")
        total = metrics.get("xllm_device_memory_total_bytes")
        if free is None or total is None:
            return None
        return int(total.value - free.value)

    def hardware(self) -> Hardware | None:
        """Known if the server is xllm on this machine's CPU."""
        if not self._is_xllm or self._model.host not in _LOOPBACK:
            return None
        metrics = self._metrics()
        labels = metrics["xllm_device_info"].labels
        if labels["device"] != "cpu":
            return None

        size = ModelSize(
            body=int(metrics["xllm_model_body_parameters"].value),
            head=int(metrics["xllm_model_head_parameters"].value),
            bytes_per_parameter=metrics["xllm_model_bytes_per_parameter"].value,
        )
        return Hardware(size, labels["device"], labels["arithmetic"])

    def _stream(self, prompt: Prompt, tokens: int) -> Iterator[Any]:
        """The server-sent events of one request."""
        is_chat = not isinstance(prompt, str)
        path = "/v1/chat/completions" if is_chat else "/v1/completions"
        fields = {"messages" if is_chat else "prompt": prompt, "max_tokens": tokens, **_SAMPLING}
        return self._model.stream(path, fields)

    def _metrics(self) -> dict[str, Sample]:
        """The server's Prometheus samples by name, if it has any."""
        try:
            families = text_string_to_metric_families(self._model.get("/metrics").text)
            return {sample.name: sample for family in families for sample in family.samples}
        except (ServerError, ValueError):
            return {}
