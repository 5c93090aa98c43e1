"""The engines that xllm is compared with, each in its own process and without HTTP.

`Peers` runs this file with a Python that has them.
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from itertools import cycle, islice
from typing import Any, NamedTuple

from harness import timed
from workloads import SAMPLING, WARM_UP, Workload

NAMES = ("llama.cpp", "OpenVINO GenAI")
SAME_WIDTH = {"int8": "Q8_0", "int4": "Q4_0"}
"""For each of xllm's quantizations, the type of GGUF file that the peers run."""


def add_peers_flag(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--peers",
        nargs=2,
        metavar=("PYTHON", "GGUF"),
        help="a Python that has llama-cpp-python and openvino-genai, and the model in f16",
    )


class Peers(NamedTuple):
    """Calls the functions of this file in the peers' Python."""

    python: str
    gguf: str

    def time_all(self, peer: str, workloads: dict[str, Workload]) -> dict[str, float]:
        return self._call(_time_all, peer, workloads)

    def quantized(self, kind: str, tokens: list[int], logits_file: str, count: int) -> float:
        """Quantize the model with llama.cpp, save its logits, and return its decoding rate."""
        with self.with_weights(kind) as peers:
            return peers._call(_logits_and_rate, tokens, logits_file, count)

    @contextmanager
    def with_weights(self, kind: str) -> Iterator["Peers"]:
        """The peers on a copy of the model that llama.cpp has quantized, as to `Q8_0`."""
        with tempfile.NamedTemporaryFile(suffix=".gguf") as file:
            self._call(_quantize, kind, file.name)
            yield self._replace(gguf=file.name)

    def _call(self, function: Callable[..., Any], *arguments: Any) -> Any:
        request = json.dumps([function.__name__, self.gguf, *arguments]).encode()
        output = subprocess.check_output([self.python, __file__], input=request)
        return json.loads(output.splitlines()[-1])


def _llama(gguf: str, **options: Any) -> Any:
    from llama_cpp import Llama

    threads = len(os.sched_getaffinity(0))
    return Llama(
        gguf,
        n_ctx=8192,
        n_threads=threads,
        n_threads_batch=threads,
        flash_attn=True,
        verbose=False,
        **options,
    )


def _decode(llama: Any, tokens: Iterable[int]) -> None:
    for token in tokens:
        llama.eval([token])


def _llama_cpp_runner(gguf: str) -> Callable[[Workload], None]:
    """It is fed tokens and samples none, which favours it."""
    llama = _llama(gguf)

    def run(workload: Workload) -> None:
        for prompt, count in workload.jobs:
            tokens = llama.tokenize(prompt.encode())
            llama.reset()
            llama.eval(tokens)
            _decode(llama, islice(cycle(tokens), count - 1))

    return run


def _openvino_runner(gguf: str) -> Callable[[Workload], None]:
    from openvino_genai import (
        ContinuousBatchingPipeline,
        GenerationConfig,
        GenerationStatus,
        SchedulerConfig,
    )

    options = SchedulerConfig()
    options.enable_prefix_caching = True
    options.cache_size = 2  # GB
    options.max_num_batched_tokens = 512
    options.max_num_seqs = 128
    pipeline = ContinuousBatchingPipeline(gguf, options, "CPU", {})

    def run(workload: Workload) -> None:
        queue = deque(enumerate(workload.jobs))
        handles = []

        def has_idle_client() -> bool:
            running = sum(handle.get_status() == GenerationStatus.RUNNING for handle in handles)
            return running < workload.clients

        while queue or pipeline.has_non_finished_requests():
            if queue and has_idle_client():
                number, (prompt, count) = queue.popleft()
                config = GenerationConfig(
                    max_new_tokens=count, do_sample=True, apply_chat_template=False, **SAMPLING
                )
                handles.append(pipeline.add_request(number, prompt, config))
            else:
                pipeline.step()

    return run


def _time_all(gguf: str, peer: str, workloads: dict[str, Any]) -> dict[str, float]:
    is_llama_cpp = peer == "llama.cpp"
    run = _llama_cpp_runner(gguf) if is_llama_cpp else _openvino_runner(gguf)
    run(WARM_UP)

    seconds = {}
    for name, (clients, jobs) in workloads.items():
        if is_llama_cpp and clients > 1:  # its Python binding runs one sequence
            continue
        seconds[name] = timed(partial(run, Workload(clients, jobs)))
    return seconds


def _quantize(gguf: str, kind: str, path: str) -> None:
    import llama_cpp

    options = llama_cpp.llama_model_quantize_default_params()
    options.ftype = getattr(llama_cpp, f"LLAMA_FTYPE_MOSTLY_{kind}")
    _llama(gguf)  # which silences the library
    llama_cpp.llama_model_quantize(gguf.encode(), path.encode(), options)


def _logits_and_rate(gguf: str, tokens: list[int], logits_file: str, count: int) -> float:
    import numpy as np

    llama = _llama(gguf, logits_all=True)
    llama.eval(tokens)
    np.save(logits_file, llama.scores[: len(tokens)])

    llama = _llama(gguf)
    rates = []
    for _ in range(5):
        llama.reset()
        llama.eval(tokens[:30])
        rates.append(count / timed(partial(_decode, llama, tokens[:count])))
    return statistics.median(rates)


if __name__ == "__main__":
    function_name, *arguments = json.load(sys.stdin)
    print(json.dumps(globals()[function_name](*arguments)))
