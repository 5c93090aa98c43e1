"""One stream's speed on chat replies that end by themselves, with and without speculation.

Little repeats in them, unlike in the race, whose replies run on past their end.
"""

import argparse
import time

from harness import MODEL, print_header, print_row, timed
from xllm import LLM, SamplingParams

QUESTIONS = (
    "Why is the sky blue?",
    "Write a short poem about autumn.",
    "How do I make pancakes?",
    "Write a Python function that checks whether a number is prime.",
    "Explain inflation to a child.",
    "Give me three ideas for a weekend in Lisbon.",
    "Write an email that asks my landlord to fix the heating.",
    "What is the difference between a virus and a bacterium?",
)
SETTINGS = {
    "No speculation": {"num_speculative_tokens": 0},
    "Lookup alone": {"speculative_algorithm": "lookup"},
    "Default": {},
}


def reply(llm: LLM, question: str, max_tokens: int) -> list[int]:
    params = SamplingParams(temperature=0.7, top_k=40, top_p=0.95, seed=0, max_tokens=max_tokens)
    [output] = llm.chat([{"role": "user", "content": question}], params, use_tqdm=False)
    return list(output.outputs[0].token_ids)


def measure(llm: LLM, questions: tuple[str, ...]) -> tuple[list[list[int]], float]:
    """The replies, and the seconds that they took with their prompts."""
    while llm.stats().device.building_draft:
        time.sleep(0.05)
    reply(llm, "Count to ten.", 24)

    replies: list[list[int]] = []
    seconds = timed(lambda: replies.extend(reply(llm, each, 1024) for each in questions))
    return replies, seconds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=MODEL)
    parser.add_argument("--quantization", choices=["int8", "int4"])
    parser.add_argument("--questions", type=int, default=len(QUESTIONS), help="how many to ask")
    arguments = parser.parse_args()

    print_header("", "Tokens", "Tokens/s", "Draft tokens accepted")
    first_replies = None
    for label, settings in SETTINGS.items():
        with LLM(arguments.model, quantization=arguments.quantization, **settings) as llm:
            replies, seconds = measure(llm, QUESTIONS[: arguments.questions])
            stats = llm.stats().device

        first_replies = first_replies or replies
        if replies != first_replies:
            raise SystemExit(f"{label}: the replies differ from those without speculation")
        tokens = sum(map(len, replies))
        accepted = f"{stats.accepted_tokens.total()} of {stats.draft_tokens.total()}"
        print_row(label, str(tokens), f"{tokens / seconds:.0f}", accepted)


if __name__ == "__main__":
    main()
