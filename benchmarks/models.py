"""A mixture of experts and a vision model, each beside Transformers in fp32."""

import random
import statistics
import time
from typing import Any

import torch
from PIL import Image
from transformers import AutoModelForCausalLM, AutoModelForImageTextToText, AutoProcessor

from harness import MOE_MODEL, arrival_times, decode_rate, prose, timed
from xllm import LLM, SamplingParams

VISION_MODEL = "HuggingFaceTB/SmolVLM-256M-Instruct"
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


def chat_about(image: Image.Image, question: str) -> list[dict[str, Any]]:
    parts = [{"type": "image", "image": image}, {"type": "text", "text": question}]
    return [{"role": "user", "content": parts}]


def print_latency(label: str, first_token: float, last_token: float) -> None:
    print(f"{label} question: starts after {first_token:.2f} s, ends after {last_token:.2f} s")


def vision() -> None:
    noise = Image.frombytes("RGB", (16, 12), random.Random(0).randbytes(16 * 12 * 3))
    image = noise.resize((640, 480))
    chats = {
        "first": chat_about(image, "Describe this image."),
        "second": chat_about(image, "Which colours do you see?"),
    }
    with LLM(VISION_MODEL) as llm:
        for label, chat in chats.items():
            started = time.perf_counter()
            arrivals = arrival_times(llm.stream_chat(chat, GREEDY))
            print_latency(f"{VISION_MODEL}, {label}", arrivals[0] - started, arrivals[-1] - started)

    processor = AutoProcessor.from_pretrained(VISION_MODEL)
    model = AutoModelForImageTextToText.from_pretrained(VISION_MODEL, dtype=torch.float32)

    def answer(count: int) -> None:
        inputs = processor.apply_chat_template(
            chats["first"],
            add_generation_prompt=True,
            tokenize=True,
            return_dict=True,
            return_tensors="pt",
        )
        generate_exactly(model, count, **inputs)

    print_latency("Transformers, either", timed(lambda: answer(1)), timed(lambda: answer(TOKENS)))


if __name__ == "__main__":
    experts()
    vision()
