"""Random weights in the shapes of published models, against what the CPU can do.

Decoding is compared with the memory bandwidth, and a prompt with the rate of a dense model's
projections. Each is measured in turn with its limit, since both drift on a shared machine.

usage: python shapes.py [NAME ...]
"""

import json
import random
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import torch
from safetensors.torch import save_file
from tokenizers import Tokenizer
from tokenizers.models import BPE
from transformers import AutoConfig, AutoModelForCausalLM

from harness import arrival_times, print_header, print_row, timed
from xllm import LLM, SamplingParams
from xllm.bench.limit import memory_bandwidth

CONFIGS: dict[str, dict[str, Any]] = {
    "Qwen3.5-0.8B": {
        "model_type": "qwen3_5_text",
        "dtype": "bfloat16",
        "vocab_size": 248320,
        "tie_word_embeddings": True,
        "hidden_size": 1024,
        "intermediate_size": 3584,
        "num_hidden_layers": 24,
        "num_attention_heads": 8,
        "num_key_value_heads": 2,
        "head_dim": 256,
        "linear_num_key_heads": 16,
        "linear_num_value_heads": 16,
    },
    # 4 of its 24 layers, and a sixth of its vocabulary, so that the head keeps its share.
    "gpt-oss-20b": {
        "model_type": "gpt_oss",
        "dtype": "bfloat16",
        "quantization_config": {"quant_method": "mxfp4"},
        "vocab_size": 201088 // 6,
        "hidden_size": 2880,
        "intermediate_size": 2880,
        "num_hidden_layers": 4,
        "num_attention_heads": 64,
        "num_key_value_heads": 8,
        "head_dim": 64,
        "num_local_experts": 32,
        "num_experts_per_tok": 4,
    },
}
"""Each model's config.json. Whatever is left out is Transformers' default."""

ROUNDS = 2
PROMPT_TOKENS = 512
REPLY_TOKENS = 24
DENSE_LAYERS = 4
DENSE_SHAPES = [(4096, 1024), (1024, 2048), (6144, 1024), (1024, 3072)]
"""Outputs and inputs of the projections in a layer of Qwen3-0.6B."""
MXFP4_GROUP = 32
MXFP4_SCALE = 120  # 2**-7, at which a product is about as large as its input


def write_mxfp4_checkpoint(folder: str) -> None:
    """As gpt-oss is published. `load_format="dummy"` would not quantize the experts."""
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(folder))

    rng = np.random.default_rng(0)
    tensors = {}
    for name, tensor in model.state_dict().items():
        if tensor.ndim == 3:
            experts, inputs, outputs = tensor.shape
            groups = experts, outputs, inputs // MXFP4_GROUP
            words = torch.from_numpy(rng.integers(2**64, size=(*groups, 2), dtype=np.uint64))
            tensors[f"{name}_blocks"] = words.view(torch.uint8)
            tensors[f"{name}_scales"] = torch.full(groups, MXFP4_SCALE, dtype=torch.uint8)
        elif "norm" in name:
            tensors[name] = torch.ones(tensor.shape, dtype=torch.bfloat16)
        else:
            scale = 1 if "embed" in name else model.config.hidden_size**-0.5
            tensors[name] = (torch.randn(tensor.shape) * scale).bfloat16()
    save_file(tensors, Path(folder, "model.safetensors"))
    Tokenizer(BPE({"?": 0}, merges=[])).save(f"{folder}/tokenizer.json")


def dense_projections(llm: LLM) -> Callable[[], float]:
    """A function that measures their multiply-adds a second, on the rows of a prompt."""
    backend = llm.backend
    shapes = DENSE_SHAPES * DENSE_LAYERS
    ops = [backend.linear(torch.randn(shape).to(backend.target.dtype)) for shape in shapes]
    rows = {inputs: torch.randn(PROMPT_TOKENS, inputs) for _, inputs in DENSE_SHAPES}
    multiply_adds = PROMPT_TOKENS * sum(outputs * inputs for outputs, inputs in shapes)

    def run() -> None:
        for op, (_, inputs) in zip(ops, shapes, strict=True):
            op(rows[inputs])

    return lambda: multiply_adds / min(timed(run) for _ in range(3))


def prompt_and_token_seconds(llm: LLM, rng: random.Random) -> tuple[float, float]:
    """For a new prompt, and for each token of its reply."""
    prompt = [rng.randrange(1000) for _ in range(PROMPT_TOKENS)]
    params = SamplingParams(temperature=0, max_tokens=REPLY_TOKENS, ignore_eos=True)
    started = time.perf_counter()
    arrivals = arrival_times(llm.stream(prompt, params))
    return arrivals[0] - started, (arrivals[-1] - arrivals[0]) / (REPLY_TOKENS - 1)


def measure(name: str) -> None:
    in_mxfp4 = "quantization_config" in CONFIGS[name]
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "config.json").write_text(json.dumps(CONFIGS[name]))
        if in_mxfp4:
            write_mxfp4_checkpoint(folder)
        settings = {"num_speculative_tokens": 0, "max_cache_size": 2**29, "max_model_len": 4096}
        llm = LLM(folder, device="cpu", load_format="auto" if in_mxfp4 else "dummy", **settings)

    with llm:
        rng = random.Random(0)
        dense_rate = dense_projections(llm)
        prompt_and_token_seconds(llm, rng)  # captures the graphs
        rounds = [
            (dense_rate(), *prompt_and_token_seconds(llm, rng), memory_bandwidth("cpu"))
            for _ in range(ROUNDS)
        ]
        size = llm.model_size

    dense_rates, prompt_seconds, token_seconds, bandwidths = zip(*rounds, strict=True)
    read_rate = (size.body + size.head) * size.bytes_per_parameter / min(token_seconds)
    multiply_rate = (PROMPT_TOKENS * size.body + size.head) / min(prompt_seconds)
    print_row(
        name,
        f"{1 / min(token_seconds):.1f}",
        f"{read_rate / max(bandwidths):.0%} of {max(bandwidths) / 1e9:.1f} GB/s",
        f"{PROMPT_TOKENS / min(prompt_seconds):.0f}",
        f"{multiply_rate / max(dense_rates):.0%} of {2 * max(dense_rates) / 1e9:.0f} GFLOP/s",
    )


if __name__ == "__main__":
    print_header("Shapes of", "Decode, tokens/s", "Weights read", "Prompt, tokens/s", "Products")
    for model in sys.argv[1:] or CONFIGS:
        measure(model)
