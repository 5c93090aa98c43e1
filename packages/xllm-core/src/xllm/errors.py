"""The errors that xllm raises on purpose. Each message is one line that names the cause."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from typing import Any

TOO_LONG = "context_length_exceeded"
"""The `code` of a request that does not fit."""


class XllmError(Exception):
    """The base of every error here."""


class ConfigError(XllmError, ValueError):
    """An engine setting is invalid, or does not fit the model or the device."""


class TooLittleMemoryError(ConfigError):
    """The model does not fit into the memory that is free."""


class CheckpointError(XllmError):
    """A checkpoint is missing, damaged or of a kind that xllm cannot run."""


class BackendError(XllmError):
    """The backend that was asked for cannot be had."""


class DeviceError(XllmError):
    """A device reported a failure. The engine does not survive one."""


class RankError(XllmError):
    """Another of the processes that run a model has failed, or cannot be reached."""


class GenerationError(XllmError):
    """An admitted request could not be finished."""

    outputs: Sequence[Any] = ()
    """From `generate` and `chat`: every prompt's output. Those that failed are not `finished`."""

    def __init__(self, message: str, field: str | None = None) -> None:
        super().__init__(message)
        self.field = field
        """The part of the request that is at fault, if any."""


class RequestError(XllmError, ValueError):
    """A request was refused before admission.

    `problem` starts with our own words. What it cites of the request stands in quotes or after a
    colon, since the server logs only what comes before.
    """

    def __init__(self, field: str, problem: str, code: str | None = None) -> None:
        super().__init__(field, problem, code)
        self.field = field
        self.problem = problem
        self.code = code

    def __str__(self) -> str:
        return f"{self.field}: {self.problem}"


@contextmanager
def renaming_fields(rename: Callable[[str], str]) -> Iterator[None]:
    """Give the field of any `RequestError` inside the name that the caller knows it by."""
    try:
        yield
    except RequestError as error:
        raise RequestError(rename(error.field), error.problem, error.code) from None


def list_item(field: str, item: str) -> AbstractContextManager[None]:
    """Blame `item`, such as `prompt[3]`, for any `RequestError` inside that names `field`."""
    return renaming_fields(lambda name: item if name == field else name)


def describe(error: BaseException) -> str:
    """Any exception on one line, with its type unless it is one of ours."""
    message = " ".join(str(error).split())
    return message if isinstance(error, XllmError) else f"{type(error).__name__}: {message}"
