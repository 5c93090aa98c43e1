"""What quantization costs in accuracy and gains in decoding speed, beside llama.cpp's if given.

The API reports only the likeliest tokens, so this file is also an extension that records logits.
"""

import argparse
import random
import statistics
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor
from transformers import AutoModelForCausalLM, AutoTokenizer

from harness import MODEL, decode_rate, print_header, print_row, prose, register_plugin
from peers import Peers, add_peers_flag
from workloads import SAMPLING
from xllm import LLM, SamplingParams
from xllm.backend import Extension, OpSpec, SampleBatch, hookimpl

API_VERSION = 1
PROMPT_TOKENS = 30
DECODED_TOKENS = 128
REPEATS = 7

recorded_logits: list[Tensor] = []


@hookimpl
def xllm_detect() -> Extension:
    return Extension(automatic=True)


@hookimpl
def xllm_wrap_op(spec: OpSpec[Any], call: Callable[..., Any]) -> Callable[..., Any] | None:
    def sample(logits: Tensor, batch: SampleBatch) -> Any:
        if batch.forced.max() >= 0:  # a prompt is being scored, and nothing is being timed
            recorded_logits.append(logits.to("cpu", torch.float32, copy=True))
        return call(logits, batch)

    return sample if spec.name == "sampler" else None


def by_xllm(model: str, kind: str, tokens: list[int], **settings: int) -> tuple[Tensor, float]:
    """The logits of each token but the last, and the decoding rate."""
    with LLM(model, quantization=kind, **settings) as llm:
        params = SamplingParams(max_tokens=DECODED_TOKENS + 1, seed=0, **SAMPLING)
        rates = []
        for start in range(0, REPEATS * PROMPT_TOKENS, PROMPT_TOKENS):
            prompt = tokens[start : start + PROMPT_TOKENS]
            rates.append(decode_rate(llm.stream(prompt, params), DECODED_TOKENS + 1))

        recorded_logits.clear()
        llm.generate(tokens, SamplingParams(max_tokens=0, prompt_logprobs=0), use_tqdm=False)
    return torch.cat(recorded_logits)[: len(tokens) - 1], statistics.median(rates)


def by_llama_cpp(peers: Peers, kind: str, tokens: list[int]) -> tuple[Tensor, float]:
    with tempfile.NamedTemporaryFile(suffix=".npy") as file:
        rate = peers.quantized(kind, tokens, file.name, DECODED_TOKENS)
        return torch.from_numpy(np.load(file.name))[:-1], rate


def compare(model: str, peers: Peers | None) -> None:
    tokens = AutoTokenizer.from_pretrained(model).encode(prose(random.Random(0), 900))
    with torch.no_grad():
        judge = AutoModelForCausalLM.from_pretrained(model, dtype=torch.float32)
        expected = judge(torch.tensor([tokens[:-1]])).logits[0].log_softmax(-1)

    def report(label: str, logits: Tensor, rate: float) -> None:
        divergence = (expected.exp() * (expected - logits.log_softmax(-1))).sum(-1).mean()
        print_row(label, f"{divergence:.2g}", f"{rate:.0f}")

    print_header("", "KL", "tokens/s")
    for ours, theirs in (("int8", "Q8_0"), ("int4", "Q4_0")):
        report(f"xllm, {ours}", *by_xllm(model, ours, tokens))
        without_drafts = by_xllm(model, ours, tokens, num_speculative_tokens=0)
        report(f"xllm, {ours}, no speculation", *without_drafts)
        if peers:
            report(f"llama.cpp, {theirs}", *by_llama_cpp(peers, theirs, tokens))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=MODEL)
    add_peers_flag(parser)
    arguments = parser.parse_args()

    with tempfile.TemporaryDirectory() as folder:
        register_plugin(Path(folder), "xllm-logits", f"logits = {__name__}")
        compare(arguments.model, Peers(*arguments.peers) if arguments.peers else None)


if __name__ == "__main__":
    main()
