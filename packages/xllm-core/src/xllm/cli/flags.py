"""Flags, made from the classes that hold the settings."""

import argparse
import json
import os
import re
import typing
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, NoReturn

import attrs

from xllm import vllm_names
from xllm.checks import parse_size
from xllm.config import EngineConfig
from xllm.console import showing_waits
from xllm.distributed.placement import follows
from xllm.errors import ConfigError
from xllm.vllm_names import SHORT_FLAGS, Word, translate
from xllm.waits import waiting_for
from xllm.worker.heap import loading

if TYPE_CHECKING:
    from xllm.llm import LLM

_BOOLEANS = {"true": True, "1": True, "yes": True, "false": False, "0": False, "no": False}
_TAKE_SEVERAL = ("--lora-modules",)


class Parser(argparse.ArgumentParser):
    """An argument parser that also takes flags as gflags spells them.

    Underscores stand for dashes, and a switch is `--x`, `--x=false`, `--x false`, `--no-x` or
    `--nox`.
    """

    def __init__(self, **options: Any) -> None:
        super().__init__(allow_abbrev=False, **options)
        self.switches: set[str] = set()
        self.vllm_words: tuple[Word, ...] = ()

    def error(self, message: str) -> NoReturn:
        self.exit(2, f"{self.prog}: error: {message}\n")

    def parse_known_args(self, args: Any = None, namespace: Any = None) -> Any:
        next_words = [*args[1:], ""]
        words = list(map(self._normalize, args, next_words))
        arguments, unknown = super().parse_known_args(words, namespace)

        values = vars(arguments)
        given = {name: value for name, value in values.items() if value is not None}
        values.update(dict.fromkeys(word.name for word in self.vllm_words))
        try:
            values.update(translate(given, self.vllm_words))
        except ConfigError as error:
            self.error(str(error))
        return arguments, unknown

    def add_vllm_flags(self, words: tuple[Word, ...]) -> None:
        """They are left out of the help, and translated as they are parsed."""
        for word in words:
            flag = f"--{word.name.replace('_', '-')}"
            if flag not in self._option_string_actions:
                self.add_argument(flag, help=argparse.SUPPRESS, **_VLLM_VALUES[word.takes])
            elif word.name == "seed":  # of this command's requests
                continue
            if word.takes == "switch":
                self.switches.add(flag)
            self.vllm_words += (word,)

    def _normalize(self, word: str, next_word: str) -> str:
        """The word as argparse takes it: with dashes, and with a value for a bare switch."""
        name, equals, value = word.partition("=")
        name = SHORT_FLAGS.get(name, name).replace("_", "-")
        if not name.startswith("--"):
            return word
        switch = re.sub("^--no-?", "--", name)
        if equals or switch not in self.switches:
            return name + equals + value

        if switch != name:
            return f"{switch}=false"
        return name if next_word.lower() in _BOOLEANS else f"{switch}=true"


def add_settings(parser: Parser, settings: type, title: str) -> None:
    """Add a flag for each field of an attrs class that has a help text."""
    group = parser.add_argument_group(title)
    for field in attrs.fields(settings):
        if "help" not in field.metadata:
            continue

        flag = f"--{field.name.replace('_', '-')}"
        type_arguments = typing.get_args(field.type)  # of `X | None` or `tuple[X, ...]`
        kind = type_arguments[0] if type_arguments else field.type
        repeats = typing.get_origin(field.type) is tuple
        if kind is bool:
            parser.switches.add(flag)

        doc = field.metadata["help"]
        if field.default not in (None, "", ()):
            doc += f" (default: {str(field.default).lower()})"
        takes_several = flag in _TAKE_SEVERAL
        group.add_argument(
            flag,
            action="extend" if takes_several else "append" if repeats else "store",
            nargs="+" if takes_several else None,
            type=_PARSERS.get(kind, kind),
            metavar=kind.__name__.upper(),
            help=doc,
        )


