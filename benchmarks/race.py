"""xllm over HTTP and through `LLM`, beside llama.cpp and OpenVINO GenAI if they are at hand."""

import argparse
import json
import subprocess
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import psutil

from harness import MODEL, serve
from workloads import SAMPLING, workloads
from xllm import LLM, SamplingParams


def time_all(complete: Callable[[str, int], object], seed: int) -> dict[str, float]:
    complete("Warm up", 8)
    seconds = {}
    for name, (clients, jobs) in workloads(seed).items():
        with ThreadPoolExecutor(clients) as pool:
            started = time.perf_counter()
            list(pool.map(complete, *zip(*jobs, strict=True)))
            seconds[name] = time.perf_counter() - started
    return seconds


def over_http(model: str, seed: int) -> dict[str, float]:
    with serve(model) as server:
        resident = psutil.Process(server.pid).memory_info().rss
        print(f"Ready after {server.start_seconds:.1f} s with {resident / 1e6:.0f} MB resident.\n")
        return time_all(
            lambda text, count: list(server.stream({"prompt": text, "max_tokens": count, **SAMPLING})), seed
        )


def in_process(model: str, seed: int) -> dict[str, float]:
    with LLM(model) as llm:
        return time_all(
            lambda text, n: llm.generate(text, SamplingParams(max_tokens=n, **SAMPLING), use_tqdm=False), seed
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=MODEL)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--peers", nargs=2, metavar=("PYTHON", "GGUF"), help="a Python that has both, and f16 weights")
    arguments = parser.parse_args()

    rows = {
        "xllm, HTTP": over_http(arguments.model, arguments.seed),
        "xllm, LLM": in_process(arguments.model, arguments.seed),
    }
    for peer in ("llama.cpp", "OpenVINO GenAI") if arguments.peers else ():
        python, gguf = arguments.peers
        output = subprocess.check_output(
            [python, Path(__file__).with_name("peers.py"), peer, gguf, str(arguments.seed)]
        )
        rows[peer] = json.loads(output.splitlines()[-1])
    names = list(rows["xllm, HTTP"])
    print("| seconds |", " | ".join(names), "|\n|---" + "|---" * len(names) + "|")
    for label, row in rows.items():
        print(f"| {label} |", " | ".join(f"{row[name]:.1f}" if name in row else "" for name in names), "|")


if __name__ == "__main__":
    main()
