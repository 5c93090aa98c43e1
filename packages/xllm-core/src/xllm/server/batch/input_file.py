"""The input of a batch: one request to a line, in OpenAI's batch format."""

import hashlib
import json
from collections import Counter
from pathlib import Path
from typing import NamedTuple

from xllm.errors import ConfigError
from xllm.server.bodies import MAX_BODY_BYTES, check_structure
from xllm.server.errors import ApiError, Json

ID_PREFIX = "batch_req_"

_UTF16_MARKS = (b"\xff\xfe", b"\xfe\xff")


class Line(NamedTuple):
    """A line of the input that is not blank. It need not be a valid request."""

    id: str
    """Stands for the line's text, not its place, so other lines may be edited between runs."""
    number: int
    text: str
    custom_id: str | None
    """`None` if the line cannot be parsed."""


def read_lines(path: Path) -> list[Line]:
    """The lines of a batch. A file that is no batch at all is refused as a whole."""
    lines = []
    copies = Counter[str]()
    # Bytes that are not UTF-8 become lone surrogates, which spoil their own line only.
    with path.open(encoding="utf-8-sig", errors="surrogateescape") as file:
        for number, raw in enumerate(file, 1):
            if text := raw.strip():
                digest = hashlib.sha256(_stored_bytes(text)).hexdigest()[:32]
                copies[digest] += 1
                line_id = f"{ID_PREFIX}{digest}_{copies[digest]}"
                lines.append(Line(line_id, number, text, _custom_id(text)))

    _check_file(path, lines)
    return lines


def parse_line(text: str) -> Json:
    """The line's object, which has a `custom_id`. Raises `ApiError` for anything else."""
    raw = text.encode(errors="replace")
    if b"\0" in raw or raw.decode() != text:
        raise ApiError(400, "not UTF-8 text; save the file as UTF-8")
    if len(raw) > MAX_BODY_BYTES:
        raise ApiError(413, f"longer than the limit of {MAX_BODY_BYTES} bytes")
    check_structure(raw)

    try:
        entry = json.loads(raw)
    except json.JSONDecodeError as error:
        raise _not_json(f"{error.msg} at column {error.colno}") from None
    except ValueError as error:
        raise _not_json(str(error)) from None

    if not isinstance(entry, dict) or not isinstance(entry.get("custom_id"), str):
        problem = "each line must be an object with this string, a url and a body"
        raise ApiError(400, f"custom_id: {problem}", "custom_id")
    return entry


def _not_json(reason: str) -> ApiError:
    return ApiError(400, f"not valid JSON: {reason}; each request must be one object on one line")


def _stored_bytes(text: str) -> bytes:
    return text.encode(errors="surrogateescape")


def _custom_id(text: str) -> str | None:
    try:
        return str(parse_line(text)["custom_id"])
    except ApiError:
        return None


def _check_file(path: Path, lines: list[Line]) -> None:
    if not lines:
        raise ConfigError(f"{path} holds no requests")

    first = lines[0].text
    has_requests = any(line.custom_id is not None for line in lines)
    marked = _stored_bytes(first[:2]).startswith(_UTF16_MARKS)
    if marked or ("\0" in first[:2] and not has_requests):
        raise ConfigError(f"{path} is UTF-16 or UTF-32; save it as UTF-8")

    goes_on = first.endswith(("[", ",")) or lines[-1].text.endswith("]")
    if first.startswith("[") and goes_on:
        raise ConfigError(
            f"{path} is a JSON array; write one request to a line, as `jq -c '.[]'` does"
        )

    if not has_requests:
        try:
            parse_line(first)
        except ApiError as error:
            raise ConfigError(
                f"no line of {path} is a request; line {lines[0].number}: {error.message}"
            ) from None
