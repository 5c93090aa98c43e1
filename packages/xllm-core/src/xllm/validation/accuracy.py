"""The stages that compare a small model of each kind, in graphs, with a judge in float32."""

import json
import random
import statistics
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file, save_file
from transformers import AutoConfig, AutoModelForCausalLM

from xllm.llm import LLM
from xllm.outputs import RequestOutput
from xllm.params import SamplingParams
from xllm.validation.models import SMALL, Config, letters, model_folder
from xllm.validation.stage import Finding, Job, checked

Judge = Callable[[list[int]], list[float]]
"""The logprob of each token but the first."""

_BASE = {name: value for name, value in SMALL.items() if name != "architectures"}
_EXPERTS = {"num_experts_per_tok": 2, "moe_intermediate_size": 128}
_QWEN3_MOE = _BASE | _EXPERTS | {"model_type": "qwen3_moe", "num_experts": 8, "head_dim": 128}
_GEMMA3 = _BASE | {
    "model_type": "gemma3_text",
    "head_dim": 256,
    "layer_types": ["sliding_attention", "full_attention"],
    "sliding_window": 130,
}
_DEEPSEEK = (_BASE | _EXPERTS) | {
    "model_type": "deepseek_v3",
    "num_attention_heads": 16,
    "num_key_value_heads": 16,
    "q_lora_rank": 128,
    "n_routed_experts": 8,
    "n_group": 2,
    "topk_group": 1,
    "first_k_dense_replace": 1,
}

_ALLOWED_ERROR = 0.05
_ALLOWED_QUANTIZED_ERROR = 0.1  # a backend may round activations to 8 bits as well
_FP8_BLOCK = 128
_FP8_LARGEST = 448
_SETTINGS: dict[str, Any] = {
    "max_cache_size": 2**27,
    "max_tokens_per_batch": 256,
    "max_seqs_per_batch": 8,
    "num_speculative_tokens": 0,
}


def dense(job: Job) -> Iterator[Finding]:
    return _against_transformers(job, _BASE)


def experts(job: Job) -> Iterator[Finding]:
    return _against_transformers(job, _QWEN3_MOE)


def windowed(job: Job) -> Iterator[Finding]:
    return _against_transformers(job, _GEMMA3)


def latent(job: Job) -> Iterator[Finding]:
    return _against_transformers(job, _DEEPSEEK)


def quantized(job: Job) -> Iterator[Finding]:
    """Transformers lacks these codes, so the judge is the reference backend on the same ones."""
    for name, config, kind in [
        ("int8", _BASE, "int8"),
        ("int4", _BASE, "int4"),
        ("experts in int8", _QWEN3_MOE, "int8"),
        ("fp8", _BASE, None),
    ]:
        folder, _ = _random_model(job, config)
        if kind is None:
            _store_as_fp8(folder)
        with LLM(folder, device="reference", quantization=kind, **_SETTINGS) as reference:
            judge = partial(_reference_logprobs, reference)
            yield from _compare(job, folder, judge, _ALLOWED_QUANTIZED_ERROR, f"{name}, ", kind)


def _against_transformers(job: Job, config: Config) -> Iterator[Finding]:
    folder, model = _random_model(job, config)
    return _compare(job, folder, partial(_transformers_logprobs, model.float()), _ALLOWED_ERROR)


