"""What the benchmarks share: prose for prompts, and a server on loopback."""

import json
import random
import subprocess
import sys
import tempfile
import time
import urllib.request
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any, NamedTuple

MODEL = "HuggingFaceTB/SmolLM2-360M-Instruct"

_PROSE = [
    word for topic in sorted(topics) for word in topics[topic].split() if word.strip(".,").isalpha()
]


def prose(rng: random.Random, words: int) -> str:
    first = rng.randrange(len(_PROSE) - words)
    return " ".join(_PROSE[first:][:words])


class Server(NamedTuple):
    url: str
    pid: int
    start_seconds: float

    def open(self, path: str, body: dict[str, Any] | None = None) -> Any:
        data = None if body is None else json.dumps(body).encode()
        request = urllib.request.Request(
            self.url + path, data, {"Content-Type": "application/json"}
        )
        return urllib.request.urlopen(request, timeout=1800)

    def stream(self, body: dict[str, Any]) -> Iterator[Any]:
        with self.open("/v1/completions", {**body, "stream": True}) as response:
            yield from (json.loads(line[5:]) for line in response if line.startswith(b"data: {"))

    def metric(self, name: str) -> float:
        with self.open("/metrics") as response:
            return next(
                float(line.split()[-1]) for line in response if line.startswith(f"{name} ".encode())
            )


@contextmanager
def serve(model: str, *flags: str, cores: set[int] | None = None) -> Iterator[Server]:
    command, started = (
        [sys.executable, "-m", "xllm", "serve", model, "--port=0", "--log-format=json"],
        time.monotonic(),
    )
    pinning = ["taskset", "--cpu-list", ",".join(map(str, cores))] if cores else []
    with (
        tempfile.NamedTemporaryFile() as log,
        subprocess.Popen([*pinning, *command, *flags], stderr=log) as process,
    ):
        try:
            while not (
                ready := [
                    line for line in Path(log.name).read_text().splitlines() if '"ready"' in line
                ]
            ):
                if process.poll() is not None:
                    raise SystemExit(Path(log.name).read_text())
                time.sleep(0.05)
            yield Server(json.loads(ready[0])["url"], process.pid, time.monotonic() - started)
        finally:
            process.terminate()
