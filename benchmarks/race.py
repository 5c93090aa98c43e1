"""xllm over HTTP and through `LLM`, beside llama.cpp, OpenVINO GenAI and vLLM if at hand."""

import argparse
import time
from collections.abc import Iterator
from contextlib import nullcontext

from harness import MODEL, print_header, print_row, serve
from peers import NAMES, SAME_WIDTH, Peers, add_peers_flag
from vllm_peer import serve_vllm
from workloads import SAMPLING, Workload, http_client, time_all, time_workload, workloads
from xllm import LLM, SamplingParams

Seconds = dict[str, float]
"""By workload."""
Results = dict[str, Seconds]
"""By engine."""

OVER_HTTP = "xllm, HTTP"
IN_PROCESS = "xllm, LLM"
OUR_COLOUR = "#1a7f64"
PEER_COLOUR = "#9aa4ad"


def over_http(model: str, quantization: str | None, chosen: dict[str, Workload]) -> Seconds:
    flags = [f"--quantization={quantization}"] if quantization else []
    with serve(model, *flags) as server:
        server.wait_for_draft()
        return time_all(http_client(server), chosen)


def in_process(model: str, quantization: str | None, chosen: dict[str, Workload]) -> Seconds:
    settings = {"quantization": quantization} if quantization else {}
    with LLM(model, **settings) as llm:
        while llm.stats().device.building_draft:
            time.sleep(0.1)

        def complete(prompt: str, tokens: int) -> None:
            llm.generate(prompt, SamplingParams(max_tokens=tokens, **SAMPLING), use_tqdm=False)

        return time_all(complete, chosen)


def on_vllm(program: str, model: str, chosen: dict[str, Workload]) -> Seconds:
    with serve_vllm(program, model) as server:
        complete = http_client(server)
        time_workload(complete, Workload(2, [("Its first requests still compile", 32)] * 3))
        return time_all(complete, chosen)


def run_peers(
    arguments: argparse.Namespace, chosen: dict[str, Workload]
) -> Iterator[tuple[str, Seconds]]:
    if arguments.peers:
        peers = Peers(*arguments.peers)
        kind = SAME_WIDTH.get(arguments.quantization)
        with peers.with_weights(kind) if kind else nullcontext(peers) as same_width:
            for name in NAMES:
                yield name, same_width.time_all(name, chosen)
    if arguments.vllm:
        yield "vLLM", on_vllm(arguments.vllm, arguments.model, chosen)


def print_seconds(engine: str, seconds: Seconds, names: list[str]) -> None:
    print_row(engine, *(f"{seconds[name]:.1f}" if name in seconds else "" for name in names))


def print_leads(ours: Seconds, peers: Results) -> None:
    leads = []
    for name, seconds in ours.items():
        best = min(peer[name] for peer in peers.values() if name in peer)
        leads.append(f"{best / seconds:.2f}")
    print_row("Best peer over xllm", *leads)


def draw(results: Results, names: list[str], path: str) -> None:
    """A panel for each workload, with a bar for each engine."""
    from matplotlib import pyplot

    pyplot.rcParams["svg.fonttype"] = "none"
    colours = [OUR_COLOUR] + [PEER_COLOUR] * (len(results) - 1)
    figure, panels = pyplot.subplots(
        1, len(names), figsize=(11, 2), sharey=True, layout="constrained"
    )
    for name, panel in zip(names, panels, strict=True):
        seconds = [row.get(name, 0) for row in results.values()]
        labels = [f"{value:.1f} s" if value else "not run" for value in seconds]
        bars = panel.barh(list(results), seconds, color=colours)
        panel.bar_label(bars, labels, padding=3)
        top_down = (len(results) - 0.5, -0.5)
        panel.set(title=name, xlim=(0, 1.55 * max(seconds)), xticks=[], ylim=top_down)
        panel.spines[["top", "right", "bottom"]].set_visible(False)

    reproducible = {"Date": None, "Creator": None} if path.endswith(".svg") else None
    figure.savefig(path, metadata=reproducible)


def parse_arguments() -> argparse.Namespace:
    names = list(workloads(0))
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=MODEL)
    parser.add_argument("--seed", type=int, default=0, help="random seed of the prompts")
    parser.add_argument("--workloads", nargs="+", choices=names, default=names)
    parser.add_argument("--http-only", action="store_true", help="leave out `LLM`")
    parser.add_argument("--chart", metavar="FILE", help="also draw the result")
    add_peers_flag(parser)

    unquantized_only = parser.add_mutually_exclusive_group()
    unquantized_only.add_argument("--vllm", metavar="PROGRAM", help="the `vllm` of a CPU build")
    unquantized_only.add_argument("--quantization", choices=SAME_WIDTH, help="for the peers too")
    return parser.parse_args()


def main() -> None:
    arguments = parse_arguments()
    names = arguments.workloads
    chosen = {name: workloads(arguments.seed)[name] for name in names}
    print_header("seconds", *names)

    ours = over_http(arguments.model, arguments.quantization, chosen)
    print_seconds(OVER_HTTP, ours, names)
    if not arguments.http_only:
        seconds = in_process(arguments.model, arguments.quantization, chosen)
        print_seconds(IN_PROCESS, seconds, names)

    peers = {}
    for name, seconds in run_peers(arguments, chosen):
        peers[name] = seconds
        print_seconds(name, seconds, names)
    if peers:
        print_leads(ours, peers)
    if arguments.chart:
        draw({"xllm": ours, **peers}, names, arguments.chart)


if __name__ == "__main__":
    main()
