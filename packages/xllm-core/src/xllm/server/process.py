"""The server's life: listen, watch the engine, drain, exit."""

import asyncio
import signal
import socket
import time

import uvicorn

from xllm.console import log
from xllm.llm import LLM
from xllm.server.app import create_app
from xllm.server.handler import Service
from xllm.server.settings import ServerConfig

LINGER_SECONDS = 5
"""How long a server whose engine has failed goes on answering 503, so that its clients hear why."""


def serve(llm: LLM, config: ServerConfig, listener: socket.socket) -> str | None:
    """Serve until a signal, or until the engine fails, in which case the reason is returned."""
    if llm.kind != "embedding":
        llm.input_processor.replies.grammars.warm_up()  # now, since that would stall every stream
    server = _Server(Service(llm, config))
    for number in (
        signal.SIGINT,
        signal.SIGTERM,
    ):  # uvicorn raises the signal again once it has drained
        signal.signal(number, server.handle_exit)
    server.run([listener])
    return server.failure


class _Server(uvicorn.Server):
    def __init__(self, service: Service) -> None:
        options = uvicorn.Config(
            create_app(service),
            lifespan="off",
            ws="none",
            log_config=None,
            access_log=False,
            server_header=False,
            timeout_keep_alive=75,  # longer than clients and load balancers keep an idle connection
            timeout_graceful_shutdown=int(service.config.drain_timeout) + LINGER_SECONDS,
        )
        super().__init__(options)
        self._service, self._exit_at = service, float("inf")
        self.failure: str | None = None

    async def startup(self, sockets: list[socket.socket] | None = None) -> None:
        await super().startup(sockets)
        for listener in sockets or ():
            host, port = listener.getsockname()[:2]
            url = f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"
            log.info("ready", url=url, model=self._service.served.name)

    async def on_tick(self, counter: int) -> bool:
        if self.failure is None and (
            failure := self._service.llm.failure(self._service.config.step_timeout)
        ):
            self.failure, self._exit_at = failure, time.monotonic() + LINGER_SECONDS
        return await super().on_tick(counter) or time.monotonic() > self._exit_at

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        service, loop = self._service, asyncio.get_running_loop()
        log.info("draining", requests=service.active)
        loop.call_later(
            service.config.drain_timeout, service.llm.close
        )  # which fails what is left, in good form
        await super().shutdown(sockets)
