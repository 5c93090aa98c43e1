"""The stages that send the same requests over HTTP, on loopback, to xllm and to vLLM."""

import json
import os
import socket
import subprocess
import sys
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from importlib.util import find_spec
from itertools import pairwise

import httpx

from xllm.bench.subjects import Remote, Timing
from xllm.config import TORCH_ENVIRONMENT
from xllm.errors import XllmError
from xllm.validation.models import LLAMA_1B, Request, batch_requests, model_folder, sized
from xllm.validation.stage import Finding, Job, checked
from xllm.validation.timing import against, one_stream_rate

_HOST = "127.0.0.1"
_POLL_SECONDS = 0.25
_EXIT_SECONDS = 10
_FIRST_REQUESTS = 48
_FIRST_TOKENS = 128
_VLLM_ENVIRONMENT = {
    "VLLM_NO_USAGE_STATS": "1",
    "DO_NOT_TRACK": "1",
    "VLLM_HOST_IP": _HOST,  # or it looks for its address by a route to the internet
}


def http(job: Job) -> Iterator[Finding]:
    options = json.dumps(job.plugin_options)
    flags = "--device", job.device, "--plugin-options", options, "--num-speculative-tokens", "0"
    return _serve_and_measure(job, ["xllm", "serve"], list(flags), dict(os.environ))


def vllm(job: Job) -> Iterator[Finding]:
    if find_spec("vllm") is None:
        yield Finding("vLLM", status="skipped", detail="it is not installed")
        return
    if not job.device.endswith(":0"):
        yield Finding("vLLM", status="skipped", detail="it would run on device 0")
        return

    inherited = {name: value for name, value in os.environ.items() if name not in TORCH_ENVIRONMENT}
    command = ["vllm.entrypoints.cli.main", "serve"]
    for finding in _serve_and_measure(job, command, [], inherited | _VLLM_ENVIRONMENT):
        yield finding
        if finding.unit == "tokens/s" and isinstance(finding.value, float):
            name = f"{finding.name}, against xllm"
            yield against(job, name, finding.value, f"http: {finding.name}")


def _serve_and_measure(
    job: Job, command: list[str], flags: list[str], environment: dict[str, str]
) -> Iterator[Finding]:
    folder = model_folder(job, sized(job, LLAMA_1B))
    arguments = [*command, str(folder), "--load-format", "dummy", "--dtype", job.dtype, *flags]
    started = time.perf_counter()
    with _server(arguments, environment) as server:
        yield Finding("ready after", time.perf_counter() - started, "s")

        # What compiles or is captured under live requests shows as a stall in the first wave only.
        for seed, wave in enumerate(("the first requests", "the like again")):
            requests = [
                request._replace(tokens=min(request.tokens, _FIRST_TOKENS))
                for request in batch_requests(job, seed)[:_FIRST_REQUESTS]
            ]
            stall = _longest_wait(_send(server, requests))
            yield Finding(f"longest wait for a token, {wave}", 1000 * stall, "ms")

        yield Finding("one stream", one_stream_rate(job, server), "tokens/s")

        requests = batch_requests(job, seed=2)
        timings = _send(server, requests)
        seconds = max(each.arrivals[-1] for each in timings) - min(each.started for each in timings)
        counts = [timing.output_tokens for timing in timings]
        yield Finding("many requests", sum(counts) / seconds, "tokens/s")
        is_whole = counts == [request.tokens for request in requests]
        yield checked("every reply is whole", None, passed=is_whole)


def _send(server: Remote, requests: list[Request]) -> list[Timing]:
    """All at once."""
    with ThreadPoolExecutor(len(requests)) as clients:
        return list(clients.map(lambda request: server.complete(*request), requests))


def _longest_wait(timings: list[Timing]) -> float:
    gaps = (pairwise([timing.started, *timing.arrivals]) for timing in timings)
    return max(later - earlier for pairs in gaps for earlier, later in pairs)


@contextmanager
def _server(arguments: list[str], environment: dict[str, str]) -> Iterator[Remote]:
    """It stays in the stage's process group, so that it ends with the stage."""
    with socket.create_server((_HOST, 0)) as placeholder:
        port = placeholder.getsockname()[1]
    url = f"http://{_HOST}:{port}"
    command = [sys.executable, "-m", *arguments, "--host", _HOST, "--port", str(port)]
    without_keys = {name: value for name, value in environment.items() if "LLM_API_KEY" not in name}

    process = subprocess.Popen(command, env=without_keys)
    try:
        while not _is_healthy(url):
            if process.poll() is not None:
                raise XllmError(f"the server has exited with status {process.returncode}")
            time.sleep(_POLL_SECONDS)
        yield Remote(url, None, None)
    finally:
        process.terminate()
        with suppress(subprocess.TimeoutExpired):
            process.wait(_EXIT_SECONDS)


def _is_healthy(url: str) -> bool:
    try:
        return httpx.get(f"{url}/health").is_success
    except httpx.HTTPError:
        return False
