"""vLLM's CPU server on loopback, set up at its fastest."""

import os
import signal
import socket
import subprocess
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import torch

from harness import Server


@contextmanager
def serve_vllm(program: str, model: str) -> Iterator[Server]:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        _, port = probe.getsockname()

    # Without its own instructions, bfloat16 is many times slower.
    dtype = "bfloat16" if torch.cpu.get_capabilities().get("avx512_bf16") else "float32"
    command = [program, "serve", model, "--host=127.0.0.1", f"--port={port}", f"--dtype={dtype}"]

    started = time.monotonic()
    with (
        tempfile.NamedTemporaryFile() as log,
        subprocess.Popen(
            command, env=_environment(), stdout=log, stderr=log, process_group=0
        ) as process,
    ):
        try:
            server = Server(f"http://127.0.0.1:{port}", process.pid, 0)
            _wait_until_healthy(server, process, Path(log.name))
            yield server._replace(start_seconds=time.monotonic() - started)
        finally:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGTERM)


def _environment() -> dict[str, str]:
    """It gets every core that this process has, and reports no usage."""
    cores = sorted(os.sched_getaffinity(0))
    return {
        **os.environ,
        "VLLM_NO_USAGE_STATS": "1",
        "DO_NOT_TRACK": "1",
        "VLLM_HOST_IP": "127.0.0.1",
        "GLOO_SOCKET_IFNAME": "lo",
        "VLLM_CPU_KVCACHE_SPACE": "4",  # GiB
        "VLLM_CPU_NUM_OF_RESERVED_CPU": "0",
        "VLLM_CPU_OMP_THREADS_BIND": ",".join(map(str, cores)),
    }


def _wait_until_healthy(server: Server, process: subprocess.Popen[bytes], log: Path) -> None:
    while process.poll() is None:
        with suppress(OSError), server.open("/health"):
            return
        time.sleep(0.5)
    raise SystemExit(log.read_text())