def _compare(
    job: Job,
    folder: Path,
    judge: Judge,
    allowed: float,
    prefix: str = "",
    quantization: str | None = None,
) -> Iterator[Finding]:
    """Prompts of several chunks and of one token run side by side, and then decode."""
    longest, new_tokens = (150, 6) if job.small else (600, 40)
    prompts = [letters(random.Random(length), length) for length in (longest, 1, 33)]
    params = SamplingParams(
        max_tokens=new_tokens, logprobs=0, prompt_logprobs=0, ignore_eos=True, temperature=1, seed=0
    )
    with LLM(folder, **job.settings, quantization=quantization, **_SETTINGS) as llm:
        outputs = llm.generate(prompts, params, use_tqdm=False)
        stats = llm.stats().device
        backend = llm.backend

    failed = ", ".join(sorted(backend.failed_checks))
    yield checked(f"{prefix}start-up check", None, passed=not failed, detail=failed)
    if backend.fallbacks:
        yield Finding(f"{prefix}ops on the reference", ", ".join(sorted(backend.fallbacks)))

    # Replies are judged apart, since the long prompt would hide a fault of decoding.
    errors = [_errors(output, judge) for output in outputs]
    in_prompts = [error for each in errors for error in each[:-new_tokens]]
    in_replies = [error for each in errors for error in each[-new_tokens:]]
    for part, part_errors in (("prompts", in_prompts), ("replies", in_replies)):
        error = statistics.fmean(part_errors)
        name = f"{prefix}mean logprob error of {part}"
        yield checked(name, error, passed=error < allowed, detail=f"{allowed} is allowed")

    name = f"{prefix}graph replays"
    eager = ", ".join(f"{count} {reason}" for reason, count in stats.eager_steps.items() if count)
    if stats.eager_steps["unsupported"]:
        yield Finding(name, status="skipped", detail="this model runs eagerly here")
    else:
        passed = stats.graph_replays >= new_tokens - 1 and not stats.eager_steps["capture_failed"]
        yield checked(name, stats.graph_replays, passed=passed, detail=eager and f"eager: {eager}")


def _errors(output: RequestOutput, judge: Judge) -> list[float]:
    [reply] = output.outputs
    tokens = output.prompt_token_ids + reply.token_ids
    got = _chosen(tokens, [*(output.prompt_logprobs or ()), *(reply.logprobs or ())])
    return [abs(own - right) for own, right in zip(got, judge(tokens), strict=True)]


def _chosen(tokens: list[int], entries: Any) -> list[float]:
    return [entries[i][tokens[i]].logprob for i in range(1, len(tokens))]


def _reference_logprobs(reference: LLM, tokens: list[int]) -> list[float]:
    scoring = SamplingParams(max_tokens=0, prompt_logprobs=0)
    [scored] = reference.generate(tokens, scoring, use_tqdm=False)
    return _chosen(tokens, scored.prompt_logprobs)


def _transformers_logprobs(model: Any, tokens: list[int]) -> list[float]:
    ids = torch.tensor(tokens)
    with torch.no_grad():
        logprobs = model(ids[None]).logits[0, :-1].log_softmax(-1)
    chosen: list[float] = logprobs.gather(1, ids[1:, None])[:, 0].tolist()
    return chosen


def _random_model(job: Job, config: Config) -> tuple[Path, Any]:
    """A checkpoint whose weights are large enough for every layer to matter."""
    folder = model_folder(job, config)
    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_config(AutoConfig.for_model(**config, initializer_range=0.05))
    model.eval().save_pretrained(folder)
    return folder, model


def _store_as_fp8(folder: Path) -> None:
    """In blocks with a scale each, as DeepSeek and Qwen publish theirs."""
    tensors = load_file(folder / "model.safetensors")
    for name in [name for name in tensors if name.endswith("_proj.weight")]:
        outputs, inputs = tensors[name].shape
        blocks = tensors[name].float().view(outputs // _FP8_BLOCK, _FP8_BLOCK, -1, _FP8_BLOCK)
        scales = blocks.abs().amax((1, 3), keepdim=True) / _FP8_LARGEST
        tensors[name] = (blocks / scales).view(outputs, inputs).to(torch.float8_e4m3fn)
        tensors[f"{name}_scale_inv"] = scales[:, 0, :, 0].contiguous()
    save_file(tensors, folder / "model.safetensors")

    config = json.loads((folder / "config.json").read_text())
    scheme = {"quant_method": "fp8", "weight_block_size": [_FP8_BLOCK, _FP8_BLOCK]}
    (folder / "config.json").write_text(json.dumps(config | {"quantization_config": scheme}))
