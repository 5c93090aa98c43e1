"""What the requests to one server share: the models, the metrics, threads and limits."""

import time
from collections.abc import Callable
from concurrent.futures import Executor, Future, ThreadPoolExecutor
from typing import Any, TypeVar

from xllm.server.bodies import BodyMemory
from xllm.server.errors import ApiError
from xllm.server.hosting import HostedModels, Interrupt
from xllm.server.metrics import Metrics
from xllm.server.settings import ServerConfig

Result = TypeVar("Result")

_HUGE_REPLY_VALUES = 200_000
_LONG_JOB_SECONDS = 0.02
_MAX_REST_SECONDS = 0.5


class Service:
    """The state of a server, apart from its connections. Used on the event loop only."""

    def __init__(self, models: HostedModels, config: ServerConfig) -> None:
        self.models = models
        self.config = config
        self.metrics = Metrics(models.all, lambda: self.active_requests)

        self.active_requests = 0
        self.body_memory = BodyMemory()
        self.interrupts: set[Interrupt] = set()
        """For each request in flight, the function that makes it fail."""

        # Threads start on demand. With one for each request, a slow grammar holds up no other.
        self.threads = ThreadPoolExecutor(config.max_concurrent_requests or 1024, "xllm-request")
        self.body_parser = PacedExecutor("xllm-parser")
        self.reply_builder = PacedExecutor("xllm-replies")

    def check_capacity(self) -> None:
        limit = self.config.max_concurrent_requests
        if limit and self.active_requests >= limit:
            raise ApiError(429, f"the server is at its limit of {limit} concurrent requests")

    def executor_for_reply(self, values: int) -> Executor:
        """Huge replies are built one at a time."""
        return self.reply_builder if values > _HUGE_REPLY_VALUES else self.threads

    def fail_requests(self, error: ApiError) -> None:
        for interrupt in self.interrupts:
            interrupt(error)


class PacedExecutor(Executor):
    """One thread for jobs that hold the GIL and much memory.

    After a long job it rests for as long again, so that a queue of them leaves the engine and the
    event loop time to run.
    """

    def __init__(self, name: str) -> None:
        self._thread = ThreadPoolExecutor(1, name)
        self._rested_at = 0.0

    def submit(self, job: Callable[..., Result], /, *args: Any, **kwargs: Any) -> Future[Result]:
        return self._thread.submit(self._run, lambda: job(*args, **kwargs))

    def _run(self, job: Callable[[], Result]) -> Result:
        time.sleep(max(self._rested_at - time.monotonic(), 0))
        started = time.thread_time()
        try:
            return job()
        finally:
            seconds = time.thread_time() - started
            if seconds > _LONG_JOB_SECONDS:
                self._rested_at = time.monotonic() + min(seconds, _MAX_REST_SECONDS)
