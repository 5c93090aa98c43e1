"""Run the lines of a batch through the same protocols as HTTP requests."""

import asyncio
from contextlib import aclosing

from pydantic import ValidationError

from xllm.console import log, progress_bar
from xllm.errors import GenerationError, RequestError, describe
from xllm.llm import LLM
from xllm.server.app import PROTOCOLS
from xllm.server.batch.input_file import Line, parse_line
from xllm.server.batch.output_file import OutputFile
from xllm.server.errors import ApiError, Json
from xllm.server.protocols.base import Body, Served

_IN_FLIGHT = 256


async def run_batch(llm: LLM, lines: list[Line], output: OutputFile) -> None:
    """Write each line's result or error as it comes.

    Only a failure of the engine or of the output ends the run. What is left then gets no record.
    """
    served = Served(llm.input_processor, llm.name)
    queue = iter(lines)

    async def work() -> None:
        for line in queue:
            await _run_line(llm, served, line, output)
            bar.advance(task)

    with progress_bar() as bar:
        task = bar.add_task(f"Running {len(lines)} requests", total=len(lines))
        await asyncio.gather(*(work() for _ in range(_IN_FLIGHT)))


async def _run_line(llm: LLM, served: Served, line: Line, output: OutputFile) -> None:
    url = ""
    try:
        entry = parse_line(line.text)
        url = str(entry.get("url"))
        body = _body_of(url, entry)
        with body.taking_blame():
            reply = await _answer(llm, served, line.id, body)
    except Exception as error:
        if isinstance(error, GenerationError) and llm.failure():
            raise
        failure = _as_api_error(line, error)
    else:
        try:
            output.write(line, 200, reply)
            return
        except ValueError as error:
            failure = _as_api_error(line, error)
    output.write(line, failure.status, failure.body(url))


def _body_of(url: str, entry: Json) -> Body:
    if url not in PROTOCOLS:
        raise RequestError("url", f"must be one of {', '.join(PROTOCOLS)}")
    if str(entry.get("method") or "POST").upper() != "POST":
        raise RequestError("method", "must be POST")
    if not isinstance(entry.get("body"), dict):
        raise RequestError("body", "must be an object")

    body = PROTOCOLS[url].model_validate(entry["body"])
    if body.stream:
        raise RequestError("stream", "a batch cannot stream")
    return body


async def _answer(llm: LLM, served: Served, request_id: str, body: Body) -> Json:
    reply = await asyncio.to_thread(body.start, served, request_id)
    async with aclosing(aiter(llm.batch(reply.states))) as deltas:
        async for prompt_index, delta in deltas:
            list(reply.events(prompt_index, delta))  # the whole reply is their sum
    return reply.whole()


def _as_api_error(line: Line, error: Exception) -> ApiError:
    if isinstance(error, ApiError):
        return error
    if isinstance(error, RequestError):
        return ApiError.refusing(error)
    if isinstance(error, ValidationError):
        return ApiError.invalid(error.errors())
    if isinstance(error, GenerationError):
        return ApiError(500, str(error))
    log.error("request failed", line=line.number, exc_info=error)
    return ApiError(500, f"internal error: {describe(error)}")
