"""What every request passes before anything parses it: the API key, and the limits on its body."""

import hmac
import re

import numpy as np
from starlette.datastructures import Headers
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from xllm.server.errors import ApiError

MAX_BODY_BYTES = 16 * 2**20
MAX_NESTING = 100

_NOT_STRUCTURE = bytes(set(range(256)) - set(b'[]{}"'))
_STEPS = bytes.maketrans(b"[{]}", b"\x01\x01\xff\xff")


def check_nesting(document: bytes) -> None:
    """Refuse JSON that nests too deeply, without parsing it."""
    if document.count(b"[") + document.count(b"{") <= MAX_NESTING:
        return
    structure = document.replace(b"\\\\", b"").replace(b'\\"', b"").translate(None, _NOT_STRUCTURE)
    brackets = re.sub(rb'"[^"]*"?', b"", structure.replace(b'""', b""))
    if (
        np.frombuffer(brackets.translate(_STEPS), np.int8).cumsum(dtype=np.int32).max(initial=0)
        > MAX_NESTING
    ):
        raise ApiError(400, f"the body nests deeper than the limit of {MAX_NESTING} levels")


class GuardMiddleware:
    def __init__(self, app: ASGIApp, api_key: str | None) -> None:
        self._app, self._key = app, api_key

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        try:
            headers = Headers(scope=scope)
            if self._key is not None and scope["path"] != "/health":
                _check_key(headers, self._key)
            unread = [await _whole_body(headers, receive)]
        except ApiError as error:
            await error.response(scope["path"])(scope, receive, send)
            return

        async def replay() -> Message:
            return unread.pop() if unread else await receive()

        if unread[0]["type"] != "http.disconnect":
            await self._app(scope, replay, send)


def _check_key(headers: Headers, key: str) -> None:
    scheme, _, bearer = headers.get("authorization", "").partition(" ")
    offered = bearer.strip() if scheme.lower() == "bearer" else "", headers.get("x-api-key", "")
    if not any(hmac.compare_digest(each.encode("latin-1"), key.encode()) for each in offered):
        raise ApiError(401, "the API key is missing or wrong", code="invalid_api_key")


async def _whole_body(headers: Headers, receive: Receive) -> Message:
    body, declared = bytearray(), int(headers.get("content-length", 0))
    while max(declared, len(body)) <= MAX_BODY_BYTES:
        message = await receive()
        if message["type"] != "http.request":
            return message
        body += message.get("body", b"")
        if not message.get("more_body") and len(body) <= MAX_BODY_BYTES:
            check_nesting(whole := bytes(body))
            return {"type": "http.request", "body": whole}
    raise ApiError(413, f"the body is larger than the limit of {MAX_BODY_BYTES} bytes")
