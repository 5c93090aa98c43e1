"""JSON for large replies, written in many short calls. One `json.dumps` would hold the GIL."""

from collections.abc import Iterable, Iterator
from typing import Any

from xllm.server.errors import to_json

CHUNK_BYTES = 256 * 2**10

_MAX_DEPTH = 6
"""In every protocol, what lies deeper than this describes at most one token."""
_SCALARS_PER_CALL = 10_000


def json_chunks(value: object) -> list[bytes]:
    """The bytes of `to_json(value)`, in chunks of at most `CHUNK_BYTES`."""
    chunks = []
    pending = bytearray()
    for piece in _pieces(value, 0):
        pending += piece.encode()
        while len(pending) > CHUNK_BYTES:
            chunks.append(bytes(pending[:CHUNK_BYTES]))
            del pending[:CHUNK_BYTES]
    return [*chunks, bytes(pending)]


def _pieces(value: object, depth: int) -> Iterator[str]:
    if depth < _MAX_DEPTH and isinstance(value, list):
        yield "["
        yield from _items(value, depth) if _has_containers(value) else _scalars(value)
        yield "]"
    elif depth < _MAX_DEPTH and isinstance(value, dict) and _has_containers(value.values()):
        yield "{"
        yield from _members(value, depth)
        yield "}"
    else:
        yield to_json(value)


def _has_containers(values: Iterable[object]) -> bool:
    return not {list, dict}.isdisjoint(map(type, values))


def _items(items: list[Any], depth: int) -> Iterator[str]:
    for index, item in enumerate(items):
        if index:
            yield ","
        yield from _pieces(item, depth + 1)


def _scalars(scalars: list[Any]) -> Iterator[str]:
    for start in range(0, len(scalars), _SCALARS_PER_CALL):
        if start:
            yield ","
        yield to_json(scalars[start : start + _SCALARS_PER_CALL])[1:-1]


def _members(members: dict[str, Any], depth: int) -> Iterator[str]:
    for index, (key, member) in enumerate(members.items()):
        if index:
            yield ","
        yield f"{to_json(key)}:"
        yield from _pieces(member, depth + 1)
