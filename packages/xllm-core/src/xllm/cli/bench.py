"""Measure throughput and latency, in process or against any OpenAI-compatible server."""

import argparse
import importlib.util
import json
from pathlib import Path

from xllm.bench.workload import Workload
from xllm.cli.flags import Parser, add_model, add_settings, add_url, given, load_model
from xllm.errors import ConfigError

_MAX_CLIENTS = 4096


def add_arguments(parser: Parser) -> None:
    add_url(parser)
    parser.add_argument(
        "--clients",
        type=_client_counts,
        default=[1, 16],
        metavar="N,N,...",
        help="numbers of concurrent clients, with a run for each (default: 1,16)",
    )
    parser.add_argument("--json", action="store_true", help="print JSON in place of the table")
    parser.add_argument(
        "--plot", type=Path, metavar="FILE", help="also write a chart, as .png, .svg or .pdf"
    )
    add_settings(parser, Workload, "workload")
    add_model(parser)


def run(arguments: argparse.Namespace) -> int:
    workload = Workload(**given(arguments, Workload))
    if arguments.plot:
        _check_plot(arguments.plot)
    from xllm.bench import measure, report, subjects

    subject: subjects.Subject
    if arguments.url:
        model = arguments.model or arguments.model_flag
        subject = subjects.Remote(arguments.url, model, arguments.api_key)
    else:
        subject = subjects.Local(load_model(arguments))
    results = measure.measure(subject, workload, arguments.clients)

    if arguments.json:
        print(json.dumps(results, indent=2))
    else:
        report.print_table(results)
    if arguments.plot:
        report.draw(results, arguments.plot)
    return 0


def _check_plot(path: Path) -> None:
    """Refuse now what would otherwise fail after all the runs."""
    if importlib.util.find_spec("matplotlib") is None:
        raise ConfigError("--plot needs matplotlib: pip install matplotlib")
    if path.suffix not in (".png", ".svg", ".pdf") or not path.parent.is_dir():
        raise ConfigError(
            f"--plot must name a .png, .svg or .pdf file in a folder that exists, not {path}"
        )


def _client_counts(text: str) -> list[int]:
    words = text.split(",")
    if not all(word.strip().isdecimal() and 0 < int(word) <= _MAX_CLIENTS for word in words):
        raise argparse.ArgumentTypeError(
            f"must be numbers from 1 to {_MAX_CLIENTS} with commas between them, not {text!r}"
        )
    return list(map(int, words))
