"""Request bodies: reading and parsing them within limits on their size, shape and memory."""

import json
import re
from collections.abc import AsyncGenerator
from typing import Any, TypeVar

import numpy as np
from attrs import define
from pydantic import BaseModel, ValidationError
from starlette.formparsers import MultiPartException, MultiPartParser
from starlette.requests import Request

from xllm.server.errors import ApiError

MAX_BODY_BYTES = 16 * 2**20
MAX_FORM_BYTES = 100 * 2**20
"""Of a form, with its file."""
MAX_NESTING = 100
MAX_VALUES = 4_000_000
MAX_STRINGS_AND_CONTAINERS = 500_000
"""Strings, keys, objects and arrays together. They take more time and memory than numbers."""
MAX_MEMORY_BYTES = 512 * 2**20
"""For the bodies of all requests in flight, as received and then as parsed."""
SMALL_BODY_BYTES = 64 * 2**10
"""A body up to this size is parsed on the event loop, and never refused for lack of memory."""

_MOST_FORM_FIELDS = 64
_BYTES_PER_VALUE = 48
_BYTES_PER_STRING_OR_CONTAINER = 128
_NOT_PUNCTUATION = bytes(set(range(256)) - set(b'[]{}",'))
_DEPTH_STEPS = bytes.maketrans(b"[{]}", b"\x01\x01\xff\xff")
_JSON_CONTENT_TYPE = re.compile(r"application/([^;]*\+)?json\s*(;|$)", re.IGNORECASE)

_QUICK_DECODER = json.JSONDecoder()
# The decoder is one C call, which holds the GIL to its end unless it calls back into Python.
_YIELDING_DECODER = json.JSONDecoder(
    parse_int=lambda digits: int(digits), parse_float=lambda digits: float(digits)
)

Model = TypeVar("Model", bound=BaseModel)


@define
class BodyMemory:
    """The memory that the bodies of a server's requests hold. Used on the event loop only."""

    used: int = 0


@define
class Reservation:
    """One request's part of a `BodyMemory`."""

    _memory: BodyMemory
    _size: int = 0

    def resize(self, size: int) -> None:
        growth = size - self._size
        if growth > 0 and self._memory.used + growth > MAX_MEMORY_BYTES:
            raise ApiError(
                429, f"the server is at its limit of {MAX_MEMORY_BYTES} bytes for request bodies"
            )
        self._memory.used += growth
        self._size = size


async def read_body(request: Request, reservation: Reservation) -> bytes:
    """Raises `ClientDisconnect` if the client hangs up first."""
    _check_size(int(request.headers.get("content-length", 0)), MAX_BODY_BYTES)
    if not _JSON_CONTENT_TYPE.match(request.headers.get("content-type", "")):
        # A web page can post any other type to a server on loopback without asking first.
        raise _not_an_object()

    body = bytearray()
    async for chunk in _chunks(request, reservation, MAX_BODY_BYTES):
        body += chunk
    return bytes(body)


async def read_form(request: Request, reservation: Reservation) -> dict[str, Any]:
    """The fields of a form with one file, which is given as bytes. A `name[]` is a list."""
    headers = request.headers
    _check_size(int(headers.get("content-length", 0)), MAX_FORM_BYTES)
    if not headers.get("content-type", "").lower().startswith("multipart/form-data"):
        raise ApiError(400, "the body must be a form, sent as multipart/form-data")
    has_key = "authorization" in headers or "x-api-key" in headers
    if headers.get("sec-fetch-site") == "cross-site" and not has_key:
        # Any web page can post a form to a server on loopback, but not with these headers.
        raise ApiError(403, "a form from another site's page needs an Authorization header")

    chunks = _chunks(request, reservation, MAX_FORM_BYTES)
    parser = MultiPartParser(headers, chunks, max_files=1, max_fields=_MOST_FORM_FIELDS)
    parser.spool_max_size = MAX_FORM_BYTES  # so that no recording reaches the disk
    try:
        form = await parser.parse()
    except MultiPartException as error:
        raise ApiError(400, f"the body is not a valid form: {error.message}") from None

    fields: dict[str, Any] = {}
    for name, value in form.multi_items():
        if not isinstance(value, str):
            with value.file as file:
                fields[name] = file.read()
        elif name.endswith("[]"):
            fields[name.removesuffix("[]")] = form.getlist(name)
        elif value:
            fields[name] = value
    return fields


