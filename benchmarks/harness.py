"""What the benchmarks share: prompts, timing, tables, and a server on loopback.

Importing it takes only the standard library, since the peers' Python imports it too.
"""

import json
import random
import subprocess
import sys
import tempfile
import time
import urllib.request
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any, NamedTuple

MODEL = "HuggingFaceTB/SmolLM2-360M-Instruct"
SMALL_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
MOE_MODEL = "ibm-granite/granite-3.1-1b-a400m-instruct"

_PROSE = [
    word for topic in sorted(topics) for word in topics[topic].split() if word.strip(".,").isalpha()
]


def prose(rng: random.Random, words: int) -> str:
    """Consecutive words from Python's own manual."""
    first = rng.randrange(len(_PROSE) - words)
    return " ".join(_PROSE[first : first + words])


def timed(work: Callable[[], object]) -> float:
    started = time.perf_counter()
    work()
    return time.perf_counter() - started


def arrival_times(stream: Iterable[object]) -> list[float]:
    return [time.perf_counter() for _ in stream]


def decode_rate(stream: Iterable[object], tokens: int) -> float:
    """Tokens a second in a reply of so many tokens, after the first."""
    arrivals = arrival_times(stream)
    return (tokens - 1) / (arrivals[-1] - arrivals[0])


def print_header(*titles: str) -> None:
    """Start a Markdown table."""
    print_row(*titles)
    print("|---" * len(titles) + "|")


def print_row(*cells: str) -> None:
    print("|", " | ".join(cells), "|", flush=True)


def register_plugin(folder: Path, distribution: str, entry_point: str) -> None:
    """Make `NAME = MODULE` an entry point of xllm for this process, without installing it."""
    info = folder / f"{distribution.replace('-', '_')}-0.dist-info"
    info.mkdir()
    (info / "METADATA").write_text(f"Metadata-Version: 2.1\nName: {distribution}\nVersion: 0\n")
    (info / "entry_points.txt").write_text(f"[xllm]\n{entry_point}\n")
    sys.path.insert(0, str(folder))


class Server(NamedTuple):
    """A running `xllm serve`."""

    url: str
    pid: int
    start_seconds: float

    def open(self, path: str, body: dict[str, Any] | None = None) -> Any:
        data = None if body is None else json.dumps(body).encode()
        headers = {"Content-Type": "application/json"}
        request = urllib.request.Request(self.url + path, data, headers)
        return urllib.request.urlopen(request, timeout=1800)

    def stream(self, body: dict[str, Any]) -> Iterator[Any]:
        """The events of a streamed completion."""
        with self.open("/v1/completions", {**body, "stream": True}) as response:
            for line in response:
                if line.startswith(b"data: {"):
                    yield json.loads(line.removeprefix(b"data: "))

    def metric(self, name: str) -> float:
        with self.open("/metrics") as response:
            line = next(line for line in response if line.startswith(f"{name} ".encode()))
        return float(line.split()[-1])

    def wait_for_draft(self) -> None:
        """Until the quantized copy is built, which is part of starting up."""
        while self.metric("xllm_speculative_draft_building"):
            time.sleep(0.1)

    def resident_bytes(self) -> int:
        """Of the server and the processes that it has started."""
        import psutil

        server = psutil.Process(self.pid)
        total = server.memory_info().rss
        for child in server.children(recursive=True):
            with suppress(psutil.NoSuchProcess):
                total += child.memory_info().rss
        return total


@contextmanager
def serve(model: str, *flags: str, cores: Sequence[int] = ()) -> Iterator[Server]:
    command = [sys.executable, "-m", "xllm", "serve", model, "--port=0", "--log-format=json"]
    pinning = ["taskset", "--cpu-list", ",".join(map(str, cores))] if cores else []
    started = time.monotonic()
    with (
        tempfile.NamedTemporaryFile() as log,
        subprocess.Popen([*pinning, *command, *flags], stderr=log) as process,
    ):
        try:
            url = _wait_until_ready(process, Path(log.name))
            yield Server(url, process.pid, time.monotonic() - started)
        finally:
            process.terminate()


def _wait_until_ready(process: subprocess.Popen[bytes], log: Path) -> str:
    """The URL that the server logs once it listens."""
    while process.poll() is None:
        for line in log.read_text().splitlines():
            if '"ready"' in line:
                return json.loads(line)["url"]
        time.sleep(0.05)
    raise SystemExit(log.read_text())
