"""A mixture of experts and a vision model, each beside Transformers in fp32."""

import random
import statistics
import time
from collections.abc import Callable

import torch
from PIL import Image
from transformers import AutoModelForCausalLM, AutoModelForImageTextToText, AutoProcessor

from harness import prose
from xllm import LLM, SamplingParams

MOE, VLM = "ibm-granite/granite-3.1-1b-a400m-instruct", "HuggingFaceTB/SmolVLM-256M-Instruct"
TOKENS = 48
PARAMS = SamplingParams(temperature=0, max_tokens=TOKENS, ignore_eos=True)


def seconds(work: Callable[[], object]) -> float:
    started = time.perf_counter()
    work()
    return time.perf_counter() - started


def experts() -> None:
    with LLM(MOE, num_speculative_tokens=0) as llm:
        tokens = llm.tokenizer.encode(prose(random.Random(0), 40), "prompt", True)
        runs = [[time.perf_counter() for _ in llm.stream(tokens, PARAMS)] for _ in range(5)]
        ours, size = (
            statistics.median((TOKENS - 1) / (times[-1] - times[0]) for times in runs),
            llm.model_size,
        )
    model = AutoModelForCausalLM.from_pretrained(MOE, dtype=torch.float32)

    def generate(count: int) -> float:
        return seconds(
            lambda: model.generate(
                torch.tensor([tokens]), do_sample=False, max_new_tokens=count, min_new_tokens=count
            )
        )

    generate(2)
    theirs = (TOKENS - 1) / (generate(TOKENS) - generate(1))
    read = ours * (size.body + size.head) * size.bytes_per_parameter / 1e9
    print(
        f"{MOE}: {ours:.1f} tokens/s, {read:.1f} GB/s of active weights; Transformers {theirs:.1f} tokens/s"
    )


def vision() -> None:
    image = Image.frombytes("RGB", (16, 12), random.Random(0).randbytes(576)).resize((640, 480))
    chats = [
        [
            {
                "role": "user",
                "content": [{"type": "image", "image": image}, {"type": "text", "text": question}],
            }
        ]
        for question in ("Describe this image.", "Which colours do you see?")
    ]
    with LLM(VLM) as llm:
        for label, chat in zip(("first", "second"), chats, strict=True):
            started = time.perf_counter()
            times = [time.perf_counter() - started for _ in llm.stream_chat(chat, PARAMS)]
            print(
                f"{VLM}, {label} question: starts after {times[0]:.2f} s, ends after {times[-1]:.2f} s"
            )
    processor, model = (
        AutoProcessor.from_pretrained(VLM),
        AutoModelForImageTextToText.from_pretrained(VLM, dtype=torch.float32),
    )

    def answer(count: int) -> None:
        inputs = processor.apply_chat_template(
            chats[0],
            add_generation_prompt=True,
            tokenize=True,
            return_dict=True,
            return_tensors="pt",
        )
        model.generate(**inputs, do_sample=False, max_new_tokens=count, min_new_tokens=count)

    first, whole = seconds(lambda: answer(1)), seconds(lambda: answer(TOKENS))
    print(f"Transformers, either question: starts after {first:.2f} s, ends after {whole:.2f} s")


if __name__ == "__main__":
    experts()
    vision()
