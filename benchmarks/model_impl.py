"""One model's speed through Transformers' definition, beside its native definition's.

Both engines are loaded, and take turns. Each figure is the best of its rounds.
"""

import argparse
import random
from contextlib import ExitStack
from functools import partial

from harness import SMALL_MODEL, decode_rate, print_header, print_row, timed
from xllm import LLM, SamplingParams

IMPLEMENTATIONS = ("native", "transformers")
PROMPT_TOKENS = 512
NEW_TOKENS = 48
SETTINGS = {"num_speculative_tokens": 0, "enable_prefix_cache": False, "max_cache_size": 2**27}


def rates(llm: LLM, prompt: list[int]) -> dict[str, float]:
    """In tokens a second."""
    decoding = SamplingParams(max_tokens=NEW_TOKENS, temperature=0, ignore_eos=True)
    prefill_seconds = timed(partial(llm.generate, prompt, SamplingParams(max_tokens=1)))
    return {
        "One stream": decode_rate(llm.stream(prompt[:16], decoding), NEW_TOKENS),
        f"A prompt of {len(prompt)}": len(prompt) / prefill_seconds,
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", default=SMALL_MODEL)
    parser.add_argument("--rounds", type=int, default=4)
    arguments = parser.parse_args()
    prompt = random.Random(0).choices(range(1000), k=PROMPT_TOKENS)

    with ExitStack() as stack:
        engines = [
            stack.enter_context(LLM(arguments.model, model_impl=name, **SETTINGS))
            for name in IMPLEMENTATIONS
        ]
        rounds = [[rates(llm, prompt) for llm in engines] for _ in range(arguments.rounds)]

    print_header("Tokens a second", "Native", "Through Transformers", "Ratio")
    for workload in rounds[0][0]:
        native, other = (
            max(each[workload] for each in turns) for turns in zip(*rounds, strict=True)
        )
        print_row(workload, f"{native:.0f}", f"{other:.0f}", f"{other / native:.0%}")


if __name__ == "__main__":
    main()
