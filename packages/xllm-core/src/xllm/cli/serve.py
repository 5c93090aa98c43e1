"""Serve one model, or several, over HTTP."""

import os
import socket
import threading
from argparse import Namespace
from pathlib import Path
from typing import TYPE_CHECKING

from xllm import vllm_names
from xllm.cli.flags import Parser, add_model, add_settings, given, load_model
from xllm.console import log, showing_waits
from xllm.errors import ConfigError
from xllm.server.settings import ServerConfig
from xllm.worker import heap

if TYPE_CHECKING:
    from xllm.server.hosting import HostedModels

_EXIT_SECONDS = 3
"""How long the engine and the request threads get to stop once the server has."""


def add_arguments(parser: Parser) -> None:
    add_settings(parser, ServerConfig, "server")
    add_model(parser)
    parser.add_vllm_flags(vllm_names.SERVER)
    parser.add_argument("more_models", nargs="*", metavar="MODEL", help="further models")
    parser.add_argument(
        "--config", type=Path, metavar="FILE", help="YAML with flags, and with a list of models"
    )
    parser.set_defaults(entries=[])


def run(arguments: Namespace) -> int:
    heap.limit_arenas()
    config = server_config(arguments)
    with _bind(config.host, config.port) as listener:
        models = _load_models(_for_each_model(arguments), config)
        with heap.loading():
            from xllm.server.process import serve

        failure = serve(models, config, listener)

    status = 1 if failure else 0
    watchdog = threading.Timer(_EXIT_SECONDS, os._exit, [status])
    watchdog.daemon = True
    watchdog.start()

    if failure:
        log.error("exiting", reason=failure)
    for model in models.all:
        model.llm.close()
    if failure:
        os._exit(status)  # a hung device would hold up a normal exit for ever
    return status


def server_config(arguments: Namespace) -> ServerConfig:
    settings = given(arguments, ServerConfig)
    settings.setdefault("api_key", _keys_from_environment())
    if "XLLM_ADMIN_KEY" in os.environ:
        settings.setdefault("admin_key", os.environ["XLLM_ADMIN_KEY"])
    return ServerConfig(**settings)


def _for_each_model(arguments: Namespace) -> list[Namespace]:
    others = [Namespace(**vars(arguments) | {"model": name}) for name in arguments.more_models]
    return arguments.entries or [arguments, *others]


def _load_models(entries: list[Namespace], config: ServerConfig) -> "HostedModels":
    """Every model's settings and small files are checked before any weights are read."""
    for entry in entries:
        entry.engine_mode = entry.engine_mode or "auto"
    loads_now = len(entries) == 1 and not entries[0].lazy_load
    llms = [load_model(entry, asleep=not loads_now) for entry in entries]

    with showing_waits("Starting the server"), heap.loading():
        from xllm.server.hosting import HostedModel, HostedModels

        hosted = list(map(HostedModel.of, llms, map(server_config, entries)))
        models = HostedModels(hosted, config.max_loaded_models)
        models.load_at_start()
    return models


def _keys_from_environment() -> list[str]:
    """A variable that is set but empty gives an empty key, which is refused: not an open server."""
    keys = []
    if "XLLM_API_KEY" in os.environ:
        keys.append(os.environ["XLLM_API_KEY"])
    if "XLLM_API_KEYS" in os.environ:
        keys += os.environ["XLLM_API_KEYS"].replace(",", " ").split() or [""]
    return keys


def _bind(host: str, port: int) -> socket.socket:
    """A socket that holds the port, but refuses connections until the server listens on it.

    It is made before the model loads, so that a port in use is reported at once.
    """
    try:
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        listener = socket.socket(family, socket.SOCK_STREAM, socket.IPPROTO_TCP)
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        listener.bind((host, port))
    except OSError as error:
        raise ConfigError(f"cannot listen on {host} port {port}: {error.strerror}") from error
    return listener