async def _chunks(
    request: Request, reservation: Reservation, limit: int
) -> AsyncGenerator[bytes, None]:
    size = 0
    async for chunk in request.stream():
        size += len(chunk)
        _check_size(size, limit)
        if size > SMALL_BODY_BYTES:
            reservation.resize(size)
        yield chunk


def check_structure(document: bytes) -> int:
    """Refuse JSON that would be slow to parse, without parsing it.

    Returns an estimate of the bytes that it takes once parsed.
    """
    punctuation = _punctuation(document)
    containers = punctuation.count(b"[") + punctuation.count(b"{")
    strings = punctuation.count(b'"')
    values = punctuation.count(b",") + 1

    # Brackets past these close more than was opened, and the parser stops there.
    steps = punctuation.translate(_DEPTH_STEPS, b'",')[: 2 * MAX_STRINGS_AND_CONTAINERS]
    depths = np.frombuffer(steps, np.int8).cumsum(dtype=np.int32)
    if depths.max(initial=0) > MAX_NESTING:
        raise ApiError(400, f"the body nests deeper than the limit of {MAX_NESTING} levels")
    if values > MAX_VALUES:
        raise ApiError(400, f"the body has {values} values; the limit is {MAX_VALUES}")
    if strings + containers > MAX_STRINGS_AND_CONTAINERS:
        raise ApiError(
            400,
            f"the body has {strings + containers} strings, objects and arrays; "
            f"the limit is {MAX_STRINGS_AND_CONTAINERS}",
        )

    # One wide character makes Python store its whole string with four bytes to a character.
    bytes_per_character = 1 if document.isascii() and b"\\u" not in document else 4
    return (
        len(document) * bytes_per_character
        + values * _BYTES_PER_VALUE
        + (strings + containers) * _BYTES_PER_STRING_OR_CONTAINER
    )


def parse_small_body(kind: type[Model], document: bytes) -> Model:
    """Of the limits on structure, a small body can pass only the one on nesting."""
    if document.count(b"[") + document.count(b"{") > MAX_NESTING:
        check_structure(document)
    return _parse(kind, document, _QUICK_DECODER)


def parse_large_body(kind: type[Model], document: bytes) -> Model:
    """For a document that has passed `check_structure`. Other threads run meanwhile."""
    return _parse(kind, document, _YIELDING_DECODER)


def _parse(kind: type[Model], document: bytes, decoder: json.JSONDecoder) -> Model:
    try:
        value = decoder.decode(document.decode("utf-8-sig"))
    except UnicodeDecodeError as error:
        raise ApiError(400, f"the body is not valid UTF-8, at byte {error.start}") from None
    except ValueError as error:
        raise ApiError(400, f"the body is not valid JSON: {error}") from None
    if not isinstance(value, dict):
        raise _not_an_object()
    return validate(kind, value)


def validate(kind: type[Model], value: dict[str, Any]) -> Model:
    try:
        return kind.model_validate(value)
    except ValidationError as error:
        raise ApiError.invalid(error.errors()) from None


def _check_size(size: int, limit: int) -> None:
    if size > limit:
        raise ApiError(413, f"the body is larger than the limit of {limit} bytes")


def _not_an_object() -> ApiError:
    return ApiError(400, "the body must be a JSON object, sent as Content-Type: application/json")


def _punctuation(document: bytes) -> bytes:
    """The brackets and commas that are outside strings, and each string's closing quote."""
    unescaped = document.replace(b"\\\\", b"").replace(b'\\"', b"")
    marks = np.frombuffer(unescaped.translate(None, _NOT_PUNCTUATION), np.uint8)
    in_string = np.logical_xor.accumulate(marks == ord('"'))
    return bytes(marks[~in_string])
