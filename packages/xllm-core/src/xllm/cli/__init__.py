"""The `xllm` command. A subcommand imports what is slow only once it runs."""

import argparse
import os
import signal
import sys
from collections.abc import Sequence

from importlib_metadata import version

from xllm.cli import backend, batch, bench, chat, devices, serve
from xllm.cli.config_file import apply_config
from xllm.cli.flags import Parser, follow_if_asked
from xllm.config import TORCH_ENVIRONMENT
from xllm.console import configure_logging, log
from xllm.errors import ConfigError, XllmError, describe

_COMMANDS = {
    "serve": serve,
    "chat": chat,
    "batch": batch,
    "bench": bench,
    "devices": devices,
    "backend": backend,
}
_ENVIRONMENT = {
    **TORCH_ENVIRONMENT,
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "TRANSFORMERS_VERBOSITY": "error",
}


def main() -> None:
    sys.exit(run(sys.argv[1:]))


def run(argv: Sequence[str]) -> int:
    """Run a command line, and return its exit status."""
    for name, value in _ENVIRONMENT.items():
        os.environ.setdefault(name, value)
    if argv and argv[0].startswith("--") and argv[0] not in ("--help", "--version"):
        argv = ["serve", *argv]  # flags alone start the server

    arguments = _parse(argv)
    json_logs = arguments.log_format == "json"
    configure_logging(arguments.log_level, json=json_logs)
    try:
        follow_if_asked(arguments)
        return int(arguments.run(arguments))
    except (XllmError, OSError) as error:
        if json_logs:
            log.error("cannot go on", reason=describe(error))
        else:
            print(f"xllm: error: {describe(error)}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 128 + signal.SIGINT


def _parse(argv: Sequence[str]) -> argparse.Namespace:
    parser = _parser()
    arguments = parser.parse_args(argv)
    if not getattr(arguments, "config", None):
        return arguments
    try:
        return apply_config(parser, argv, arguments)
    except ConfigError as error:
        parser.error(str(error))


def _parser() -> argparse.ArgumentParser:
    parser = Parser(
        prog="xllm",
        description="An LLM inference engine and server with a plugin for each accelerator.",
    )
    parser.add_argument("--version", action="version", version=f"xllm {version('xllm-core')}")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    for name, module in _COMMANDS.items():
        command = commands.add_parser(name, help=module.__doc__, description=module.__doc__)
        module.add_arguments(command)
        _add_log_flags(command, default_level="info" if module is serve else "warning")
        command.set_defaults(run=module.run)
    return parser


def _add_log_flags(parser: argparse.ArgumentParser, default_level: str) -> None:
    group = parser.add_argument_group("logs")
    group.add_argument(
        "--log-format",
        choices=["text", "json"],
        default=os.environ.get("XLLM_LOG_FORMAT", "text"),
        help="format of the logs on standard error (default: XLLM_LOG_FORMAT, or text)",
    )
    group.add_argument(
        "--log-level",
        choices=["debug", "info", "warning", "error"],
        default=default_level,
        type=str.lower,
        help=f"lowest level that is logged (default: {default_level})",
    )
