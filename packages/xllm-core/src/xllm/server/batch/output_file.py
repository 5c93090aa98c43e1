"""The output of a batch: one record to a line, which a later run resumes."""

import fcntl
import json
import os
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO, NamedTuple

from xllm.console import log
from xllm.errors import ConfigError
from xllm.server.batch.input_file import ID_PREFIX, Line
from xllm.server.errors import Json, to_json

_RECORD_START = to_json({"id": ID_PREFIX}).removesuffix('"}').encode()


class ModelIdentity(NamedTuple):
    """The model that a batch runs on."""

    name: str
    digest: str
    adapters: tuple[str, ...] = ()
    """The names of those beside it."""


class _Record(NamedTuple):
    """What resuming needs to know of a stored record."""

    offset: int
    id: str
    custom_id: str | None
    succeeded: bool
    model_name: str | None
    model_digest: str | None
    """Release 0.2.0 wrote none."""


class OutputFile:
    """The results of a batch, locked while open. Whenever a run is killed, no result is lost.

    Opening one reads it, and changes nothing. `resume` readies it for `write`.
    """

    def __init__(self, path: Path, source: Path) -> None:
        if path.exists() and (not path.is_file() or path.samefile(source)):
            raise ConfigError(f"the output {path} must be a regular file other than the input")
        self._path = path.resolve()
        self._records: list[_Record] = []
        self._torn_at: int | None = None
        self._model_digest = ""
        self.succeeded = 0
        self.failed = 0

    def __enter__(self) -> "OutputFile":
        self._file = _open_locked(self._path)
        try:
            self._read_records()
        except BaseException:
            self._file.close()
            raise
        return self

    def __exit__(self, *exception: object) -> None:
        self._file.close()

    def check_model(self, model: ModelIdentity) -> None:
        """Refuse another model's results. Those with no digest can be told only by their name."""
        results = [record for record in self._records if record.succeeded]
        by_digest = [record for record in results if record.model_digest]
        if by_digest:
            others = [record for record in by_digest if record.model_digest != model.digest]
        else:
            others = [record for record in results if record.model_name not in (model.name, None)]

        if others:
            name = others[0].model_name
            is_namesake = name in (model.name, *model.adapters)
            other = f"another model named {name}" if is_namesake else name
            raise ConfigError(f"{self._path} holds results of {other}; name another output")

    def resume(self, lines: list[Line], model: ModelIdentity) -> list[Line]:
        """The lines that have no result yet. Records that theirs will supersede are taken out."""
        self.check_model(model)
        self._model_digest = model.digest
        line_ids = {line.id for line in lines}
        custom_ids = {line.custom_id for line in lines} | {None}

        done: set[str] = set()
        kept = []
        replaced = []
        for record in self._records:
            if record.succeeded and record.id in line_ids and record.id not in done:
                done.add(record.id)
                kept.append(record)
            elif record.id not in line_ids and record.custom_id not in custom_ids:
                kept.append(record)  # its request has left the input
            elif record.succeeded:
                replaced.append(record)

        if replaced:
            self._set_aside(replaced)
        if len(kept) < len(self._records):
            self._rewrite(kept)
        elif self._torn_at is not None:
            self._file.truncate(self._torn_at)
        _end_line(self._file)
        return [line for line in lines if line.id not in done]

    def write(self, line: Line, status: int, body: Json) -> None:
        """Append a line's record. Raises `ValueError`, and writes nothing, if it is not JSON."""
        error = None if status == 200 else _error_of(line, body["error"])
        record = {
            "id": line.id,
            "custom_id": line.custom_id,
            "response": {"status_code": status, "request_id": line.id, "body": body},
            "error": error,
            "model_digest": self._model_digest,
        }
        self._file.write(to_json(record).encode() + b"\n")
        self._file.flush()

        if error:
            self.failed += 1
        else:
            self.succeeded += 1

    def _read_records(self) -> None:
        for number, (offset, raw) in enumerate(_lines_with_offsets(self._file), 1):
            if not raw.decode("utf-8-sig", errors="replace").strip():
                continue
            if record := _parse_record(offset, raw):
                self._records.append(record)
            elif _is_torn(raw):
                self._torn_at = offset
            else:
                raise ConfigError(
                    f"line {number} of {self._path} is no batch result; name another output"
                )

    def _set_aside(self, records: list[_Record]) -> None:
        path = self._path.with_name(f"{self._path.name}.replaced")
        with path.open("a+b") as target:
            shutil.copymode(self._path, path)
            _end_line(target)
            self._copy(records, target)
        log.warning("moved the old results of edited lines", count=len(records), to=str(path))

    def _rewrite(self, records: list[_Record]) -> None:
        """Put a file with only these records in the output's place, in one step."""
        draft = self._path.with_name(f".{self._path.name}.new")
        target = _open_locked(draft)
        try:
            shutil.copymode(self._path, draft)
            target.truncate(0)  # a killed run may have left one
            self._copy(records, target)
            draft.replace(self._path)
        except BaseException:
            draft.unlink(missing_ok=True)
            target.close()
            raise
        self._file.close()
        self._file = target

    def _copy(self, records: list[_Record], target: BinaryIO) -> None:
        for record in records:
            self._file.seek(record.offset)
            target.write(self._file.readline().rstrip() + b"\n")
        target.flush()
        os.fsync(target.fileno())


def _open_locked(path: Path) -> BinaryIO:
    file = path.open("a+b")
    try:
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        if not os.path.samestat(os.fstat(file.fileno()), path.stat()):
            raise BlockingIOError  # the lock was free because its holder has replaced the file
    except BlockingIOError:
        file.close()
        raise ConfigError(f"another batch is writing to {path}") from None
    return file


def _lines_with_offsets(file: BinaryIO) -> Iterator[tuple[int, bytes]]:
    offset = file.seek(0)
    for raw in file:
        yield offset, raw
        offset += len(raw)


def _end_line(file: BinaryIO) -> None:
    """Let what is appended next start a line."""
    if file.seek(0, os.SEEK_END):
        file.seek(-1, os.SEEK_END)
        if file.read(1) != b"\n":
            file.write(b"\n")


def _parse_record(offset: int, raw: bytes) -> _Record | None:
    try:
        fields = json.loads(raw.decode("utf-8-sig"))
        response = fields["response"]
        record = _Record(
            offset=offset,
            id=fields["id"],
            custom_id=fields["custom_id"],
            succeeded=response["status_code"] == 200,
            model_name=response["body"].get("model"),
            model_digest=fields.get("model_digest"),
        )
        ours = record.id.startswith(ID_PREFIX) and isinstance(record.custom_id, str | None)
    except (ValueError, LookupError, TypeError, AttributeError, RecursionError):
        return None
    return record if ours else None


def _is_torn(raw: bytes) -> bool:
    """Whether this is the start of a record whose writing was interrupted."""
    looks_like_one = raw.startswith(_RECORD_START) or _RECORD_START.startswith(raw)
    return looks_like_one and not raw.endswith(b"\n")


def _error_of(line: Line, error: Json) -> Json:
    return {
        "code": error.get("code") or error["type"],
        "message": f"line {line.number}: {error['message']}",
        "line": line.number,
    }
