"""Start a new backend, check one against the reference, or validate one on its hardware."""

import argparse
import json
import re
from importlib import resources
from pathlib import Path
from string import Template
from typing import TYPE_CHECKING

import attrs
from rich.console import Console
from rich.table import Table

from xllm.backend import API_VERSION
from xllm.backend.discovery import discover, select
from xllm.cli.flags import Parser
from xllm.config import EngineConfig
from xllm.console import progress_bar
from xllm.errors import ConfigError
from xllm.validation.runner import STAGE_SECONDS, STAGES, validate
from xllm.validation.stage import Job

if TYPE_CHECKING:
    from xllm.conformance import Result
    from xllm.conformance.timing import Timing

_RESERVED_NAMES = ("auto", "core", "reference")
_FILES = {
    "pyproject.toml": "pyproject.toml",
    "README.md": "README.md",
    "noxfile.py": "noxfile.py",
    "detection.py": "src/xllm_$name/__init__.py",
    "hooks.py": "src/xllm_$name/hooks.py",
    "test.py": "tests/test_conformance.py",
}


def add_arguments(parser: Parser) -> None:
    actions = parser.add_subparsers(required=True, metavar="ACTION")
    new = actions.add_parser("new", help="write an installable package, xllm-NAME/")
    new.add_argument("name", metavar="NAME")
    new.set_defaults(action=_new)
    check = actions.add_parser("check", help="test every hook of an installed plugin")
    check.add_argument("device", metavar="NAME[:INDEX]")
    check.add_argument("--dtype", default="auto", help="default: bfloat16 if the backend has it")
    check.add_argument("--plugin-options", metavar="JSON", help="as for `xllm serve`")
    check.add_argument("--no-timing", action="store_true", help="skip the comparison of speed")
    check.add_argument("--json", action="store_true", help="print a list of objects")
    check.set_defaults(action=_check)
    _add_validate(actions.add_parser("validate", help="test and time a backend on its hardware"))


def _add_validate(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("device", metavar="NAME[:INDEX]")
    parser.add_argument("--dtype", default="auto", help="default: bfloat16 if the backend has it")
    parser.add_argument("--plugin-options", metavar="JSON", help="as for `xllm serve`")
    parser.add_argument("--small", action="store_true", help="use tiny models, to try it all")
    parser.add_argument(
        "--stages", metavar="NAME,NAME,...", help=f"default: all of {', '.join(STAGES)}"
    )
    parser.add_argument(
        "--stage-timeout",
        type=float,
        default=STAGE_SECONDS,
        metavar="SECONDS",
        help=f"a stage is killed after this (default: {STAGE_SECONDS})",
    )
    parser.add_argument(
        "--report",
        type=Path,
        default=Path("xllm-validation.json"),
        metavar="FILE",
        help="where the JSON report goes (default: xllm-validation.json)",
    )
    parser.set_defaults(action=_validate)


def run(arguments: argparse.Namespace) -> int:
    return int(arguments.action(arguments))


def _new(arguments: argparse.Namespace) -> int:
    name = arguments.name
    if not re.fullmatch("[a-z]([a-z0-9_]*[a-z0-9])?", name) or name in _RESERVED_NAMES:
        rule = "lowercase letters, digits and _, and not auto, core or reference"
        raise ConfigError(f"a backend's name is {rule}: {name!r}")
    root = Path(f"xllm-{name}")
    if root.exists():
        raise ConfigError(f"{root} exists already")

    templates = resources.files("xllm.cli") / "template"
    for source, target in _FILES.items():
        template = Template((templates / f"{source}.txt").read_text())
        path = root / Template(target).substitute(name=name)
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(template.substitute(name=name, api_version=API_VERSION))
    (root / f"src/xllm_{name}/py.typed").touch()

    print(f"Wrote {root}/. Next: pip install -e ./{root} && xllm backend check {name}")
    return 0


def _check(arguments: argparse.Namespace) -> int:
    from xllm import conformance

    options = EngineConfig(model="", plugin_options=arguments.plugin_options or {}).plugin_options
    results = []
    with progress_bar() as bar:
        for name in bar.track(conformance.CHECKS, description="Checking"):
            result = conformance.check(
                arguments.device,
                name,
                dtype=arguments.dtype,
                timed=not arguments.no_timing,
                plugin_options=options,
            )
            results.append(result)

    if arguments.json:
        print(json.dumps([attrs.asdict(result) for result in results], indent=2))
    else:
        _print_table(results)
    return int(any(result.status == "failed" for result in results))


def _validate(arguments: argparse.Namespace) -> int:
    names = arguments.stages.split(",") if arguments.stages else list(STAGES)
    if unknown := [name for name in names if name not in STAGES]:
        raise ConfigError(f"there is no stage {unknown[0]!r}; there are: {', '.join(STAGES)}")
    if not 0 < arguments.stage_timeout < 1e6:
        raise ConfigError("--stage-timeout must be above 0 and below a million seconds")

    options = arguments.plugin_options or {}
    config = EngineConfig(model="", dtype=arguments.dtype, plugin_options=options)
    plugin, index = select(discover(), arguments.device, options=config.plugin_options)
    job = Job(
        device=f"{plugin.name}:{index}",
        dtype=config.dtype,
        plugin_options=dict(config.plugin_options),
        small=arguments.small,
    )
    stages = {name: stage for name, stage in STAGES.items() if name in names}
    return int(not validate(job, stages, arguments.report, arguments.stage_timeout))


def _print_table(results: list["Result"]) -> None:
    titles = "op", "result", "error", "ms (range)", "reference", "speed", ""
    table = Table(*titles, box=None, pad_edge=False)
    for result in results:
        table.add_row(
            result.name,
            result.status,
            "" if result.error is None else f"{result.error:.1e}",
            _milliseconds(result.time),
            _milliseconds(result.reference_time),
            "" if result.speedup is None else f"{result.speedup:.2f}x",
            result.detail,
            style="red" if result.status == "failed" else None,
        )
    Console(markup=False, highlight=False, emoji=False).print(table)


def _milliseconds(timing: "Timing | None") -> str:
    if timing is None:
        return ""
    median, fastest, slowest = (f"{1000 * seconds:.3g}" for seconds in attrs.astuple(timing))
    return f"{median} ({fastest}-{slowest})"
