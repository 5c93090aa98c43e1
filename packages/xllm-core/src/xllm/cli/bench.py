"""Measure throughput and latency, in process or against any OpenAI-compatible server."""

import argparse
import importlib.util
import json
import os
from pathlib import Path

from xllm.bench.workload import Workload
from xllm.cli.flags import Parser, add_model, add_settings, given, load_model
from xllm.errors import ConfigError


def add_arguments(parser: Parser) -> None:
    parser.add_argument(
        "--url", help="a server to measure in place of a local model, such as http://127.0.0.1:8000"
    )
    parser.add_argument(
        "--api-key",
        default=os.environ.get("XLLM_API_KEY"),
        help="for --url (default: XLLM_API_KEY)",
    )
    parser.add_argument(
        "--clients", type=_counts, default=[1, 16], help="a run for each of these (default: 1,16)"
    )
    parser.add_argument("--json", action="store_true", help="print JSON in place of the table")
    parser.add_argument(
        "--plot", type=Path, metavar="FILE", help="also draw the runs, as .png, .svg or .pdf"
    )
    add_settings(parser, Workload, "workload")
    add_model(parser)


def run(arguments: argparse.Namespace) -> int:
    workload = Workload(**given(arguments, Workload))
    if plot := arguments.plot:
        if importlib.util.find_spec("matplotlib") is None:
            raise ConfigError("--plot needs matplotlib: pip install matplotlib")
        if plot.suffix not in (".png", ".svg", ".pdf") or not plot.parent.is_dir():
            raise ConfigError(
                f"--plot must name a .png, .svg or .pdf file in a folder that exists, not {plot}"
            )
    from xllm.bench import measure, report, subjects

    subject: subjects.Subject
    if arguments.url:
        subject = subjects.Remote(
            arguments.url, arguments.model or arguments.model_flag, arguments.api_key
        )
    else:
        subject = subjects.Local(load_model(arguments))
    results = measure.measure(subject, workload, arguments.clients)
    if arguments.json:
        print(json.dumps(results, indent=2))
    else:
        report.print_table(results)
    if plot:
        report.draw(results, plot)
    return 0


def _counts(text: str) -> list[int]:
    words = text.split(",")
    if not all(word.strip().isdecimal() and 0 < int(word) <= 4096 for word in words):
        raise argparse.ArgumentTypeError(
            f"must be numbers from 1 to 4096 with commas between them, not {text!r}"
        )
    return list(map(int, words))
