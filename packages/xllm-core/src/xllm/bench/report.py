"""A benchmark's results as a table or a picture."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

from rich.console import Console
from rich.table import Table

from xllm.console import size


def _spread(percentiles: dict[str, float]) -> str:
    return " / ".join(
        f"{value:.0f}" if value >= 100 else f"{value:.1f}" for value in percentiles.values()
    )


_ROWS: dict[str, tuple[str, Callable[[Any], str]]] = {
    "requests": ("requests", str),
    "seconds": ("seconds", "{:.2f}".format),
    "output_tokens_per_second": ("output tokens/s", "{:.1f}".format),
    "total_tokens_per_second": ("all tokens/s", "{:.1f}".format),
    "first_token_ms": ("first token, ms", _spread),
    "between_tokens_ms": ("between tokens, ms", _spread),
    "request_ms": ("whole request, ms", _spread),
    "share_of_hardware_limit": ("share of the limit", "{:.0%}".format),
    "peak_device_memory_bytes": ("peak device memory", size),
}


def print_table(results: dict[str, Any]) -> None:
    runs, console = results["runs"], Console(markup=False, highlight=False, emoji=False)
    table = Table("clients", *(str(run["clients"]) for run in runs), box=None, pad_edge=False)
    for key, (label, show) in _ROWS.items():
        table.add_row(label, *("unknown" if run[key] is None else show(run[key]) for run in runs))
    console.print(results["model"], table, "Times are the 50th / 90th / 99th percentile.", sep="\n")
    if limit := results["hardware_limit"]:
        console.print(
            f"The limit is {limit['bytes_per_second'] / 1e9:.0f} GB/s and {limit['flops'] / 1e9:.0f} GFLOP/s."
        )


def draw(results: dict[str, Any], path: Path) -> None:
    from matplotlib.figure import Figure

    runs, figure = results["runs"], Figure(figsize=(11, 3.5), layout="constrained")
    clients = [str(run["clients"]) for run in runs]
    figure.suptitle(results["model"], parse_math=False)
    for axes, key in zip(
        figure.subplots(1, 3),
        ("output_tokens_per_second", "first_token_ms", "between_tokens_ms"),
        strict=True,
    ):
        if key.endswith("_ms"):
            for rank in ("p50", "p90", "p99"):
                axes.plot(
                    clients, [(run[key] or {}).get(rank) for run in runs], marker="o", label=rank
                )
            axes.legend()
        else:
            axes.bar(clients, [run[key] for run in runs])
        axes.set(xlabel="clients", title=_ROWS[key][0], ylim=(0, None))
    figure.savefig(path)
