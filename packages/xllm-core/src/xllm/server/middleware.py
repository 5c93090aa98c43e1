"""The check of the API key, which every request passes before its body is read."""

import hashlib
from collections.abc import Iterable

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Receive, Scope, Send

from xllm.server.errors import ApiError
from xllm.server.refusals import log_refusal
from xllm.server.settings import ServerConfig


class ApiKeyMiddleware:
    """Refuses a request without a known key, on every path but `/health`.

    The digest of a request's key becomes its `scope["tenant"]`.
    """

    def __init__(self, app: ASGIApp, config: ServerConfig, admin_paths: Iterable[str]) -> None:
        self._app = app
        # The time that a lookup among digests takes tells nothing about the keys.
        self._tenants = {_digest(key.encode()) for key in config.api_key}
        admins = {_digest(key.encode()) for key in config.admin_key}
        self._by_path = dict.fromkeys(admin_paths, admins or self._tenants)
        self._by_path["/health"] = set()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        path = scope["path"]
        allowed = self._by_path.get(path, self._tenants)
        tenant = _find_tenant(Headers(scope=scope), allowed) if allowed else ""
        if tenant is None:
            error = ApiError(401, "the API key is missing or wrong", code="invalid_api_key")
            log_refusal(path, error)
            await error.response(path)(scope, receive, send)
        else:
            await self._app({**scope, "tenant": tenant}, receive, send)


def _find_tenant(headers: Headers, allowed: set[str]) -> str | None:
    scheme, _, token = headers.get("authorization", "").partition(" ")
    bearer = token.strip() if scheme.lower() == "bearer" else ""
    for key in (bearer, headers.get("x-api-key", "")):
        tenant = _digest(key.encode("latin-1"))
        if tenant in allowed:
            return tenant
    return None


def _digest(key: bytes) -> str:
    return hashlib.sha256(key).hexdigest()
