"""List the backends, and show which one would be used."""

import argparse
import json
import platform
from typing import Any

from rich.console import Console
from rich.table import Table

from xllm.backend.discovery import Plugin, discover, select
from xllm.cli.flags import Parser, loading
from xllm.console import size
from xllm.errors import BackendError, describe


def add_arguments(parser: Parser) -> None:
    parser.add_argument("--device", metavar="NAME[:INDEX]", help="as for `xllm serve`")
    parser.add_argument("--json", action="store_true", help="print a list of objects")


@loading()
def run(arguments: argparse.Namespace) -> int:
    import torch

    plugins, chosen, index, problem = discover(), None, 0, None
    try:
        chosen, index = select(plugins, arguments.device)
    except BackendError as error:
        problem = error
    host = {
        "architecture": platform.machine(),
        "python": platform.python_version(),
        "torch": str(torch.__version__),
        "cxx11_abi": torch.compiled_with_cxx11_abi(),
    }
    rows = [
        {**_describe(p, index if p is chosen else 0), "selected": p is chosen, "host": host}
        for p in plugins
    ]
    if arguments.json:
        print(json.dumps(rows, indent=2))
    else:
        _print_table(rows, host)
    if problem:
        raise problem
    return 0


def _describe(plugin: Plugin, index: int) -> dict[str, Any]:
    from xllm.backend.active import Backend

    found = plugin.detection
    row = {
        "name": plugin.name,
        "available": found.available,
        "reason": found.reason,
        "priority": found.priority,
    }
    row |= {"devices": list(found.devices), "memory": {"free": None, "total": None}, "ops": []}
    if found.available:
        try:
            backend = Backend(plugin, index)
            memory = backend.memory_info()
            row |= {"ops": backend.served, "memory": {"free": memory.free, "total": memory.total}}
        except Exception as error:
            row |= {"available": False, "reason": describe(error)}
    return row


def _print_table(rows: list[dict[str, Any]], host: dict[str, Any]) -> None:
    table = Table("backend", "priority", "status", "details", box=None, pad_edge=False)
    for row in rows:
        status, details = "unavailable", row["reason"]
        if row["available"]:
            free, total = (
                "unknown" if count is None else size(count) for count in row["memory"].values()
            )
            status = "selected" if row["selected"] else "available"
            details = f"{', '.join(row['devices'])}; {free} free of {total}\nserves {', '.join(row['ops']) or 'no op'}"
        table.add_row(
            row["name"],
            str(row["priority"]),
            status,
            details,
            style="bold" if row["selected"] else None,
        )
    console = Console(markup=False, highlight=False, emoji=False)
    console.print(table)
    abi = "on" if host["cxx11_abi"] else "off"
    console.print(
        f"\n{host['architecture']}, Python {host['python']}, torch {host['torch']}, C++11 ABI {abi}"
    )
