"""Request bodies: reading and parsing them within limits on their size, shape and memory."""

import json
import re
from typing import TypeVar

import numpy as np
from attrs import define
from pydantic import BaseModel, ValidationError
from starlette.requests import Request

from xllm.server.errors import ApiError

MAX_BODY_BYTES = 16 * 2**20
MAX_NESTING = 100
MAX_VALUES = 4_000_000
MAX_STRINGS_AND_CONTAINERS = 500_000
"""Strings, keys, objects and arrays together. They take more time and memory than numbers."""
MAX_MEMORY_BYTES = 512 * 2**20
"""For the bodies of all requests in flight, as received and then as parsed."""
SMALL_BODY_BYTES = 64 * 2**10
"""A body up to this size is parsed on the event loop, and never refused for lack of memory."""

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
    _check_size(int(request.headers.get("content-length", 0)))
    if not _JSON_CONTENT_TYPE.match(request.headers.get("content-type", "")):
        # A web page can post any other type to a server on loopback without asking first.
        raise _not_an_object()

    body = bytearray()
    async for chunk in request.stream():
        body += chunk
        _check_size(len(body))
        if len(body) > SMALL_BODY_BYTES:
            reservation.resize(len(body))
    return bytes(body)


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

    try:
        return kind.model_validate(value)
    except ValidationError as error:
        raise ApiError.invalid(error.errors()) from None


def _check_size(size: int) -> None:
    if size > MAX_BODY_BYTES:
        raise ApiError(413, f"the body is larger than the limit of {MAX_BODY_BYTES} bytes")


def _not_an_object() -> ApiError:
    return ApiError(400, "the body must be a JSON object, sent as Content-Type: application/json")


def _punctuation(document: bytes) -> bytes:
    """The brackets and commas that are outside strings, and each string's closing quote."""
    unescaped = document.replace(b"\\\\", b"").replace(b'\\"', b"")
    marks = np.frombuffer(unescaped.translate(None, _NOT_PUNCTUATION), np.uint8)
    in_string = np.logical_xor.accumulate(marks == ord('"'))
    return bytes(marks[~in_string])
