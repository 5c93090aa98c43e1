"""The stage that times Transformers on the `batch` stage's requests, each way that it can batch."""

import time
from collections.abc import Iterator
from contextlib import closing
from functools import partial
from typing import Any

import torch
from transformers import AutoConfig, AutoModelForCausalLM, GenerationConfig

from xllm.backend.active import Backend
from xllm.backend.discovery import discover, select
from xllm.errors import describe
from xllm.validation.models import LLAMA_1B, Request, batch_requests, sized
from xllm.validation.stage import Finding, Job
from xllm.validation.timing import against

_PAD_TOKEN = 0
_RESULT_SECONDS = 120


def batch(job: Job) -> Iterator[Finding]:
    plugin, index = select(discover(), job.device, options=job.plugin_options)
    if plugin.detection.capabilities.static_shapes:
        yield Finding("Transformers", status="skipped", detail="each step would be compiled anew")
        return
    with closing(Backend(plugin, index, job.dtype, checkpoint_dtype="bfloat16")) as backend:
        target = backend.target

    config = AutoConfig.for_model(**sized(job, LLAMA_1B))
    with torch.device(target.device):
        model = AutoModelForCausalLM.from_config(config, dtype=target.activation_dtype).eval()
    model.generation_config = GenerationConfig(
        do_sample=False, pad_token_id=_PAD_TOKEN, eos_token_id=-1
    )

    requests = batch_requests(job, seed=1)
    ways = {
        f"batches of {size}": partial(_static_batching, model, requests, size)
        for size in (len(requests) // 2, len(requests))
    }
    ways["continuous batching"] = partial(_continuous_batching, model, requests)
    best = 0.0
    for name, run in ways.items():
        started = time.perf_counter()
        try:
            run()
        except Exception as error:
            yield Finding(name, status="skipped", detail=describe(error))
            continue
        rate = sum(request.tokens for request in requests) / (time.perf_counter() - started)
        best = max(best, rate)
        yield Finding(name, rate, "tokens/s")
    if best:
        yield against(job, "its best, against xllm", best, "batch: many requests")


def _static_batching(model: Any, requests: list[Request], batch_size: int) -> None:
    """`generate`, on left-padded batches with replies of similar length."""
    by_length = sorted(requests, key=lambda request: request.tokens)
    for start in range(0, len(by_length), batch_size):
        part = by_length[start : start + batch_size]
        width = max(len(request.prompt) for request in part)
        padded = [list(prompt.rjust(width, chr(_PAD_TOKEN)).encode()) for prompt, _ in part]
        tokens = torch.tensor(padded, device=model.device)
        mask = tokens != _PAD_TOKEN
        model.generate(tokens, attention_mask=mask, max_new_tokens=part[-1].tokens).cpu()


def _continuous_batching(model: Any, requests: list[Request]) -> None:
    config = model.generation_config
    with model.continuous_batching_context_manager(generation_config=config) as manager:
        for prompt, tokens in requests:
            manager.add_request(list(prompt.encode()), max_new_tokens=tokens)
        results = [manager.get_result(timeout=_RESULT_SECONDS) for _ in requests]

    generated = sum(len(result.generated_tokens) for result in results)
    if generated != sum(request.tokens for request in requests):
        raise RuntimeError("it did not generate every token")
