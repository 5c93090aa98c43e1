"""What quantization costs in accuracy and gains in decoding speed, beside llama.cpp's if it is at hand."""

import argparse
import random
import statistics
import tempfile
import time

import numpy as np
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from harness import MODEL, prose
from peers import Peers
from workloads import SAMPLING
from xllm import LLM, SamplingParams

TOKENS = 128


def by_xllm(
    model: str, kind: str, tokens: list[int], **settings: int
) -> tuple[torch.Tensor, float]:
    with LLM(model, quantization=kind, **settings) as llm:
        params = SamplingParams(max_tokens=TOKENS + 1, seed=0, **SAMPLING)
        runs = [
            [time.perf_counter() for _ in llm.stream(tokens[30 * i :][:30], params)]
            for i in range(7)
        ]
        runner, logits = llm._loop.engine._executor, []  # no interface gives whole rows of logits
        head = runner.head
        runner.head = lambda hidden: logits.append(head(hidden)) or logits[-1]
        llm.generate(tokens, SamplingParams(max_tokens=0, prompt_logprobs=0), use_tqdm=False)
    return torch.cat(logits), statistics.median(TOKENS / (times[-1] - times[0]) for times in runs)


def by_llama_cpp(peers: Peers, kind: str, tokens: list[int]) -> tuple[torch.Tensor, float]:
    with tempfile.NamedTemporaryFile(suffix=".npy") as file:
        rate = peers.ask("quantized", kind, tokens, file.name, TOKENS)
        return torch.from_numpy(np.load(file.name)), rate


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=MODEL)
    parser.add_argument("--peers", nargs=2, metavar=("PYTHON", "GGUF"), help="as for race.py")
    arguments = parser.parse_args()
    tokens = AutoTokenizer.from_pretrained(arguments.model).encode(prose(random.Random(0), 900))
    with torch.no_grad():
        judge = AutoModelForCausalLM.from_pretrained(arguments.model, dtype=torch.float32)
        expected = judge(torch.tensor([tokens])).logits[0].log_softmax(-1)

    def report(label: str, logits: torch.Tensor, rate: float) -> None:
        divergence = (expected.exp() * (expected - logits.log_softmax(-1))).sum(-1).mean()
        print(f"| {label} | {divergence:.2g} | {rate:.0f} |", flush=True)

    print("| | KL | tokens/s |\n|---|---|---|")
    for own, theirs in (("int8", "Q8_0"), ("int4", "Q4_0")):
        report(f"xllm, {own}", *by_xllm(arguments.model, own, tokens))
        report(
            f"xllm, {own}, no speculation",
            *by_xllm(arguments.model, own, tokens, num_speculative_tokens=0),
        )
        if arguments.peers:
            report(f"llama.cpp, {theirs}", *by_llama_cpp(Peers(*arguments.peers), theirs, tokens))


if __name__ == "__main__":
    main()
