"""The link between a frontend and an engine's process, and the messages that only it carries."""

import builtins
import struct
import threading
from multiprocessing.connection import Connection
from typing import Any, NamedTuple, get_args

from xllm import errors
from xllm.codec import Codec
from xllm.config import EngineConfig
from xllm.engine import protocol
from xllm.engine.stats import EngineStats
from xllm.waits import Wait

HEARTBEAT_SECONDS = 0.5


class Start(NamedTuple):
    """The frontend's first message. The answer is an `EngineInfo`."""

    config: EngineConfig
    threads: int
    """For torch."""


class Close(NamedTuple):
    """The frontend's last message. The process reports its stats, and exits."""


class Heartbeat(NamedTuple):
    """Shows that the engine's process is alive, and what it waits for."""

    step_seconds: float
    waits: list[Wait]


class LogLine(NamedTuple):
    """Something for the frontend to log, so that its settings for logs hold for both."""

    level: str
    fields: str
    """As JSON."""


class Raised(NamedTuple):
    """An exception, in the place of an answer."""

    kind: str
    arguments: list[str | None]

    @classmethod
    def of(cls, error: Exception) -> "Raised":
        arguments = [str(error)]
        if isinstance(error, errors.RequestError):
            arguments = list(error.args)
        return cls(type(error).__name__, [text and _encodable(text) for text in arguments])

    def exception(self) -> Exception:
        """Of the same class if that is xllm's or an `OSError`, whose messages users are shown."""
        kind = getattr(errors, self.kind, None) or getattr(builtins, self.kind, None)
        if isinstance(kind, type) and issubclass(kind, errors.XllmError | OSError):
            return kind(*self.arguments)
        return errors.GenerationError(" ".join(f"{self.kind}: {self.arguments[0]}".split()))


def _encodable(text: str) -> str:
    """Without lone surrogates."""
    return text.encode(errors="backslashreplace").decode()


_CODEC: Codec[Any] = Codec(
    *get_args(protocol.Command),
    *get_args(protocol.Report),
    protocol.GetStats,
    protocol.WarmUpGrammars,
    protocol.LoadAdapter,
    protocol.HoldConstraint,
    protocol.CountImageTokens,
    protocol.DescribeImage,
    protocol.HoldImage,
    protocol.EngineInfo,
    protocol.Done,
    protocol.ConstraintFacts,
    protocol.TokenCount,
    protocol.ImageFacts,
    EngineStats,
    Start,
    Close,
    Heartbeat,
    LogLine,
    Raised,
)
_NUMBER = struct.Struct("<Q")


def pack(message: Any, number: int = 0) -> bytes:
    """A question and its answer carry the same number. All other messages have 0."""
    return _NUMBER.pack(number) + _CODEC.encode(message)


class Link:
    """One end of a socket pair. It carries bytes only, so nothing is ever pickled."""

    def __init__(self, connection: Connection) -> None:
        self._connection = connection
        self._sending = threading.Lock()

    def send(self, packed: bytes) -> None:
        """Thread-safe. Blocks while the other end lags, and raises `OSError` if it has gone."""
        with self._sending:
            self._connection.send_bytes(packed)

    def has_message(self, seconds: float) -> bool:
        return self._connection.poll(seconds)

    def receive(self) -> tuple[Any, int]:
        """A message and its number. Raises `EOFError` or `OSError` if the other end has gone."""
        data = memoryview(self._connection.recv_bytes())
        [number] = _NUMBER.unpack_from(data)
        return _CODEC.decode(data[_NUMBER.size :]), number

    def close(self) -> None:
        self._connection.close()
