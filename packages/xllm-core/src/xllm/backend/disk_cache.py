"""A disposable cache on disk: nothing in its state can stop a start.

A file is a checksum and then a payload. The checksum covers the entry's key too, so a file that is
damaged, or that belongs to other code, counts as missing.
"""

import contextlib
import hashlib
import logging
import uuid
from collections.abc import Iterator
from pathlib import Path

import platformdirs

from xllm.waits import waiting_for

_log = logging.getLogger(__name__)
_CHECKSUM_BYTES = hashlib.sha256().digest_size


class DiskCache:
    """Bytes by key, in the user's cache folder. Any number of processes may share it."""

    def __init__(self, name: str, version: str) -> None:
        """`name` is its folder. `version` stands for all that shapes entries, beside their keys."""
        self._name = name
        self._version = version
        self._has_warned = False

    def read(self, key: str) -> bytes | None:
        try:
            content = self._path(key).read_bytes()
        except OSError:
            return None

        checksum = content[:_CHECKSUM_BYTES]
        payload = content[_CHECKSUM_BYTES:]
        return payload if checksum == self._checksum(key, payload) else None

    def write(self, key: str, payload: bytes) -> None:
        try:
            _write_atomically(self._path(key), self._checksum(key, payload) + payload)
        except OSError as error:
            if not self._has_warned:
                _log.warning(
                    "the %s cache is not written, so starts are slower: %s", self._name, error
                )
            self._has_warned = True

    @contextlib.contextmanager
    def claim(self, key: str, patience: float) -> Iterator[bool]:
        """Tell other processes that this one is making the entry, so that they need not.

        It waits up to `patience` seconds for another's claim, which also ends with that process.
        The block runs in any case, and is told whether it has the claim. A start's display says
        meanwhile that kernels are being compiled.
        """
        from filelock import FileLock  # slow to import, and a warm start does not need it

        with contextlib.ExitStack() as held:
            held.enter_context(waiting_for(f"Compiling {self._name} kernels, for later starts too"))
            try:
                path = self._path(key).with_suffix(".lock")
                held.enter_context(FileLock(path, timeout=patience))
            except (OSError, NotImplementedError):  # taken, read-only, or a folder without locks
                is_claimed = False
            else:
                is_claimed = True
                held.callback(_remove, path)
            yield is_claimed

    def _checksum(self, key: str, payload: bytes) -> bytes:
        return hashlib.sha256(repr((self._version, key)).encode() + payload).digest()

    def _path(self, key: str) -> Path:
        return _user_folder() / self._name / _short_hash(self._version) / _short_hash(key)


def _user_folder() -> Path:
    # Without a home, platformdirs raises or leaves a `~`, which would mean the working directory.
    with contextlib.suppress(RuntimeError):
        folder = platformdirs.user_cache_path("xllm")
        if folder.is_absolute():
            return folder
    raise FileNotFoundError("there is no home folder; set HOME or XDG_CACHE_HOME")


def _short_hash(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()[:16]


def _remove(path: Path) -> None:
    with contextlib.suppress(OSError):
        path.unlink()


def _write_atomically(path: Path, content: bytes) -> None:
    """Unlike `tempfile`, this follows the umask, so that one user can warm a cache for another."""
    path.parent.mkdir(parents=True, exist_ok=True)
    unfinished = path.with_suffix(f".{uuid.uuid4().hex}")
    try:
        unfinished.write_bytes(content)
        unfinished.replace(path)
    finally:
        unfinished.unlink(missing_ok=True)
