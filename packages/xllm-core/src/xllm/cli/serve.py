"""Serve a model over HTTP."""

import argparse
import os
import socket

from xllm.cli.flags import Parser, add_model, add_settings, given, load_model
from xllm.console import log
from xllm.errors import ConfigError
from xllm.server.settings import ServerConfig


def add_arguments(parser: Parser) -> None:
    add_settings(parser, ServerConfig, "server")
    add_model(parser)


def run(arguments: argparse.Namespace) -> int:
    config = ServerConfig(
        **{"api_key": os.environ.get("XLLM_API_KEY"), **given(arguments, ServerConfig)}
    )
    with _bind(config.host, config.port) as listener:
        llm = load_model(arguments)
        from xllm.server.process import serve

        if failure := serve(llm, config, listener):
            log.error("exiting", reason=failure)
            os._exit(1)  # a hung device would hold up a normal exit for ever
    return 0


def _bind(host: str, port: int) -> socket.socket:
    """Before the model loads, so that a port in use is reported at once. Connections are refused until it is ready."""
    try:
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        listener = socket.socket(family, socket.SOCK_STREAM, socket.IPPROTO_TCP)
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        listener.bind((host, port))
    except OSError as error:
        raise ConfigError(f"cannot listen on {host} port {port}: {error.strerror}") from error
    return listener
