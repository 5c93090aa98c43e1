"""The disk cache of compiled kernels, which may be in any state."""

import ctypes
import errno
import os
import pwd
import stat
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numba
import pytest
from numba.core import event

from xllm import LLM
from xllm.backend import DiskCache
from xllm_cpu.jit import compiler
from xllm_cpu.jit.atomics import write


def store_seven(address):
    write(address, 0, 7)


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    return tmp_path


@pytest.fixture
def start(folder, monkeypatch):
    """`start()` loads and runs a tiny kernel as a new process would, and says how it got it."""

    def load_and_run(version="1"):
        monkeypatch.setattr(compiler, "_disk_cache", DiskCache("cpu", version))
        with event.install_recorder("numba:run_pass") as passes:
            address = compiler.native.__wrapped__(store_seven, numba.int64)

        result = ctypes.c_int64()
        ctypes.CFUNCTYPE(None, ctypes.c_int64)(address)(ctypes.addressof(result))
        assert result.value == 7
        return "compiled" if passes.buffer else "cached"

    return load_and_run


def files_in(folder):
    return [path for path in folder.rglob("*") if path.is_file()]


@pytest.mark.parametrize(
    "damage",
    [
        lambda content: b"",
        lambda content: content[: len(content) // 2],
        lambda content: content[:500] + bytes(512) + content[1012:],
        lambda content: content + b"more",
    ],
    ids=["emptied", "truncated", "zeroed", "extended"],
)
def test_a_damaged_file_is_compiled_again_and_replaced(start, folder, damage):
    assert start() == "compiled"
    [path] = files_in(folder)
    path.write_bytes(damage(path.read_bytes()))

    assert start() == "compiled"
    assert start() == "cached"


def test_a_warm_read_only_cache_is_used(start, monkeypatch, caplog):
    def refuse(*arguments, **options):
        raise OSError(errno.EROFS, "Read-only file system")

    start()
    for name in ("mkdir", "write_bytes", "replace", "unlink"):  # permissions would not stop root
        monkeypatch.setattr(Path, name, refuse)

    assert start() == "cached"
    assert not caplog.records
    assert start(version="2") == "compiled"
    assert "Read-only file system" in caplog.text


def test_a_full_disk_leaves_nothing_behind(start, folder, monkeypatch):
    def run_out_of_space(path, content):
        path.touch()
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(Path, "write_bytes", run_out_of_space)

    assert start() == "compiled"
    assert files_in(folder) == []


def test_a_file_in_the_place_of_the_folder(start, folder):
    (folder / "xllm").touch()

    assert start() == "compiled"


def test_without_a_home_nothing_is_written_to_the_working_directory(start, folder, monkeypatch):
    def no_such_user(user):
        raise KeyError(user)

    monkeypatch.chdir(folder)
    monkeypatch.delenv("XDG_CACHE_HOME")
    monkeypatch.delenv("HOME", raising=False)
    monkeypatch.setattr(pwd, "getpwuid", no_such_user)

    assert start() == "compiled"
    assert list(folder.iterdir()) == []


@pytest.mark.parametrize(("version", "key"), [("2", "norm"), ("1", "rope")])
def test_a_file_of_another_version_or_kernel_is_never_misread(folder, version, key):
    DiskCache("cpu", version).write(key, b"other code")
    [other] = files_in(folder)
    DiskCache("cpu", "1").write("norm", b"code")
    [own] = set(files_in(folder)) - {other}
    other.replace(own)

    assert DiskCache("cpu", "1").read("norm") is None


def test_other_users_can_read_what_the_umask_allows(folder):
    previous = os.umask(0o022)
    try:
        DiskCache("cpu", "1").write("norm", b"code")
    finally:
        os.umask(previous)

    [path] = files_in(folder)
    assert path.stat().st_mode & stat.S_IROTH


def test_concurrent_starts_always_read_a_whole_entry(folder):
    payloads = [bytes([number]) * 100_000 for number in range(40)]

    def write_and_read(payload):
        cache = DiskCache("cpu", "1")
        cache.write("norm", payload)
        return cache.read("norm")

    with ThreadPoolExecutor(8) as threads:
        assert set(threads.map(write_and_read, payloads)) <= set(payloads)
    assert len(files_in(folder)) == 1


def test_a_second_process_compiles_nothing(tiny):
    program = f"""
from numba.core import event
from xllm import LLM, SamplingParams
params = SamplingParams(max_tokens=3, logprobs=2, regex="a+")
with event.install_recorder("numba:run_pass") as passes:
    LLM({str(tiny)!r}, device="cpu").generate(["a" * 50, "b"], params)
print(len(passes.buffer))
"""
    LLM(tiny, device="cpu").close()

    assert subprocess.check_output([sys.executable, "-c", program], text=True).strip() == "0"
