"""xllm over HTTP and through `LLM`, beside llama.cpp and OpenVINO GenAI if they are at hand."""

import argparse

from harness import MODEL, print_header, print_row, serve
from peers import NAMES, Peers, add_peers_flag
from workloads import SAMPLING, http_client, time_all, workloads
from xllm import LLM, SamplingParams

Results = dict[str, dict[str, float]]
"""Seconds, by engine and then by workload."""

BAR_COLOURS = ["#1a7f64", "#9aa4ad", "#9aa4ad"]


def over_http(model: str, seed: int) -> dict[str, float]:
    with serve(model) as server:
        resident = server.resident_bytes() / 1e6
        print(f"Ready after {server.start_seconds:.1f} s with {resident:.0f} MB resident.\n")
        return time_all(http_client(server), workloads(seed))


def in_process(model: str, seed: int) -> dict[str, float]:
    with LLM(model) as llm:

        def complete(prompt: str, tokens: int) -> None:
            llm.generate(prompt, SamplingParams(max_tokens=tokens, **SAMPLING), use_tqdm=False)

        return time_all(complete, workloads(seed))


def print_table(results: Results, names: list[str]) -> None:
    print_header("seconds", *names)
    for engine, seconds in results.items():
        print_row(engine, *(f"{seconds[name]:.1f}" if name in seconds else "" for name in names))


def draw(results: Results, names: list[str], path: str) -> None:
    """A panel for each workload, with a bar for each engine."""
    from matplotlib import pyplot

    pyplot.rcParams["svg.fonttype"] = "none"
    figure, panels = pyplot.subplots(
        1, len(names), figsize=(10, 1.7), sharey=True, layout="constrained"
    )
    for name, panel in zip(names, panels, strict=True):
        seconds = [row.get(name, 0) for row in results.values()]
        labels = [f"{value:.1f} s" if value else "not run" for value in seconds]
        bars = panel.barh(list(results), seconds, color=BAR_COLOURS)
        panel.bar_label(bars, labels, padding=3)
        top_down = (len(results) - 0.5, -0.5)
        panel.set(title=name, xlim=(0, 1.35 * max(seconds)), xticks=[], ylim=top_down)
        panel.spines[["top", "right", "bottom"]].set_visible(False)

    reproducible = {"Date": None, "Creator": None} if path.endswith(".svg") else None
    figure.savefig(path, metadata=reproducible)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=MODEL)
    parser.add_argument("--seed", type=int, default=0, help="random seed of the prompts")
    parser.add_argument("--chart", metavar="FILE", help="also draw the result")
    add_peers_flag(parser)
    arguments = parser.parse_args()

    results = {
        "xllm, HTTP": over_http(arguments.model, arguments.seed),
        "xllm, LLM": in_process(arguments.model, arguments.seed),
    }
    if arguments.peers:
        peers = Peers(*arguments.peers)
        results |= {name: peers.time_all(name, workloads(arguments.seed)) for name in NAMES}

    names = list(results["xllm, HTTP"])
    print_table(results, names)
    if arguments.chart:
        del results["xllm, LLM"]
        draw(results, names, arguments.chart)


if __name__ == "__main__":
    main()
