"""The mean absolute error of logprobs on real text, against Transformers in fp32."""

import argparse
import random

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from harness import MODEL, prose
from xllm import LLM, SamplingParams


def by_transformers(model: str, tokens: list[int], dtype: torch.dtype) -> torch.Tensor:
    with torch.no_grad():
        logits = AutoModelForCausalLM.from_pretrained(model, dtype=dtype)(
            torch.tensor([tokens])
        ).logits[0, :-1]
    return logits.float().log_softmax(-1)[range(len(logits)), tokens[1:]]


def by_xllm(model: str, tokens: list[int], dtype: str) -> torch.Tensor:
    with LLM(model, dtype=dtype) as llm:
        entries = (
            llm.generate(tokens, SamplingParams(max_tokens=0, prompt_logprobs=0))[0].prompt_logprobs
            or []
        )
    return torch.tensor(
        [entry[token].logprob for token, entry in zip(tokens, entries, strict=True) if entry]
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=MODEL)
    model = parser.parse_args().model
    tokens = AutoTokenizer.from_pretrained(model).encode(prose(random.Random(0), 500))
    expected = by_transformers(model, tokens, torch.float32)
    rows = {
        f"xllm, `--dtype {dtype}`": by_xllm(model, tokens, dtype) for dtype in ("float32", "auto")
    }
    for label, got in (
        rows | {"Transformers, bfloat16": by_transformers(model, tokens, torch.bfloat16)}
    ).items():
        print(f"| {label} | {(got - expected).abs().mean():.2g} |")


if __name__ == "__main__":
    main()
