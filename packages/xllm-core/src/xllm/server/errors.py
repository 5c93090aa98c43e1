"""Failures in the shape that each protocol's clients expect."""

import json
import re
from collections.abc import Mapping, Sequence
from typing import Any

from starlette.responses import Response

from xllm.errors import TOO_LONG, RequestError

Json = dict[str, Any]

_OPENAI_TYPES = {401: "authentication_error", 429: "rate_limit_error"}
_ANTHROPIC_TYPES = {**_OPENAI_TYPES, 404: "not_found_error", 413: "request_too_large"}
_HEADERS = {401: {"WWW-Authenticate": "Bearer"}, 429: {"Retry-After": "1"}}

_OVERFLOW = "prompt is too long"
"""The words by which LiteLLM and LangChain know a context overflow, on every protocol."""
_CITATION = re.compile(r""":\s|, not |(?<!\w)['"`]|\n""")
"""Where a message may start to cite the request."""
_MAX_SHOWN = 200

_ENCODER = json.JSONEncoder(separators=(",", ":"), allow_nan=False)


def to_json(value: object) -> str:
    """ASCII, so that not even a lone surrogate from a request can break a reply."""
    return _ENCODER.encode(value)


def json_response(
    value: object, status: int = 200, headers: Mapping[str, str] | None = None
) -> Response:
    return Response(to_json(value), status, headers, "application/json")


def printable(name: str) -> str:
    """A name that a client chose, cut short and with escapes for all but printable ASCII."""
    return name[:_MAX_SHOWN].encode("unicode_escape").decode()


class ApiError(Exception):
    """A failure with an HTTP status. `param` is the field at fault, if there is one."""

    def __init__(
        self, status: int, message: str, param: str | None = None, code: str | None = None
    ) -> None:
        super().__init__(message)
        self.status = status
        self.message = message
        self.param = param
        self.code = code

        problem = message.removeprefix(f"{param}: ")
        self.reason = printable(_CITATION.split(problem, maxsplit=1)[0].strip())
        """The message for the log: without the field, and without what it cites of the request."""

    @classmethod
    def refusing(cls, error: RequestError) -> "ApiError":
        field = printable(error.field)
        problem = f"{_OVERFLOW}: it {error.problem}" if error.code == TOO_LONG else error.problem
        return cls(400, f"{field}: {problem}", field, error.code)

    @classmethod
    def invalid(cls, problems: Sequence[Any]) -> "ApiError":
        """From pydantic's errors. A union reports each member, and the deepest came closest."""
        problem = max(problems, key=_closeness)
        field = _field(problem["loc"])
        if not field:
            return cls(
                400, "the body must be a JSON object, sent as Content-Type: application/json"
            )

        reason = problem["msg"].removeprefix("Value error, ")
        error = cls.refusing(RequestError(field, reason))
        error.reason = reason  # pydantic quotes what it expected, and never the input
        return error

    def body(self, path: str) -> Json:
        failed = self.status >= 500
        if path.startswith("/v1/messages"):
            general = "api_error" if failed else "invalid_request_error"
            kind = _ANTHROPIC_TYPES.get(self.status, general)
            details = {"details": {"error_code": self.code}} if self.code else {}
            return {"type": "error", "error": {"type": kind, "message": self.message, **details}}

        general = "server_error" if failed else "invalid_request_error"
        kind = _OPENAI_TYPES.get(self.status, general)
        return {
            "error": {"message": self.message, "type": kind, "param": self.param, "code": self.code}
        }

    def response(self, path: str, headers: Mapping[str, str] | None = None) -> Response:
        headers = {**_HEADERS.get(self.status, {}), **(headers or {})}
        return json_response(self.body(path), self.status, headers)


def _closeness(problem: Any) -> tuple[bool, int]:
    """A list that is too long was at least of the right type."""
    return problem["type"] == "too_long", len(problem["loc"])


def _field(location: Sequence[str | int]) -> str:
    """Such as `messages[0].role`."""
    steps = [step for step in location if not _names_a_type(step)]
    path = "".join(f"[{step}]" if isinstance(step, int) else f".{step}" for step in steps)
    return path.lstrip(".")


def _names_a_type(step: str | int) -> bool:
    if isinstance(step, int):
        return False
    return step in ("str", "int", "bool") or "[" in step or step[:1].isupper()
