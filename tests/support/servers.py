"""Servers on loopback, in a thread or as a process."""

import json
import os
import socket
import subprocess
import sys
import threading
import time
from contextlib import contextmanager

import httpx
import psutil
from prometheus_client.parser import text_string_to_metric_families

from xllm.server.hosting import HostedModel, HostedModels
from xllm.server.process import Server
from xllm.server.service import Service
from xllm.server.settings import ServerConfig


def until(condition, seconds=30):
    """Wait for `condition()` to be true, and return it."""
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.01)
    return result


def is_alive(process):
    """Whether a `psutil.Process` has yet to exit."""
    try:
        return process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


@contextmanager
def in_thread(*llms, **settings):
    """Yields a client."""
    config = ServerConfig(**{"drain_timeout": 0, **settings})
    hosted = [HostedModel.of(llm, config) for llm in llms]
    server = Server(Service(HostedModels(hosted, config.max_loaded_models), config))
    with socket.create_server(("127.0.0.1", 0)) as listener:
        url = f"http://127.0.0.1:{listener.getsockname()[1]}"
        thread = threading.Thread(target=server.run, args=([listener],))
        thread.start()
        try:
            with httpx.Client(base_url=url, timeout=60) as client:
                yield client
        finally:
            server.should_exit = True
            thread.join()


def child_environment():
    """Children see the plugins that a test has installed."""
    return {**os.environ, "PYTHONPATH": os.pathsep.join(filter(None, sys.path))}


@contextmanager
def as_process(log, *flags):
    """Yields the process and a client. Its JSON log goes to the file `log`."""
    command = [sys.executable, "-m", "xllm", "serve", "--port=0", "--log_format=json"]
    command += map(str, flags)
    with (
        log.open("w") as stream,
        subprocess.Popen(command, stderr=stream, env=child_environment()) as process,
    ):

        def ready():
            assert process.poll() is None, log.read_text()
            return next((line["url"] for line in log_lines(log) if line["event"] == "ready"), None)

        try:
            with httpx.Client(base_url=until(ready, 180), timeout=120) as client:
                yield process, client
        finally:
            process.kill()


def log_lines(log):
    """The lines of a JSON log that have been written whole."""
    lines = log.read_text().splitlines(keepends=True)
    return [json.loads(line) for line in lines if line.endswith("\n")]


def events(response):
    """The JSON events of a stream."""
    assert response.status_code == 200, response.text
    lines = response.text.split("\n")
    return [json.loads(line.removeprefix("data: ")) for line in lines if line.startswith("data: {")]


def metrics(client, **options):
    """The server's metrics, by keys such as `xllm_requests_total:ok`."""
    families = text_string_to_metric_families(client.get("/metrics", **options).text)
    return {
        ":".join([sample.name, *sample.labels.values()]): sample.value
        for family in families
        for sample in family.samples
    }


def connect(client, data=b"", receive_buffer=None):
    """A plain connection to the client's server, on which `data` has been sent."""
    connection = socket.socket()
    connection.settimeout(30)
    if receive_buffer:
        connection.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, receive_buffer)
    connection.connect(("127.0.0.1", client.base_url.port))
    connection.sendall(data)
    return connection


def post_head(path, length):
    """The head of a POST request, with the API key `k`."""
    lines = [
        f"POST {path} HTTP/1.1",
        "Host: x",
        "Authorization: Bearer k",
        "Content-Type: application/json",
        f"Content-Length: {length}",
    ]
    return "\r\n".join([*lines, "", ""]).encode()


def send_post(client, path, body, receive_buffer=None):
    """Send a request, and leave the reply unread. Returns the connection."""
    data = json.dumps(body).encode()
    return connect(client, post_head(path, len(data)) + data, receive_buffer)
