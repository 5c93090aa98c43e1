"""The server's life: listen, watch the engine, drain, exit."""

import asyncio
import math
import signal
import socket
import sys
import time
from functools import partial
from typing import Any

import uvicorn

from xllm.console import log
from xllm.server.app import create_app
from xllm.server.connections import IDLE_SECONDS, ConnectionLimit, LimitedProtocol
from xllm.server.errors import ApiError
from xllm.server.hosting import HostedModels
from xllm.server.service import Service
from xllm.server.settings import ServerConfig
from xllm.worker import heap

LINGER_SECONDS = 5
"""How long a server whose engine has failed goes on answering 503, so that clients hear why."""
_FAREWELL_SECONDS = 2
"""How long the requests that outlast the drain get to send their errors."""
_TICKS_PER_SECOND = 10  # uvicorn's
_SWITCH_SECONDS = 0.001
"""How long a busy thread may keep the GIL from the engine, which takes it many times in a step."""
_ACCEPTS_PER_TURN = 32
"""uvloop accepts one connection for each listening descriptor in a turn of the loop. With only one,
a burst of connections would wait seconds for a busy loop."""


def serve(models: HostedModels, config: ServerConfig, listener: socket.socket) -> str | None:
    """Serve until a signal, or until an engine fails, in which case the reason is returned."""
    sys.setswitchinterval(_SWITCH_SECONDS)
    server = Server(Service(models, config))
    # uvicorn raises the signal again once it has drained, which would otherwise kill the process.
    signal.signal(signal.SIGINT, server.handle_exit)
    signal.signal(signal.SIGTERM, server.handle_exit)
    copies = [listener.dup() for _ in range(_ACCEPTS_PER_TURN - 1)]
    server.run([listener, *copies])  # which closes them all when it starts to drain
    return server.failure


class Server(uvicorn.Server):
    """uvicorn's server, with limits on connections. It stops when the engine fails."""

    def __init__(self, service: Service) -> None:
        config = service.config
        protocol: Any = partial(LimitedProtocol, ConnectionLimit(config.max_concurrent_requests))
        options = uvicorn.Config(
            create_app(service),
            http=protocol,
            lifespan="off",
            ws="none",
            proxy_headers=False,
            log_config=None,
            access_log=False,
            server_header=False,
            timeout_keep_alive=math.ceil(IDLE_SECONDS),
            timeout_graceful_shutdown=math.ceil(config.drain_timeout) + _FAREWELL_SECONDS,
        )
        super().__init__(options)
        self.failure: str | None = None
        self._service = service
        self._exit_at = math.inf

    async def startup(self, sockets: list[socket.socket] | None = None) -> None:
        await super().startup(sockets)
        if sockets:
            host, port = sockets[0].getsockname()[:2]
            url = f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"
            names = (model.name for model in self._service.models.all)
            log.info("ready", url=url, model=",".join(names))

    async def on_tick(self, counter: int) -> bool:
        """Returns whether to shut down."""
        if counter % _TICKS_PER_SECOND == 0:
            await asyncio.to_thread(heap.trim)
        if self.failure is None:
            self.failure = self._service.models.failure(self._service.config.step_timeout)
            if self.failure:
                self._exit_at = time.monotonic() + LINGER_SECONDS
        return await super().on_tick(counter) or time.monotonic() > self._exit_at

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        service = self._service
        log.info("draining", requests=service.active_requests)
        error = ApiError(503, "the server is shutting down")
        loop = asyncio.get_running_loop()
        loop.call_later(service.config.drain_timeout, service.fail_requests, error)
        await super().shutdown(sockets)
