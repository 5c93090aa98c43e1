"""Serve a model over HTTP."""

import argparse
import os
import socket
import threading

from xllm.cli.flags import Parser, add_model, add_settings, given, load_model
from xllm.console import log
from xllm.errors import ConfigError
from xllm.server.settings import ServerConfig
from xllm.worker import heap

_EXIT_SECONDS = 3
"""How long the engine and the request threads get to stop once the server has."""


def add_arguments(parser: Parser) -> None:
    add_settings(parser, ServerConfig, "server")
    add_model(parser)


def run(arguments: argparse.Namespace) -> int:
    heap.limit_arenas()
    config = server_config(arguments)
    arguments.engine_mode = arguments.engine_mode or "auto"
    with _bind(config.host, config.port) as listener:
        llm = load_model(arguments)
        with heap.loading():
            from xllm.server.process import serve

        failure = serve(llm, config, listener)

    status = 1 if failure else 0
    watchdog = threading.Timer(_EXIT_SECONDS, os._exit, [status])
    watchdog.daemon = True
    watchdog.start()

    if failure:
        log.error("exiting", reason=failure)
    llm.close()
    if failure:
        os._exit(status)  # a hung device would hold up a normal exit for ever
    return status


def server_config(arguments: argparse.Namespace) -> ServerConfig:
    settings = given(arguments, ServerConfig)
    settings.setdefault("api_key", _keys_from_environment())
    return ServerConfig(**settings)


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
