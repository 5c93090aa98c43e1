"""The client of an OpenAI-compatible server, for the commands that take `--url`."""

import json
from collections.abc import Generator, Iterator
from typing import Any

import httpx

from xllm.errors import XllmError, describe

_REQUEST_TIMEOUT_SECONDS = 3600
_QUERY_TIMEOUT_SECONDS = 30
_EXCERPT_CHARACTERS = 300


class ServerError(XllmError):
    """A server cannot be reached, or has answered with an error."""

    def __init__(self, message: str, status: int | None = None, code: object = None) -> None:
        super().__init__(message)
        self.status = status
        self.code = code


class RemoteModel:
    """A model on a server: the one that is named, or else the first it lists. Thread-safe."""

    def __init__(self, url: str, name: str | None, api_key: str | None) -> None:
        try:
            self._client = httpx.Client(
                base_url=url.rstrip("/").removesuffix("/v1"),
                headers={"Authorization": f"Bearer {api_key}"} if api_key else {},
                timeout=_REQUEST_TIMEOUT_SECONDS,
                limits=httpx.Limits(max_connections=None),
            )
            self.name: str = name or self.get("/v1/models").json()["data"][0]["id"]
        except (ServerError, httpx.InvalidURL, ValueError, LookupError, TypeError) as error:
            raise ServerError(f"cannot list the models at {url}: {describe(error)}") from error
        self.host = self._client.base_url.host

    def get(self, path: str) -> httpx.Response:
        try:
            return _checked(self._client.get(path, timeout=_QUERY_TIMEOUT_SECONDS))
        except httpx.HTTPError as error:
            raise ServerError(describe(error)) from error

    def stream(self, path: str, fields: dict[str, Any]) -> Generator[Any, None, None]:
        """The server-sent events of one request. Closing the generator hangs up."""
        body = {
            "model": self.name,
            **fields,
            "stream": True,
            "stream_options": {"include_usage": True},
        }
        try:
            with self._client.stream("POST", path, json=body) as response:
                yield from _events(_checked(response))
        except (httpx.HTTPError, ValueError) as error:
            raise ServerError(f"a request failed: {describe(error)}") from error


def _events(response: httpx.Response) -> Iterator[Any]:
    """`iter_lines` would also split at U+2028 and the like, which a JSON string may hold."""
    unfinished = b""
    for chunk in response.iter_bytes():
        *lines, unfinished = (unfinished + chunk).split(b"\n")
        for line in lines:
            field, _, data = line.partition(b":")
            if field != b"data" or data.strip() == b"[DONE]":
                continue
            event = json.loads(data)
            if "error" in event:
                raise ServerError(f"the server broke off: {_problem(data)[0]}")
            yield event


def _checked(response: httpx.Response) -> httpx.Response:
    if response.is_success:
        return response
    status = response.status_code
    message, code = _problem(response.read())
    raise ServerError(f"the server answered {status}: {message}", status, code)


def _problem(body: bytes) -> tuple[str, object]:
    """The message and code of an error in OpenAI's form, or else an excerpt of the body."""
    try:
        error = json.loads(body)["error"]
        message, code = str(error["message"]), error.get("code")
    except (ValueError, LookupError, TypeError):
        message, code = body.decode(errors="replace"), None
    printable = (
        letter if letter.isprintable() else " " for letter in message[:_EXCERPT_CHARACTERS]
    )
    return "".join(printable), code
