"""The input and output files of a batch."""

import fcntl
import hashlib
import json
from collections import Counter
from pathlib import Path
from typing import NamedTuple

from xllm.errors import ConfigError
from xllm.server.errors import Json, to_json

_ID_PREFIX = "batch_req_"
_RECORD_START = to_json({"id": _ID_PREFIX}).removesuffix('"}').encode()


class Line(NamedTuple):
    id: str
    """Stands for the line's text, not its place, so a batch resumes rightly after other lines were edited."""
    number: int
    text: str


def read_lines(path: Path) -> list[Line]:
    """Bytes that are not UTF-8 become lone surrogates, which spoil their own line only."""
    lines, seen = [], Counter[str]()
    with path.open(encoding="utf-8-sig", errors="surrogateescape") as file:
        for number, raw in enumerate(file, 1):
            if text := raw.strip():
                digest = hashlib.sha256(text.encode(errors="surrogateescape")).hexdigest()[:32]
                seen[digest] += 1
                lines.append(Line(f"{_ID_PREFIX}{digest}_{seen[digest]}", number, text))
    return lines


class Results:
    """The output, a record to a line. It only grows, but for a last line that an interruption has torn."""

    def __init__(self, path: Path, source: Path) -> None:
        if path.exists() and (not path.is_file() or path.samefile(source)):
            raise ConfigError(f"the output {path} must be a regular file other than the input")
        self.path, self.done, self.models = path, set[str](), set[str]()
        self.succeeded = self.failed = 0

    def __enter__(self) -> "Results":
        self._file = self.path.open("a+b")
        try:
            fcntl.flock(self._file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            self._resume()
        except BlockingIOError:
            self._file.close()
            raise ConfigError(f"another batch is writing to {self.path}") from None
        except BaseException:
            self._file.close()
            raise
        return self

    def __exit__(self, *exception: object) -> None:
        self._file.close()

    def write(self, line: Line, custom_id: str | None, status: int, body: Json) -> None:
        error = None
        if status != 200:
            message = f"line {line.number}: {body['error']['message']}"
            error = {
                "code": body["error"].get("code") or body["error"]["type"],
                "message": message,
                "line": line.number,
            }
        response = {"status_code": status, "request_id": line.id, "body": body}
        record = {"id": line.id, "custom_id": custom_id, "response": response, "error": error}
        self._file.write(to_json(record).encode() + b"\n")
        self._file.flush()
        self.succeeded, self.failed = (
            self.succeeded + (error is None),
            self.failed + (error is not None),
        )

    def _resume(self) -> None:
        self._file.seek(0)
        raw = b"\n"
        for number, raw in enumerate(self._file, 1):
            try:
                if raw.strip():
                    record = json.loads(raw)
                    if not record["id"].startswith(_ID_PREFIX):
                        raise KeyError("id")
                    self.done.add(record["id"])
                    self.models |= {record["response"]["body"].get("model")} - {None}
            except (ValueError, LookupError, TypeError, AttributeError, RecursionError):
                if raw.endswith(b"\n") or raw[: len(_RECORD_START)] != _RECORD_START[: len(raw)]:
                    raise ConfigError(
                        f"line {number} of {self.path} is no batch result; name another output"
                    ) from None
                self._file.truncate(self._file.tell() - len(raw))
                return
        if not raw.endswith(b"\n"):
            self._file.write(b"\n")
