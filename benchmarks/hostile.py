"""Send hostile inputs to a server while a seeded stream runs, and check that nobody else suffers.

    python benchmarks/hostile.py                # SmolVLM, each case at 1 and 10 times its size
    python benchmarks/hostile.py --short        # a tiny model, and no check of times
    python benchmarks/hostile.py --only 'chained-*' tokenize

The server is this script's own, on loopback. It is killed if it passes a cap on memory or time.
"""

import argparse
import fnmatch
import resource
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

import psutil

from harness import serve
from hostile_inputs import connections, requests  # noqa: F401  (which register their cases)
from hostile_inputs.client import API_KEY, CASES, Client, Outcome
from hostile_inputs.observer import Observer, stream_pieces

MODEL = "HuggingFaceTB/SmolVLM-256M-Instruct"
MAX_HEALTH_SECONDS = 0.5
MAX_GAP_SECONDS = 1.0
MAX_GROWTH_BYTES = 2**30
"""Since the server started, so what one case leaves behind counts against the next."""
CASE_CAP_SECONDS = 300
CACHE_BYTES = 256 * 2**20

SHORT_AT_TEN_TIMES = ("chained-*", "nested-*", "endless-*", "long-regex", "optional-properties")
"""The cases that are quick enough for the short form at either size."""

_ROW = "{:<26} {:>5} {:>7} {:>8} {:>6} {:>7}  {:<22} {}"


def main() -> int:
    arguments = parse_arguments()
    runs = select_runs(arguments)
    failures = 0
    print(_ROW.format("case", "scale", "seconds", "health s", "gap s", "+MiB", "outcomes", "note"))

    with ExitStack() as stack:
        model = stack.enter_context(tiny_model()) if arguments.short else arguments.model
        while runs:  # a server that has died is replaced, so that the table is whole
            with start_server(model, arguments) as client:
                failures += run_while_alive(client, runs, check_times=not arguments.short)

    print(f"{failures} failed" if failures else "all passed")
    return 1 if failures else 0


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--model", default=MODEL, help="a vision model")
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--engine-mode", default="auto")
    parser.add_argument("--short", action="store_true", help="the form that CI runs")
    parser.add_argument("--only", nargs="+", default=["*"], help="names of cases, or patterns")
    parser.add_argument("--scale", type=int, nargs="+", help="sizes (default: 1 10)")
    arguments = parser.parse_args()
    for pattern in arguments.only:
        if not fnmatch.filter(CASES, pattern):
            parser.error(f"no case matches {pattern!r}; the cases are {', '.join(CASES)}")
    return arguments


def select_runs(arguments: argparse.Namespace) -> list[tuple[str, int]]:
    runs = []
    for name in CASES:
        if matches(name, arguments.only):
            once = arguments.short and not matches(name, SHORT_AT_TEN_TIMES)
            scales = arguments.scale or ([1] if once else [1, 10])
            runs += [(name, scale) for scale in scales]
    return runs


def matches(name: str, patterns: list[str] | tuple[str, ...]) -> bool:
    return any(fnmatch.fnmatch(name, pattern) for pattern in patterns)


@contextmanager
def tiny_model() -> Iterator[str]:
    sys.path.append(str(Path(__file__).parents[1] / "tests"))
    from support.vision import write_vision_checkpoint

    with tempfile.TemporaryDirectory() as folder:
        yield str(write_vision_checkpoint(Path(folder), "idefics3"))


@contextmanager
def start_server(model: str, arguments: argparse.Namespace) -> Iterator[Client]:
    flags = [
        f"--device={arguments.device}",
        f"--engine-mode={arguments.engine_mode}",
        f"--api-key={API_KEY}",
        f"--max-cache-size={CACHE_BYTES}",
        "--drain-timeout=0",
    ]
    _, most_files = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (connections.OPEN_FILES, most_files))  # inherited
    with serve(model, *flags) as server:
        resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))
        yield Client(server, patience=6 if arguments.short else 30)


def run_while_alive(client: Client, runs: list[tuple[str, int]], *, check_times: bool) -> int:
    """Takes runs from the list until it is empty or the server is dead. Returns how many failed."""
    process = psutil.Process(client.server.pid)
    expected_pieces = list(stream_pieces(client))
    baseline_bytes = client.server.resident_bytes()

    failures = 0
    while runs:
        name, scale = runs.pop(0)
        observer = Observer(client, expected_pieces, baseline_bytes, CASE_CAP_SECONDS)
        seconds, outcomes = run_case(name, scale, observer)

        faults = find_faults(observer, outcomes, check_times=check_times)
        has_died = process.status() == psutil.STATUS_ZOMBIE
        if has_died:
            faults.append("the server died")
        print_row(name, scale, seconds, observer, outcomes, faults)
        failures += bool(faults)
        if has_died:
            break
    return failures


def run_case(name: str, scale: int, observer: Observer) -> tuple[float, list[Outcome]]:
    client = observer.client
    prepared = CASES[name](scale)  # before watching, since building it holds this process's GIL
    with observer.watching():
        started = time.monotonic()
        try:
            outcomes = prepared(client) if callable(prepared) else client.send_together(prepared)
            # Once its clients are gone, the server must come back to the stream alone.
            while client.active_requests() > 1 or client.sequences() > 1:
                time.sleep(0.05)
        except OSError as error:
            outcomes = [Outcome("broken", repr(error), is_fault=True)]
        return time.monotonic() - started, outcomes


def find_faults(observer: Observer, outcomes: list[Outcome], *, check_times: bool) -> list[str]:
    faults = list(observer.faults)
    faults += {f"{each.status} {each.message}" for each in outcomes if each.is_fault}
    if observer.growth_bytes >= MAX_GROWTH_BYTES:
        faults.append("memory")
    if check_times and observer.health_seconds > MAX_HEALTH_SECONDS:
        faults.append("slow /health")
    if check_times and observer.gap_seconds >= MAX_GAP_SECONDS:
        faults.append("gap in the stream")
    return faults


def print_row(
    name: str,
    scale: int,
    seconds: float,
    observer: Observer,
    outcomes: list[Outcome],
    faults: list[str],
) -> None:
    counts = Counter(outcome.status for outcome in outcomes)
    statuses = [status if count == 1 else f"{count}x{status}" for status, count in counts.items()]
    message = next((outcome.message for outcome in outcomes if outcome.message), "")
    row = _ROW.format(
        name,
        scale,
        f"{seconds:.1f}",
        f"{observer.health_seconds:.2f}",
        f"{observer.gap_seconds:.2f}",
        observer.growth_bytes // 2**20,
        " ".join(statuses),
        f"FAILED: {'; '.join(faults)}" if faults else message[:70],
    )
    print(row, flush=True)


if __name__ == "__main__":
    sys.exit(main())
