"""Run the lines of a batch through the same protocols as HTTP requests."""

import asyncio
import json
from collections.abc import Iterator
from contextlib import aclosing

from pydantic import ValidationError

from xllm.console import progress_bar
from xllm.errors import ConfigError, GenerationError
from xllm.llm import LLM
from xllm.server.app import PROTOCOLS
from xllm.server.batch_files import Line, Results
from xllm.server.errors import ApiError, Json
from xllm.server.middleware import MAX_BODY_BYTES, check_nesting
from xllm.server.protocols.base import Served

_IN_FLIGHT = 256


async def run_batch(llm: LLM, lines: list[Line], results: Results) -> None:
    """Results are written as they finish. If the engine fails, what it left gets no record, and runs next time."""
    if others := results.models - {llm.name}:
        raise ConfigError(f"{results.path} holds results of {min(others)}; name another output")
    served = Served(llm.input_processor, llm.name)

    async def work(queue: Iterator[Line]) -> None:
        for line in queue:
            custom_id, url = None, ""
            try:
                entry = _parse(line.text)
                custom_id, url = entry["custom_id"], str(entry.get("url"))
                results.write(line, custom_id, 200, await _answer(llm, served, line.id, entry))
            except ApiError as error:
                results.write(line, custom_id, error.status, error.body(url))
            bar.advance(task)

    with progress_bar() as bar:
        task, queue = bar.add_task(f"Running {len(lines)} requests", total=len(lines)), iter(lines)
        await asyncio.gather(*(work(queue) for _ in range(_IN_FLIGHT)))


def _parse(text: str) -> Json:
    if "\0" in text or text.encode(errors="replace").decode() != text:
        raise ApiError(400, "not UTF-8 text; save the file as UTF-8")
    if len(raw := text.encode()) > MAX_BODY_BYTES:
        raise ApiError(413, f"longer than the limit of {MAX_BODY_BYTES} bytes")
    check_nesting(raw)
    try:
        entry = json.loads(raw)
    except ValueError as error:
        reason = (
            f"{error.msg} at column {error.colno}"
            if isinstance(error, json.JSONDecodeError)
            else error
        )
        raise ApiError(
            400, f"not valid JSON: {reason}; each request must be one object on one line"
        ) from None
    if not isinstance(entry, dict) or not isinstance(entry.get("custom_id"), str):
        raise ApiError(
            400,
            "custom_id: each line must be an object with this string, a url and a body",
            "custom_id",
        )
    return entry


async def _answer(llm: LLM, served: Served, request_id: str, entry: Json) -> Json:
    if str(entry.get("url")) not in PROTOCOLS:
        raise ApiError(400, f"url: must be one of {', '.join(PROTOCOLS)}", "url")
    if str(entry.get("method") or "POST").upper() != "POST":
        raise ApiError(400, "method: must be POST", "method")
    if not isinstance(entry.get("body"), dict):
        raise ApiError(400, "body: must be an object", "body")
    try:
        body = PROTOCOLS[entry["url"]].model_validate(entry["body"])
    except ValidationError as error:
        raise ApiError.invalid(error.errors()) from None
    if body.stream:
        raise ApiError(400, "stream: a batch cannot stream", "stream")
    reply = await asyncio.to_thread(body.start, served, request_id)
    try:
        async with aclosing(llm.batch(reply.states).__aiter__()) as deltas:
            async for place, delta in deltas:
                list(reply.events(place, delta))
    except GenerationError as error:
        if llm.failure():
            raise
        raise ApiError(500, str(error)) from None
    return reply.whole()