def given(arguments: argparse.Namespace, settings: type) -> dict[str, Any]:
    """The fields of `settings` whose flags are on the command line."""
    names = [field.name for field in attrs.fields(settings) if "help" in field.metadata]
    values = {name: getattr(arguments, name) for name in names}
    return {name: value for name, value in values.items() if value is not None}


def add_model(parser: Parser) -> None:
    parser.add_argument(
        "model",
        nargs="?",
        metavar="MODEL",
        help="a name on the Hugging Face hub, a folder, or a GGUF file",
    )
    parser.add_argument("--model", dest="model_flag", metavar="MODEL", help="the model, as a flag")
    parser.add_argument("--devices", dest="device", help=argparse.SUPPRESS)
    parser.add_argument(
        "--device-id",
        type=int,
        default=-1,
        metavar="INDEX",
        help="device index, as in --device cuda:INDEX",
    )
    add_settings(parser, EngineConfig, "engine")
    parser.add_vllm_flags(vllm_names.ENGINE)


def add_url(parser: Parser) -> None:
    parser.add_argument(
        "--url", help="a server to use in place of a local model, such as http://127.0.0.1:8000"
    )
    parser.add_argument(
        "--api-key",
        default=os.environ.get("XLLM_API_KEY"),
        help="API key of the server at --url (default: XLLM_API_KEY)",
    )


def engine_settings(arguments: argparse.Namespace) -> dict[str, Any]:
    """The keywords for `LLM`, checked as far as is possible without loading anything."""
    names = {arguments.model, arguments.model_flag} - {None}
    if len(names) != 1:
        raise ConfigError(
            "name one model: a name on the Hugging Face hub, a folder, or a GGUF file"
        )
    settings = {"model": names.pop(), **given(arguments, EngineConfig)}
    if arguments.device_id >= 0:
        backend = (arguments.device or os.environ.get("XLLM_DEVICE") or "auto").partition(":")[0]
        settings["device"] = f"{backend}:{arguments.device_id}"
    EngineConfig(**settings)
    return settings


def load_model(arguments: argparse.Namespace, *, asleep: bool = False) -> "LLM":
    settings = engine_settings(arguments)
    is_first_rank = not follows(EngineConfig(**settings))
    with showing_waits(f"Starting {settings['model']}", show=is_first_rank), loading():
        with waiting_for("Importing torch"):
            import torch

            from xllm.backend import host_threads
            from xllm.llm import LLM

        # torch's default ignores a container's CPU quota.
        torch.set_num_threads(min(torch.get_num_threads(), host_threads()))
        return LLM(**settings, asleep=asleep)


def follow_if_asked(arguments: argparse.Namespace) -> None:
    """Run as a follower and exit, on a rank other than 0. Such a rank opens no port or file."""
    parallel = max(getattr(arguments, name, None) or 1 for name in ("tp_size", "nnodes")) > 1
    if parallel and follows(EngineConfig(**engine_settings(arguments))):
        load_model(arguments)


def _boolean(word: str) -> bool:
    if word.lower() not in _BOOLEANS:
        raise argparse.ArgumentTypeError(f"must be true or false, not {word!r}")
    return _BOOLEANS[word.lower()]


def _integer(word: str) -> int:
    size = -1 if word == "auto" else parse_size(word)
    if not isinstance(size, int):
        problem = f"must be an integer, or a size such as 4k or 2GiB, not {word!r}"
        raise argparse.ArgumentTypeError(problem)
    return size


def _json_or_text(word: str) -> Any:
    try:
        return json.loads(word)
    except ValueError:
        return word


_PARSERS: dict[type, Callable[[str], Any]] = {bool: _boolean, int: _integer}
_VLLM_VALUES: dict[str, dict[str, Any]] = {
    "value": {"type": _json_or_text},
    "several": {"action": "extend", "nargs": "+"},
    "switch": {"type": _boolean},
}
