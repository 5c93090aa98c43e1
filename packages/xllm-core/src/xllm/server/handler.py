"""One POST request from arrival to its log line, in any protocol, streamed or whole."""

import asyncio
import re
import time
import uuid
from abc import ABC, abstractmethod
from collections.abc import Callable
from concurrent.futures import Executor, Future
from contextlib import aclosing
from typing import Any, Generic, TypeVar

from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from xllm.console import log
from xllm.errors import GenerationError, RequestError
from xllm.llm import LLM
from xllm.outputs import Delta
from xllm.server import bodies
from xllm.server.errors import ApiError, Json, to_json
from xllm.server.hosting import HostedModel
from xllm.server.json_chunks import json_chunks
from xllm.server.protocols.base import REQUEST_ID, Body, ModelBody, Reply, Served
from xllm.server.refusals import error_facts, outcome_of
from xllm.server.service import Service
from xllm.server.writer import ResponseWriter

KEEP_ALIVE_SECONDS = 10.0
"""The longest that a stream stays silent."""

_SMALL_REPLY_VALUES = 2_000
"""A reply up to this size is built on the event loop, which is quicker than a thread."""
_VALUES_PER_CHOICE = 10

Model = TypeVar("Model", bound=ModelBody)
Result = TypeVar("Result")


class RequestHandler(Response, ABC, Generic[Model]):
    """Reads a request's body, admits it, runs `_answer`, and logs how it ended."""

    def __init__(self, service: Service, kind: type[Model], request: Request) -> None:
        super().__init__()
        self._service = service
        self._kind = kind
        self._request = request
        self._path: str = request.scope["path"]
        self._model: HostedModel | None = None
        self._arrived = time.perf_counter()

        offered_id = request.headers.get("x-request-id", "")
        self._id = offered_id if re.fullmatch(REQUEST_ID, offered_id) else uuid.uuid4().hex
        self._reservation = bodies.Reservation(service.body_memory)
        self._admitted = False
        self._thread_work: Future[Any] | None = None
        self._hang_up: asyncio.Future[Any] | None = None
        self._outcome = "aborted"
        self._error_facts: dict[str, object] = {}
        self._interruption: ApiError | None = None

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        self._writer = ResponseWriter(send)
        self._work = asyncio.create_task(self._run())
        self._service.interrupts.add(self._interrupt)
        try:
            while not self._work.done():
                await asyncio.wait([self._work], timeout=KEEP_ALIVE_SECONDS / 2)
                await self._keep_alive()
            if not self._work.cancelled():
                self._work.result()
            elif self._interruption:
                await self._fail(self._interruption)
        finally:
            self._finish()

    @abstractmethod
    async def _answer(self, body: Model, served: Served) -> None:
        """Send the reply to a valid body."""

    async def _keep_alive(self) -> None:
        """Called now and then until the request ends."""

    async def _run(self) -> None:
        try:
            await self._serve(await self._receive_body())
            assert self._hang_up
            if not self._hang_up.done():  # a write to a client that is gone raises nothing
                self._outcome = "ok"
        except ClientDisconnect:
            pass
        except ApiError as error:
            await self._fail(error)
        except RequestError as error:
            await self._fail(ApiError.refusing(error))
        except GenerationError as error:
            status = 503 if self._llm.failure() else 500
            await self._fail(ApiError(status, str(error)))
        except Exception:
            log.exception("request failed", id=self._id)
            await self._fail(ApiError(500, f"internal error in request {self._id}"))

    @property
    def _llm(self) -> LLM:
        assert self._model
        return self._model.llm

    async def _serve(self, body: Model) -> None:
        """The request waits here while its model is paused or being loaded."""
        models = self._service.models
        model = models.find(body.model)
        await models.enter(model, self._interrupt)
        self._model = model
        try:
            await self._answer(body, model.served(body.model, self._request.scope["tenant"]))
        finally:
            models.leave(model, self._interrupt)

    async def _receive_body(self) -> Model:
        """A request counts as concurrent once its body is here, so slow senders keep nobody out."""
        service = self._service
        service.check_capacity()
        document = await self._read()
        service.check_capacity()
        service.active_requests += 1
        self._admitted = True

        self._hang_up = asyncio.ensure_future(self._request.receive())
        work = self._work
        self._hang_up.add_done_callback(lambda _: work.cancel())
        return await self._parse(document)

    async def _read(self) -> Any:
        return await bodies.read_body(self._request, self._reservation)

    async def _parse(self, document: Any) -> Model:
        service = self._service
        if len(document) <= bodies.SMALL_BODY_BYTES:
            return bodies.parse_small_body(self._kind, document)
        parsed_size = await self._run_in(service.body_parser, bodies.check_structure, document)
        self._reservation.resize(parsed_size)
        return await self._run_in(
            service.body_parser, bodies.parse_large_body, self._kind, document
        )

    async def _run_in(self, executor: Executor, job: Callable[..., Result], *args: Any) -> Result:
        work = executor.submit(job, *args)
        self._thread_work = work
        try:
            return await asyncio.wrap_future(work)
        finally:
            if work.done() or work.cancel():
                self._thread_work = None
            del work  # an error's traceback would keep it, and so the body, in a cycle

    def _interrupt(self, error: ApiError) -> None:
        self._interruption = error
        self._work.cancel()

    async def _fail(self, error: ApiError) -> None:
        self._outcome = outcome_of(error)
        self._error_facts = error_facts(error)
        await self._send_error(error)

    async def _send_error(self, error: ApiError) -> None:
        if not self._writer.started:
            await self._writer.send_response(error.response(self._path, self._id_headers()))

    def _id_headers(self) -> dict[str, str]:
        return {"x-request-id": self._id, "request-id": self._id}

    def _finish(self) -> None:
        self._service.interrupts.discard(self._interrupt)
        if self._hang_up:
            self._hang_up.cancel()
        self._work.cancel()
        del self._work  # a cancelled task keeps its frames, and so the body, in a cycle with this

        if self._thread_work:  # a thread cannot be stopped, so the request counts until it ends
            loop = asyncio.get_running_loop()
            self._thread_work.add_done_callback(lambda _: self._release_from_thread(loop))
        else:
            self._release()

        seconds = time.perf_counter() - self._arrived
        facts = self._account(seconds)
        log.info(
            "request",
            id=self._id,
            route=self._path,
            outcome=self._outcome,
            **self._error_facts,
            **facts,
            seconds=round(seconds, 3),
        )

    def _release_from_thread(self, loop: asyncio.AbstractEventLoop) -> None:
        if not loop.is_closed():
            loop.call_soon_threadsafe(self._release)

    def _release(self) -> None:
        self._thread_work = None
        self._reservation.resize(0)
        if self._admitted:
            self._service.active_requests -= 1

    def _account(self, seconds: float) -> dict[str, object]:
        """Update the metrics. Returns more fields for the log line."""
        return {}


