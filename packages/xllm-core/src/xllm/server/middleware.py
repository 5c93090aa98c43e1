"""The check of the API key, which every request passes before its body is read."""

import hashlib
from collections.abc import Iterable

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Receive, Scope, Send

from xllm.server.errors import ApiError
from xllm.server.refusals import log_refusal


class ApiKeyMiddleware:
    """Refuses a request without a known key, on every path but `/health`.

    The digest of a request's key becomes its `scope["tenant"]`.
    """

    def __init__(self, app: ASGIApp, api_keys: Iterable[str]) -> None:
        self._app = app
        # The time that a lookup among digests takes tells nothing about the keys.
        self._tenants = {_digest(key.encode()) for key in api_keys}

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        path = scope["path"]
        is_open = not self._tenants or path == "/health"
        tenant = "" if is_open else self._find_tenant(Headers(scope=scope))
        if tenant is None:
            error = ApiError(401, "the API key is missing or wrong", code="invalid_api_key")
            log_refusal(path, error)
            await error.response(path)(scope, receive, send)
        else:
            await self._app({**scope, "tenant": tenant}, receive, send)

    def _find_tenant(self, headers: Headers) -> str | None:
        scheme, _, token = headers.get("authorization", "").partition(" ")
        bearer = token.strip() if scheme.lower() == "bearer" else ""
        for key in (bearer, headers.get("x-api-key", "")):
            tenant = _digest(key.encode("latin-1"))
            if tenant in self._tenants:
                return tenant
        return None


def _digest(key: bytes) -> str:
    return hashlib.sha256(key).hexdigest()
