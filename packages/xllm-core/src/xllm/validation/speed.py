"""The stages that time an engine in this process, against what the device can do."""

import random
import time
from collections.abc import Iterator
from contextlib import closing
from typing import Any

import torch

from xllm.backend.active import Backend
from xllm.backend.discovery import discover, select
from xllm.bench.limit import fastest, matmul_flops
from xllm.bench.subjects import Local
from xllm.config import dtype_name
from xllm.llm import LLM
from xllm.params import SamplingParams
from xllm.validation.models import (
    LLAMA_1B,
    LLAMA_8B,
    Config,
    Request,
    batch_requests,
    letters,
    model_folder,
    sized,
)
from xllm.validation.stage import Finding, Job, checked
from xllm.validation.timing import against, one_stream_rate

_TARGET_DEVICE = "H100"
_COPIES = 10
_ONE_STREAM: dict[str, Any] = {"max_cache_size": 2**28, "enable_warm_up": False}


def device(job: Job) -> Iterator[Finding]:
    """What the device is, and the rates that the targets are shares of."""
    plugin, index = select(discover(), job.device, options=job.plugin_options)
    with closing(Backend(plugin, index, job.dtype, checkpoint_dtype="bfloat16")) as backend:
        target = backend.target
        runtime = backend.providers[-1].ask("runtime", target=target) or {}
        facts = {"device": plugin.detection.devices[index], **runtime}
        yield from (Finding(name, value) for name, value in facts.items())
        yield Finding("dtype", dtype_name(target.dtype))
        if total := backend.memory_info().total:
            yield Finding("memory", total / 2**30, "GiB")

        side = 512 if job.small else 1536 if backend.capabilities.on_host else 8192
        with backend.stream.scope():
            bandwidth = _copy_bandwidth(target.device, 2**22 if job.small else 2**28)
            flops = matmul_flops(str(target.device), dtype_name(target.activation_dtype), side)
        yield Finding("copy bandwidth", bandwidth / 1e9, "GB/s")
        yield Finding("matmul rate", flops / 1e12, "TFLOP/s")


def _copy_bandwidth(device: torch.device, count: int) -> float:
    """Bytes read and written in a second. It adds, since a plain copy may be optimised away."""
    source = torch.ones(count, device=device)

    def copy() -> torch.Tensor:
        for _ in range(_COPIES):
            source.add_(1)
        return source

    return 2 * _COPIES * source.nbytes / fastest(copy)


def decode_1b(job: Job) -> Iterator[Finding]:
    yield from _decode(job, LLAMA_1B, target=0.70)
    with _engine(job, LLAMA_1B, enable_graph=False, **_ONE_STREAM) as llm:
        yield Finding("one stream without graphs", one_stream_rate(job, Local(llm)), "tokens/s")


def decode_8b(job: Job) -> Iterator[Finding]:
    return _decode(job, LLAMA_8B, target=0.85)


def _decode(job: Job, config: Config, target: float) -> Iterator[Finding]:
    with _engine(job, config, **_ONE_STREAM) as llm:
        rate = one_stream_rate(job, Local(llm))
        size = llm.model_size
    yield Finding("one stream", rate, "tokens/s")

    gigabytes = (size.body + size.head) * size.bytes_per_parameter / 1e9
    share = against(job, "share of copy bandwidth", rate * gigabytes, "device: copy bandwidth")
    yield _with_target(job, share, target)


def int4(job: Job) -> Iterator[Finding]:
    with _engine(job, LLAMA_8B, quantization="int4", **_ONE_STREAM) as llm:
        rate = one_stream_rate(job, Local(llm))
    yield Finding("one stream", rate, "tokens/s")
    yield _with_target(job, against(job, "gain", rate, "decode-8b: one stream"), 1.7)


