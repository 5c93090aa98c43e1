"""Run a JSONL file of requests in OpenAI's batch format."""

import argparse
import asyncio
import sys
from pathlib import Path

from xllm.cli.flags import Parser, add_model, load_model


def add_arguments(parser: Parser) -> None:
    parser.add_argument("-i", "--input", "--input-file", type=Path, required=True, metavar="FILE")
    parser.add_argument(
        "-o",
        "--output",
        "--output-file",
        type=Path,
        required=True,
        metavar="FILE",
        help="resumed if it exists",
    )
    add_model(parser)


def run(arguments: argparse.Namespace) -> int:
    from xllm.server.batch_files import Results, read_lines

    lines = read_lines(arguments.input)
    with Results(arguments.output, arguments.input) as results:
        pending = [line for line in lines if line.id not in results.done]
        llm = load_model(arguments)
        from xllm.server.batch import run_batch

        asyncio.run(run_batch(llm, pending, results))
    before = len(lines) - len(pending)
    print(
        f"{results.succeeded} succeeded, {results.failed} failed, {before} were done before",
        file=sys.stderr,
    )
    return 0
