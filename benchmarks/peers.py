"""Time a peer on the race's workloads, in its own process and without HTTP. `race.py` runs this."""

import json
import os
import sys
import time
from collections import deque
from collections.abc import Callable
from itertools import cycle, islice

from workloads import SAMPLING, Workload, workloads


def llama_cpp(gguf: str) -> Callable[[Workload], None]:
    """It is fed tokens and samples none, which favours it."""
    from llama_cpp import Llama

    threads = len(os.sched_getaffinity(0))
    llama = Llama(gguf, n_ctx=4096, n_threads=threads, n_threads_batch=threads, flash_attn=True, verbose=False)

    def run(workload: Workload) -> None:
        for prompt, count in workload.jobs:
            llama.reset()
            llama.eval(tokens := llama.tokenize(prompt.encode()))
            for token in islice(cycle(tokens), count - 1):
                llama.eval([token])

    return run


def openvino(gguf: str) -> Callable[[Workload], None]:
    from openvino_genai import ContinuousBatchingPipeline, GenerationConfig, GenerationStatus, SchedulerConfig

    options = SchedulerConfig()
    options.enable_prefix_caching, options.cache_size = True, 2
    options.max_num_batched_tokens, options.max_num_seqs = 512, 16
    pipeline = ContinuousBatchingPipeline(gguf, options, "CPU", {})

    def run(workload: Workload) -> None:
        queue, handles = deque(enumerate(workload.jobs)), []
        while queue or pipeline.has_non_finished_requests():
            if queue and sum(each.get_status() == GenerationStatus.RUNNING for each in handles) < workload.clients:
                number, (prompt, count) = queue.popleft()
                config = GenerationConfig(max_new_tokens=count, do_sample=True, apply_chat_template=False, **SAMPLING)
                handles.append(pipeline.add_request(number, prompt, config))
            else:
                pipeline.step()

    return run


if __name__ == "__main__":
    peer, gguf, seed = sys.argv[1:]
    run, seconds = {"llama.cpp": llama_cpp, "OpenVINO GenAI": openvino}[peer](gguf), {}
    run(Workload(1, [("Warm up", 8)]))
    for name, workload in workloads(int(seed)).items():
        if workload.clients == 1 or peer != "llama.cpp":  # its Python binding runs one sequence
            started = time.perf_counter()
            run(workload)
            seconds[name] = time.perf_counter() - started
    print(json.dumps(seconds))
