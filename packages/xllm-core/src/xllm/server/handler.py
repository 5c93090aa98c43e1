"""One generation request from arrival to its log line, in any protocol, streamed or whole."""

import asyncio
import re
import time
import uuid
from concurrent.futures import ThreadPoolExecutor
from contextlib import aclosing

from starlette.datastructures import Headers
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from xllm.console import log
from xllm.errors import GenerationError
from xllm.llm import LLM
from xllm.server.errors import ApiError, json_response
from xllm.server.metrics import Metrics
from xllm.server.protocols.base import REQUEST_ID, Body, Reply, Served
from xllm.server.settings import ServerConfig

STALL_SECONDS = 60.0
"""A client that takes no data for this long counts as gone."""


class Service:
    """What the requests to one server share."""

    def __init__(self, llm: LLM, config: ServerConfig) -> None:
        self.llm, self.config, self.metrics = llm, config, Metrics(llm)
        self.served = Served(
            llm.input_processor, config.model_id or llm.name, strict=bool(config.model_id)
        )
        self.active = 0
        # Threads start on demand. With one for each request, a slow grammar holds up no other.
        self.threads = ThreadPoolExecutor(config.max_concurrent_requests or 1024, "xllm-intake")


class RequestHandler(Response):
    def __init__(self, service: Service, body: Body) -> None:
        super().__init__()
        self._service, self._request, self._arrived = service, body, time.perf_counter()
        self._reply: Reply | None = None
        self._first_token: float | None = None
        self._sending_since: float | None = None
        self._outcome = "aborted"

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        self._scope, self._receive, self._send = scope, receive, send
        offered = (
            self._request.request_id
            or self._request.x_request_id
            or Headers(scope=scope).get("x-request-id", "")
        )
        self._id = offered if re.fullmatch(REQUEST_ID, offered) else uuid.uuid4().hex
        self._tags = {"x-request-id": self._id, "request-id": self._id}
        service = self._service
        if service.active >= service.config.max_concurrent_requests > 0:
            await self._fail(
                ApiError(429, f"the server is at its limit of {service.active} concurrent requests")
            )
            self._account()
            return
        service.active += 1
        work, gone = asyncio.create_task(self._answer()), asyncio.ensure_future(receive())
        try:
            while not (work.done() or gone.done() or self._stalled()):
                await asyncio.wait(
                    [work, gone], timeout=STALL_SECONDS / 4, return_when=asyncio.FIRST_COMPLETED
                )
        finally:
            gone.cancel()
            work.cancel()
            service.active -= 1
            self._account()
        if work.done():
            work.result()

    async def _answer(self) -> None:
        service, loop = self._service, asyncio.get_running_loop()
        try:
            if failure := service.llm.failure():
                raise ApiError(503, failure)
            self._reply = await loop.run_in_executor(
                service.threads, self._request.start, service.served, self._id
            )
            await self._generate(self._reply)
        except ApiError as error:
            await self._fail(error)
        except GenerationError as error:
            await self._fail(ApiError(503 if service.llm.failure() else 500, str(error)))
        except Exception:
            log.exception("request failed", id=self._id)
            await self._fail(ApiError(500, f"internal error in request {self._id}"))

    async def _generate(self, reply: Reply) -> None:
        stream, metrics = self._request.stream, self._service.metrics
        if stream:
            headers = {
                "content-type": "text/event-stream",
                "cache-control": "no-cache",
                "x-accel-buffering": "no",
            }
            raw = Headers(headers | self._tags).raw
            await self._send({"type": "http.response.start", "status": 200, "headers": raw})
        latest: dict[tuple[int, int], float] = {}
        async with aclosing(self._service.llm.batch(reply.states).__aiter__()) as deltas:
            async for place, delta in deltas:
                now = time.perf_counter()
                if self._first_token is None:
                    self._first_token = now - self._arrived
                    metrics.first_token.observe(self._first_token)
                if previous := latest.get((place, delta.index)):
                    metrics.between_tokens.observe(now - previous)
                latest[place, delta.index] = now
                if (events := list(reply.events(place, delta))) and stream:
                    await self._write(reply.frames(events))
        if stream:
            await self._write(reply.last_frames(), more=False)
        else:
            await json_response(reply.whole(), headers=self._tags)(
                self._scope, self._receive, self._send
            )
        self._outcome = "ok"

    async def _fail(self, error: ApiError) -> None:
        path = self._scope["path"]
        self._outcome = (
            "failed" if error.status >= 500 else "rejected" if error.status == 429 else "invalid"
        )
        if self._reply and self._request.stream:
            await self._write(self._reply.frames([self._reply.failure(error, path)]), more=False)
        else:
            await error.response(path, self._tags)(self._scope, self._receive, self._send)

    async def _write(self, text: str, *, more: bool = True) -> None:
        self._sending_since = time.perf_counter()
        await self._send({"type": "http.response.body", "body": text.encode(), "more_body": more})
        self._sending_since = None

    def _stalled(self) -> bool:
        return (
            self._sending_since is not None
            and time.perf_counter() - self._sending_since > STALL_SECONDS
        )

    def _account(self) -> None:
        metrics, seconds = self._service.metrics, time.perf_counter() - self._arrived
        metrics.requests.labels(self._outcome).inc()
        if self._outcome == "ok":
            metrics.duration.observe(seconds)
        facts: dict[str, object] = {
            "id": self._id,
            "route": self._scope["path"],
            "outcome": self._outcome,
        }
        if self._reply:
            metrics.count_tokens(usage := self._reply.usage)
            facts["prompt_tokens"], facts["cached_tokens"] = (
                usage.num_prompt_tokens,
                usage.num_cached_tokens,
            )
            facts["generated_tokens"] = usage.num_generated_tokens
        if self._first_token is not None:
            facts["first_token_seconds"] = round(self._first_token, 3)
        log.info("request", **facts, seconds=round(seconds, 3))