def prefill(job: Job) -> Iterator[Finding]:
    config = sized(job, LLAMA_8B)
    tokens = 256 if job.small else 8192
    with _engine(job, config, max_cache_size=2**24 if job.small else 2**31) as llm:
        timings = [Local(llm).complete(letters(random.Random(i), tokens), 1) for i in range(3)]
        body = llm.model_size.body
    seconds = min(timing.arrivals[0] - timing.started for timing in timings)
    yield Finding(f"a prompt of {tokens} tokens", seconds, "s")

    # Attention has two products, and its causal mask saves half of each.
    attention = config["num_hidden_layers"] * config["hidden_size"] * tokens**2
    teraflops = 2 * (body * tokens + attention) / seconds / 1e12
    share = against(job, "share of the matmul rate", teraflops, "device: matmul rate")
    yield _with_target(job, share, 0.65)


def batch(job: Job) -> Iterator[Finding]:
    """With the default settings, and so with a cache that is sized from free memory."""
    started = time.perf_counter()
    with _engine(job, LLAMA_1B) as llm:
        yield Finding("start-up", time.perf_counter() - started, "s")
        yield Finding("KV cache", llm.stats().total_pages * (llm.config.block_size or 0), "tokens")
        yield Finding("many requests", _batch_rate(job, llm), "tokens/s")


def invariant(job: Job) -> Iterator[Finding]:
    """Whether "same request, same answer" holds, and what it costs."""
    plugin, _ = select(discover(), job.device, options=job.plugin_options)
    capabilities = plugin.detection.capabilities
    if not (capabilities.batch_invariant or capabilities.invariant_mode):
        yield Finding("same bits", status="skipped", detail="the backend has no such mode")
        return

    with _engine(job, LLAMA_1B, batch_invariant=True, enable_prefix_cache=False) as llm:
        crowd = batch_requests(job, seed=0)[:37]
        alone, *in_crowds = (_last_reply(llm, crowd[-count:]) for count in (1, 3, len(crowd)))
        yield checked("same bits alone and in a batch", None, passed=in_crowds == [alone, alone])

        rate = one_stream_rate(job, Local(llm))
        yield against(job, "one stream, against the default", rate, "decode-1b: one stream")
        rate = _batch_rate(job, llm)
        yield against(job, "many requests, against the default", rate, "batch: many requests")


def _last_reply(llm: LLM, requests: list[Request]) -> list[tuple[int, float]]:
    params = SamplingParams(max_tokens=16, temperature=1, seed=0, logprobs=0, ignore_eos=True)
    outputs = llm.generate([request.prompt for request in requests], params, use_tqdm=False)
    [reply] = outputs[-1].outputs
    pairs = zip(reply.token_ids, reply.logprobs or (), strict=True)
    return [(token, entry[token].logprob) for token, entry in pairs]


def _batch_rate(job: Job, llm: LLM) -> float:
    """Output tokens a second, in the second of two runs."""
    for seed in (1, 2):
        prompts, counts = zip(*batch_requests(job, seed), strict=True)
        params = [SamplingParams(max_tokens=n, temperature=0, ignore_eos=True) for n in counts]
        started = time.perf_counter()
        llm.generate(prompts, params, use_tqdm=False)
    return float(sum(counts) / (time.perf_counter() - started))


def _engine(job: Job, config: Config, **settings: Any) -> LLM:
    folder = model_folder(job, sized(job, config))
    return LLM(folder, load_format="dummy", num_speculative_tokens=0, **job.settings, **settings)


def _with_target(job: Job, finding: Finding, target: float) -> Finding:
    """The targets are for one kind of card. Elsewhere they are only shown."""
    if not isinstance(finding.value, float):
        return finding
    detail = f"(the target on an {_TARGET_DEVICE} in bfloat16 is {target})"
    is_that_card = _TARGET_DEVICE in job.earlier.get("device: device", "")
    if job.small or not is_that_card or job.earlier.get("device: dtype") != "bfloat16":
        return Finding(finding.name, finding.value, detail=detail)
    return Finding(
        finding.name, finding.value, "", "met" if finding.value >= target else "missed", detail
    )
