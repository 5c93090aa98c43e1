"""A mixture of experts, beside Transformers in fp32."""

import random
import statistics
from typing import Any

import torch
from transformers import AutoModelForCausalLM

from harness import MOE_MODEL, decode_rate, prose, timed
from xllm import LLM, SamplingParams

TOKENS = 48
GREEDY = SamplingParams(temperature=0, max_tokens=TOKENS, ignore_eos=True)


def generate_exactly(model: Any, count: int, **inputs: Any) -> None:
    model.generate(**inputs, do_sample=False, max_new_tokens=count, min_new_tokens=count)


def experts() -> None:
    with LLM(MOE_MODEL, num_speculative_tokens=0) as llm:
        text = prose(random.Random(0), 40)
        tokens = llm.tokenizer.encode(text, "prompt", add_special_tokens=True)
        rates = [decode_rate(llm.stream(tokens, GREEDY), TOKENS) for _ in range(5)]
        size = llm.model_size
    our_rate = statistics.median(rates)
    bytes_per_token = (size.body + size.head) * size.bytes_per_parameter

    model = AutoModelForCausalLM.from_pretrained(MOE_MODEL, dtype=torch.float32)

    def seconds_for(count: int) -> float:
        return timed(lambda: generate_exactly(model, count, inputs=torch.tensor([tokens])))

    seconds_for(2)  # a warm-up
    their_rate = (TOKENS - 1) / (seconds_for(TOKENS) - seconds_for(1))
    print(
        f"{MOE_MODEL}: {our_rate:.1f} tokens/s, "
        f"{our_rate * bytes_per_token / 1e9:.1f} GB/s of active weights; "
        f"Transformers {their_rate:.1f} tokens/s"
    )


if __name__ == "__main__":
    experts()
