"""xllm over HTTP and through `LLM`, beside llama.cpp and OpenVINO GenAI if they are at hand."""

import argparse
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

import psutil

from harness import MODEL, serve
from peers import NAMES, Peers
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
            lambda text, count: list(
                server.stream({"prompt": text, "max_tokens": count, **SAMPLING})
            ),
            seed,
        )


def in_process(model: str, seed: int) -> dict[str, float]:
    with LLM(model) as llm:
        return time_all(
            lambda text, n: llm.generate(
                text, SamplingParams(max_tokens=n, **SAMPLING), use_tqdm=False
            ),
            seed,
        )


def draw(rows: dict[str, dict[str, float]], path: str) -> None:
    from matplotlib import pyplot

    names = list(next(iter(rows.values())))
    pyplot.rcParams["svg.fonttype"] = "none"
    figure, panels = pyplot.subplots(
        1, len(names), figsize=(10, 1.7), sharey=True, layout="constrained"
    )
    for name, panel in zip(names, panels, strict=True):
        seconds = [row.get(name, 0) for row in rows.values()]
        bars = panel.barh(list(rows), seconds, color=["#1a7f64", "#9aa4ad", "#9aa4ad"])
        panel.bar_label(
            bars, [f"{value:.1f} s" if value else "not run" for value in seconds], padding=3
        )
        panel.set(
            title=name, xlim=(0, 1.35 * max(seconds)), xticks=[], ylim=(len(rows) - 0.5, -0.5)
        )
        panel.spines[["top", "right", "bottom"]].set_visible(False)
    figure.savefig(
        path, metadata={"Date": None, "Creator": None} if path.endswith(".svg") else None
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=MODEL)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument(
        "--peers",
        nargs=2,
        metavar=("PYTHON", "GGUF"),
        help="a Python that has both, and f16 weights",
    )
    parser.add_argument("--chart", metavar="FILE", help="also draw the result")
    arguments = parser.parse_args()

    rows = {
        "xllm, HTTP": over_http(arguments.model, arguments.seed),
        "xllm, LLM": in_process(arguments.model, arguments.seed),
    }
    for peer in NAMES if arguments.peers else ():
        rows[peer] = Peers(*arguments.peers).ask("seconds", peer, workloads(arguments.seed))
    names = list(rows["xllm, HTTP"])
    print("| seconds |", " | ".join(names), "|\n|---" + "|---" * len(names) + "|")
    for label, row in rows.items():
        print(
            f"| {label} |",
            " | ".join(f"{row[name]:.1f}" if name in row else "" for name in names),
            "|",
        )
    if arguments.chart:
        del rows["xllm, LLM"]
        draw(rows, arguments.chart)


if __name__ == "__main__":
    main()
