"""Failures in the shape that each protocol's clients expect."""

import json
from collections.abc import Mapping, Sequence
from typing import Any

from starlette.responses import Response

from xllm.errors import RequestError

Json = dict[str, Any]

_OPENAI_TYPES = {401: "authentication_error", 429: "rate_limit_error"}
_ANTHROPIC_TYPES = {**_OPENAI_TYPES, 404: "not_found_error", 413: "request_too_large"}
_HEADERS = {401: {"WWW-Authenticate": "Bearer"}, 429: {"Retry-After": "1"}}


def to_json(value: object) -> str:
    """ASCII, so that not even a lone surrogate from a request can break a reply."""
    return json.dumps(value, separators=(",", ":"), allow_nan=False)


def json_response(
    value: object, status: int = 200, headers: Mapping[str, str] | None = None
) -> Response:
    return Response(to_json(value), status, headers, "application/json")


class ApiError(Exception):
    def __init__(
        self, status: int, message: str, param: str | None = None, code: str | None = None
    ) -> None:
        super().__init__(message)
        self.status, self.message, self.param, self.code = status, message, param, code

    @classmethod
    def refusing(cls, error: RequestError) -> "ApiError":
        return cls(400, str(error), error.field, error.code)

    @classmethod
    def invalid(cls, problems: Sequence[Any]) -> "ApiError":
        """From pydantic's list, in which a union reports each of its members: the deepest comes closest."""
        problem = max(problems, key=lambda each: len(each["loc"]))
        if problem["type"] == "json_invalid":
            return cls(400, f"the body is not valid JSON: {problem['ctx']['error']}")
        path = [part for part in problem["loc"] if part != "body" and not _names_a_type(part)]
        field = "".join(
            f"[{part}]" if isinstance(part, int) else f".{part}" for part in path
        ).lstrip(".")[:200]
        if not field:
            return cls(
                400, "the body must be a JSON object, sent as Content-Type: application/json"
            )
        message = "is not supported" if problem["type"] == "extra_forbidden" else problem["msg"]
        return cls(400, f"{field}: {message}", field)

    def body(self, path: str) -> Json:
        if path.startswith("/v1/messages"):
            kind = _ANTHROPIC_TYPES.get(
                self.status, "api_error" if self.status >= 500 else "invalid_request_error"
            )
            return {"type": "error", "error": {"type": kind, "message": self.message}}
        kind = _OPENAI_TYPES.get(
            self.status, "server_error" if self.status >= 500 else "invalid_request_error"
        )
        return {
            "error": {"message": self.message, "type": kind, "param": self.param, "code": self.code}
        }

    def response(self, path: str, headers: Mapping[str, str] | None = None) -> Response:
        return json_response(
            self.body(path), self.status, {**_HEADERS.get(self.status, {}), **(headers or {})}
        )


def _names_a_type(part: str | int) -> bool:
    return isinstance(part, str) and (
        part in ("str", "int", "bool") or "[" in part or part[:1].isupper()
    )
