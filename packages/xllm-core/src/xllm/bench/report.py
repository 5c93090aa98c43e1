"""A benchmark's results as a table or a picture."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

from rich.console import Console
from rich.table import Table

from xllm.bench.measure import PERCENTILES
from xllm.console import size


def _latencies(percentiles: dict[str, float]) -> str:
    words = [f"{ms:.0f}" if ms >= 100 else f"{ms:.1f}" for ms in percentiles.values()]
    return " / ".join(words)


_ROWS: dict[str, tuple[str, Callable[[Any], str]]] = {
    "requests": ("requests", str),
    "seconds": ("seconds", "{:.2f}".format),
    "output_tokens_per_second": ("output tokens/s", "{:.1f}".format),
    "total_tokens_per_second": ("all tokens/s", "{:.1f}".format),
    "first_token_ms": ("first token, ms", _latencies),
    "between_tokens_ms": ("between tokens, ms", _latencies),
    "request_ms": ("whole request, ms", _latencies),
    "share_of_hardware_limit": ("share of the limit", "{:.0%}".format),
    "peak_device_memory_bytes": ("peak device memory", size),
}
"""For each figure of a run, its label and how it is written."""
_ABOVE_THE_LIMIT = (
    "A share can pass 100%: the limit assumes one read of the weights for each token of a reply, "
    "at the rates that torch reached here. Speculation gets several tokens from one read, and the "
    "backend's kernels can be faster than torch's."
)


def print_table(results: dict[str, Any]) -> None:
    runs = results["runs"]
    table = Table("clients", *(str(run["clients"]) for run in runs), box=None, pad_edge=False)
    for key, (label, show) in _ROWS.items():
        table.add_row(label, *("unknown" if run[key] is None else show(run[key]) for run in runs))

    console = Console(markup=False, highlight=False, emoji=False)
    console.print(results["model"], table, "Times are the 50th / 90th / 99th percentile.", sep="\n")
    if limit := results["hardware_limit"]:
        gigabytes = limit["bytes_per_second"] / 1e9
        gigaflops = limit["flops"] / 1e9
        console.print(f"The limit is {gigabytes:.0f} GB/s and {gigaflops:.0f} GFLOP/s.")
    if any(round(run["share_of_hardware_limit"] or 0, 2) > 1 for run in runs):
        console.print(_ABOVE_THE_LIMIT)


def draw(results: dict[str, Any], path: Path) -> None:
    """Throughput and two latencies, over the number of clients."""
    from matplotlib.figure import Figure

    runs = results["runs"]
    clients = [str(run["clients"]) for run in runs]
    figure = Figure(figsize=(11, 3.5), layout="constrained")
    figure.suptitle(results["model"], parse_math=False)

    keys = ("output_tokens_per_second", "first_token_ms", "between_tokens_ms")
    for axes, key in zip(figure.subplots(1, len(keys)), keys, strict=True):
        values = [run[key] for run in runs]
        if key.endswith("_ms"):
            _plot_percentiles(axes, clients, values)
        else:
            axes.bar(clients, values)
        title, _ = _ROWS[key]
        axes.set(xlabel="clients", title=title, ylim=(0, None))
    figure.savefig(path)


def _plot_percentiles(axes: Any, clients: list[str], runs: list[dict[str, float] | None]) -> None:
    for percent in PERCENTILES:
        name = f"p{percent}"
        axes.plot(clients, [run[name] if run else None for run in runs], marker="o", label=name)
    axes.legend()
