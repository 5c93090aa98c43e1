"""List the backends and extensions, and show which would be used."""

import argparse
import json
import platform
from contextlib import closing
from typing import Any

from rich.console import Console
from rich.table import Table

from xllm.backend import Extension
from xllm.backend.discovery import Plugin, discover, select
from xllm.cli.flags import Parser
from xllm.console import size
from xllm.errors import BackendError, describe
from xllm.worker.heap import loading

Row = dict[str, Any]


def add_arguments(parser: Parser) -> None:
    parser.add_argument("--device", metavar="NAME[:INDEX]", help="as for `xllm serve`")
    parser.add_argument("--json", action="store_true", help="print a list of objects")


@loading()
def run(arguments: argparse.Namespace) -> int:
    plugins = discover()
    try:
        backend, index = select(plugins, arguments.device)
    except BackendError:
        _print(plugins, {}, as_json=arguments.json)
        raise
    selected = {plugin.name: index for plugin in (backend, *backend.extensions)}
    _print(plugins, selected, as_json=arguments.json)
    return 0


def _print(plugins: list[Plugin], selected: dict[str, int], *, as_json: bool) -> None:
    """`selected` has the device index of each plugin that would be used."""
    host = _describe_host()
    rows = []
    for plugin in plugins:
        row = _describe(plugin, selected.get(plugin.name, 0))
        rows.append({**row, "selected": plugin.name in selected, "host": host})
    if as_json:
        print(json.dumps(rows, indent=2))
    else:
        _print_table(rows, host)


def _describe_host() -> Row:
    import torch

    return {
        "architecture": platform.machine(),
        "python": platform.python_version(),
        "torch": str(torch.__version__),
        "cxx11_abi": torch.compiled_with_cxx11_abi(),
    }


def _describe(plugin: Plugin, index: int) -> Row:
    from xllm.backend.active import Backend

    declared = plugin.declared
    row = {
        "name": plugin.name,
        "available": declared.available,
        "reason": declared.reason,
        "priority": declared.priority,
        "devices": [],
        "memory": {"free": None, "total": None},
        "ops": [],
        "extends": None,
    }
    if isinstance(declared, Extension):
        return row | {"extends": declared.extends or "any backend"}
    if not declared.available:
        return row

    row["devices"] = list(declared.devices)
    try:
        with closing(Backend(plugin, index)) as backend:
            memory = backend.memory_info()
    except Exception as error:
        return row | {"available": False, "reason": describe(error)}
    return row | {"ops": backend.served, "memory": {"free": memory.free, "total": memory.total}}


def _print_table(rows: list[Row], host: Row) -> None:
    table = Table("backend", "priority", "status", "details", box=None, pad_edge=False)
    for row in rows:
        status = "available" if row["available"] else "unavailable"
        table.add_row(
            row["name"],
            str(row["priority"]),
            "selected" if row["selected"] and row["available"] else status,
            _details(row),
            style="bold" if row["selected"] else None,
        )

    console = Console(markup=False, highlight=False, emoji=False)
    console.print(table)
    abi = "on" if host["cxx11_abi"] else "off"
    versions = f"Python {host['python']}, torch {host['torch']}"
    console.print(f"\n{host['architecture']}, {versions}, C++11 ABI {abi}")


def _details(row: Row) -> str:
    if not row["available"]:
        return str(row["reason"])
    if row["extends"]:
        return f"an extension of {row['extends']}"
    free, total = ("unknown" if count is None else size(count) for count in row["memory"].values())
    ops = ", ".join("any op" if op == "op" else op for op in row["ops"]) or "no op"
    return f"{', '.join(row['devices'])}; {free} free of {total}\nserves {ops}"