class TokenizerHandler(RequestHandler[Model]):
    """Answers a request that needs the tokenizer but not the engine."""

    def __init__(
        self,
        service: Service,
        kind: type[Model],
        request: Request,
        method: Callable[[Model, Served], Json],
    ) -> None:
        super().__init__(service, kind, request)
        self._method = method

    async def _answer(self, body: Model, served: Served) -> None:
        service = self._service
        reply = await self._run_in(service.threads, self._method, body, served)
        size = sum(len(value) for value in reply.values() if isinstance(value, list))
        chunks = await self._run_in(service.executor_for_reply(size), json_chunks, reply)
        await self._writer.send_json(chunks, self._id_headers())


class GenerationHandler(RequestHandler[Body]):
    """Answers a request that runs on the engine."""

    def __init__(self, service: Service, kind: type[Body], request: Request) -> None:
        super().__init__(service, kind, request)
        self._reply: Reply | None = None
        self._first_token_seconds: float | None = None
        self._last_token_times: dict[tuple[int, int], float] = {}
        """By the index of the prompt and of the choice."""

    async def _answer(self, body: Body, served: Served) -> None:
        service = self._service
        self._id = body.request_id or body.x_request_id or self._id
        if failure := self._llm.failure():
            raise ApiError(503, failure)

        if body.starts_quickly:
            reply = body.start(served, self._id)
        else:
            reply = await self._run_in(service.threads, body.start, served, self._id)
        self._reply = reply
        if body.stream:
            await self._writer.start_stream(self._id_headers())
        with body.taking_blame():
            await self._generate(reply)
        await self._send_ending(reply)

    async def _generate(self, reply: Reply) -> None:
        async with aclosing(self._llm.batch(reply.states).bursts()) as bursts:
            async for burst in bursts:
                for prompt_index, delta in burst:
                    self._time_token(prompt_index, delta.index)
                    if not self._writer.streaming:
                        list(reply.events(prompt_index, delta))
                    elif delta.logprobs is None:
                        self._writer.queue_events(reply.delta_frames(prompt_index, delta))
                    else:
                        await self._stream_logprobs(reply, prompt_index, delta)
                await self._writer.flush()

    async def _stream_logprobs(self, reply: Reply, prompt_index: int, delta: Delta) -> None:
        """Such a delta is mostly one event, but one that echoes a prompt can be thousands."""
        events = reply.events(prompt_index, delta)
        if delta.finish_reason and delta.logprobs:  # which the events may all repeat
            # Echoes take turns: several threads at this would keep the GIL from the engine.
            is_echo = reply.states[prompt_index].output.prompt_logprobs is not None
            executor = self._service.reply_builder if is_echo else self._service.threads
            frames = await self._run_in(executor, reply.frames, events)
            await self._writer.send_events(frames)
            return

        for index, event in enumerate(events):
            if index:
                await self._writer.flush()
                await asyncio.sleep(0)
            self._writer.queue_events(reply.frames([event]))

    def _time_token(self, prompt_index: int, choice_index: int) -> None:
        metrics = self._service.metrics
        now = time.perf_counter()
        if self._first_token_seconds is None:
            self._first_token_seconds = now - self._arrived
            metrics.first_token.observe(self._first_token_seconds)

        previous = self._last_token_times.get((prompt_index, choice_index))
        self._last_token_times[prompt_index, choice_index] = now
        if previous is not None:
            metrics.between_tokens.observe(now - previous)

    async def _send_ending(self, reply: Reply) -> None:
        """The last events of a stream, or else the whole reply."""
        size = _estimate_values(reply)
        is_small = size <= _SMALL_REPLY_VALUES
        service = self._service

        if self._writer.streaming:
            if is_small:
                frames = reply.last_frames()
            else:
                frames = await self._run_in(service.threads, reply.last_frames)
            await self._writer.end_stream(frames)
        else:
            if is_small:
                chunks = [to_json(reply.whole()).encode()]
            else:
                executor = service.executor_for_reply(size)
                chunks = await self._run_in(executor, lambda: json_chunks(reply.whole()))
            await self._writer.send_json(chunks, self._id_headers())

    async def _keep_alive(self) -> None:
        if self._work.done() or not self._reply:
            return
        if self._writer.silent_seconds >= KEEP_ALIVE_SECONDS / 2:
            await self._writer.send_events(self._reply.keep_alive)

    async def _send_error(self, error: ApiError) -> None:
        if self._reply and self._writer.streaming:
            event = self._reply.failure(error, self._path)
            await self._writer.end_stream(self._reply.frames([event]))
        else:
            await super()._send_error(error)

    def _account(self, seconds: float) -> dict[str, object]:
        metrics = self._service.metrics
        metrics.requests.labels(self._outcome).inc()
        if self._outcome == "ok":
            metrics.duration.observe(seconds)

        facts: dict[str, object] = {}
        if self._reply:
            usage = self._reply.usage
            metrics.count_tokens(usage)
            facts["prompt_tokens"] = usage.num_prompt_tokens
            facts["cached_tokens"] = usage.num_cached_tokens
            facts["generated_tokens"] = usage.num_generated_tokens
            self._reply = None  # a handler may outlive its request until the collector runs
        if self._first_token_seconds is not None:
            facts["first_token_seconds"] = round(self._first_token_seconds, 3)
        return facts


def _estimate_values(reply: Reply) -> int:
    """Roughly how many numbers and tokens the whole reply holds, at most."""
    values = 0
    for state in reply.states:
        params = state.request.params
        usage = state.output.usage
        tokens = usage.num_prompt_tokens * params.n + usage.num_generated_tokens
        alternatives = max(params.logprobs or 0, params.prompt_logprobs or 0)
        values += _VALUES_PER_CHOICE * params.n + tokens * (1 + alternatives)
        if state.pooled is not None:
            values += state.pooled.size
    return values
