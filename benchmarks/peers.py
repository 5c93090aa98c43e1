"""Run a peer in its own process and without HTTP. `ask` starts this file with a Python that has the peers."""

import json
import os
import subprocess
import sys
import tempfile
import time
from collections import deque
from collections.abc import Callable
from itertools import cycle, islice
from typing import Any, NamedTuple

from workloads import SAMPLING, Workload

NAMES = "llama.cpp", "OpenVINO GenAI"


class Peers(NamedTuple):
    python: str
    gguf: str
    """The model, in f16."""

    def ask(self, question: str, *arguments: Any) -> Any:
        request = json.dumps([question, self.gguf, *arguments]).encode()
        return json.loads(
            subprocess.check_output([self.python, __file__], input=request).splitlines()[-1]
        )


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


def llama_cpp(gguf: str) -> Callable[[Workload], None]:
    """It is fed tokens and samples none, which favours it."""
    llama = _llama(gguf)

    def run(workload: Workload) -> None:
        for prompt, count in workload.jobs:
            llama.reset()
            llama.eval(tokens := llama.tokenize(prompt.encode()))
            for token in islice(cycle(tokens), count - 1):
                llama.eval([token])

    return run


def openvino(gguf: str) -> Callable[[Workload], None]:
    from openvino_genai import (
        ContinuousBatchingPipeline,
        GenerationConfig,
        GenerationStatus,
        SchedulerConfig,
    )

    options = SchedulerConfig()
    options.enable_prefix_caching, options.cache_size = True, 2
    options.max_num_batched_tokens, options.max_num_seqs = 512, 128
    pipeline = ContinuousBatchingPipeline(gguf, options, "CPU", {})

    def run(workload: Workload) -> None:
        queue, handles = deque(enumerate(workload.jobs)), []
        while queue or pipeline.has_non_finished_requests():
            if (
                queue
                and sum(each.get_status() == GenerationStatus.RUNNING for each in handles)
                < workload.clients
            ):
                number, (prompt, count) = queue.popleft()
                config = GenerationConfig(
                    max_new_tokens=count, do_sample=True, apply_chat_template=False, **SAMPLING
                )
                handles.append(pipeline.add_request(number, prompt, config))
            else:
                pipeline.step()

    return run


def seconds(gguf: str, peer: str, workloads: dict[str, Any]) -> dict[str, float]:
    run, times = dict(zip(NAMES, (llama_cpp, openvino), strict=True))[peer](gguf), {}
    run(Workload(1, [("Warm up", 8)]))
    for name, (clients, jobs) in workloads.items():
        if clients == 1 or peer != "llama.cpp":  # its Python binding runs one sequence
            started = time.perf_counter()
            run(Workload(clients, jobs))
            times[name] = time.perf_counter() - started
    return times


def quantized(gguf: str, kind: str, tokens: list[int], logits_file: str, count: int) -> float:
    """Save the logits of llama.cpp's quantization of the model, and return its decoding rate."""
    import llama_cpp as library
    import numpy as np

    options = library.llama_model_quantize_default_params()
    options.ftype = getattr(library, f"LLAMA_FTYPE_MOSTLY_{kind}")
    with tempfile.NamedTemporaryFile() as file:
        _llama(gguf)  # which silences the library
        library.llama_model_quantize(gguf.encode(), file.name.encode(), options)
        (llama := _llama(file.name, logits_all=True)).eval(tokens)
        np.save(logits_file, llama.scores[: len(tokens)])
        llama, rates = _llama(file.name), []
        for _ in range(5):
            llama.reset()
            llama.eval(tokens[:30])
            started = time.perf_counter()
            for token in tokens[:count]:
                llama.eval([token])
            rates.append(count / (time.perf_counter() - started))
    return float(np.median(rates))


if __name__ == "__main__":
    question, *arguments = json.load(sys.stdin)
    print(json.dumps({"seconds": seconds, "quantized": quantized}[question](*arguments)))
