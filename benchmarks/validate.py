"""Validate a backend on real hardware: `python benchmarks/validate.py cuda`.

It runs the conformance kit, compares a random model with Transformers, and measures speed. It needs
no network and no model, and runs from the checkout even if the packages are not installed.
"""

import argparse
import gc
import json
import os
import random
import re
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

PACKAGES = Path(__file__).resolve().parent.parent / "packages"
LLAMA = {
    "model_type": "llama",
    "vocab_size": 128256,
    "max_position_embeddings": 8192,
    "dtype": "bfloat16",
}
SIZES = (
    "hidden_size",
    "intermediate_size",
    "num_hidden_layers",
    "num_attention_heads",
    "num_key_value_heads",
)
SHAPES = {
    "Llama-3.2-1B": LLAMA
    | dict(zip(SIZES, (2048, 8192, 16, 32, 8), strict=True))
    | {"tie_word_embeddings": True},
    "Llama-3.1-8B": LLAMA | dict(zip(SIZES, (4096, 14336, 32, 32, 8), strict=True)),
}
SMALL = LLAMA | dict(zip(SIZES, (256, 688, 3, 4, 2), strict=True)) | {"vocab_size": 2000}
ALLOWED_ERROR = 0.05


def use_checkout(scratch: Path) -> None:
    """Put the packages and their entry points on the path, ahead of any that are installed."""
    for package in PACKAGES.iterdir():
        info = scratch / f"{package.name.replace('-', '_')}-0.dist-info"
        info.mkdir()
        (info / "METADATA").write_text(f"Metadata-Version: 2.1\nName: {package.name}\nVersion: 0\n")
        [entry] = re.findall(r"entry-points.xllm\]\n(.*)", (package / "pyproject.toml").read_text())
        (info / "entry_points.txt").write_text("[xllm]\n" + entry.replace('"', ""))
        sys.path[:0] = [str(package / "src"), str(scratch)]


def folder_with(scratch: Path, config: dict[str, Any]) -> str:
    folder = tempfile.mkdtemp(dir=scratch)
    Path(folder, "config.json").write_text(json.dumps(config))
    return folder


def agreement(scratch: Path, device: str) -> float:
    """The mean error of logprobs, over a prompt and then through decoding."""
    import torch
    from tokenizers import Tokenizer, models
    from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedTokenizerFast

    from xllm import LLM, SamplingParams

    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_config(AutoConfig.for_model(**SMALL, initializer_range=0.06))
    model.save_pretrained(folder := scratch / "small")
    PreTrainedTokenizerFast(tokenizer_object=Tokenizer(models.BPE({"a": 0}, []))).save_pretrained(
        folder
    )
    prompt = torch.randint(2000, (600,)).tolist()
    with LLM(folder, device=device, max_cache_size=2**26, max_tokens_per_batch=256) as llm:
        params = SamplingParams(
            max_tokens=40, logprobs=0, prompt_logprobs=0, ignore_eos=True, seed=0
        )
        [output] = llm.generate(prompt, params, use_tqdm=False)
    tokens, entries = (
        prompt + output.outputs[0].token_ids,
        output.prompt_logprobs + output.outputs[0].logprobs,
    )
    with torch.no_grad():
        expected = model.float()(torch.tensor([tokens])).logits[0].log_softmax(-1)
    return float(
        sum(abs(entries[i][t].logprob - expected[i - 1, t]) for i, t in enumerate(tokens) if i)
        / len(tokens)
    )


def timed(work: Callable[[], object]) -> float:
    started = time.perf_counter()
    work()
    return time.perf_counter() - started


def release_memory() -> None:
    import torch

    gc.collect()
    if hasattr(module := torch.get_device_module(), "empty_cache"):
        module.empty_cache()


def copy_bandwidth(llm: Any) -> float:
    """Bytes read and written in a second."""
    import torch

    with llm.backend.stream.scope():
        source = torch.ones(2**28, device=llm.backend.target.device)
        target, rounds = torch.empty_like(source), 10
        seconds = [
            timed(lambda: [target.copy_(source) for _ in range(rounds)][-1][0].item())
            for _ in range(3)
        ]
    return 2 * rounds * source.nbytes / min(seconds)


def one_stream(folder: str, device: str, *, graphs: bool) -> tuple[float, float]:
    """Tokens a second, and the share of the copy bandwidth that reading the weights at that rate is."""
    from xllm import LLM, SamplingParams

    settings = {"enable_graph": graphs, "max_cache_size": 2**28, "num_speculative_tokens": 0}
    with LLM(folder, device=device, load_format="dummy", **settings) as llm:
        for _ in range(2):  # the first compiles and captures
            times = [
                time.perf_counter()
                for _ in llm.stream(
                    [7] * 32, SamplingParams(max_tokens=257, ignore_eos=True, temperature=0)
                )
            ]
        rate, size = 256 / (times[-1] - times[0]), llm.model_size
        return rate, rate * (size.body + size.head) * size.bytes_per_parameter / copy_bandwidth(llm)


def many_requests(folder: str, device: str, count: int, lengths: range) -> dict[str, float]:
    """Seconds for the same greedy requests, in xllm and in each way that Transformers can batch."""
    import torch
    from transformers import AutoConfig, AutoModelForCausalLM, GenerationConfig

    from xllm import LLM, SamplingParams

    rng = random.Random(0)
    prompts = [rng.choices(range(3, 2000), k=rng.choice(lengths)) for _ in range(count)]
    counts = [rng.choice(lengths) for _ in prompts]
    params = [SamplingParams(max_tokens=n, temperature=0, ignore_eos=True) for n in counts]
    with LLM(folder, device=device, load_format="dummy", enable_prefix_cache=False) as llm:
        seconds = {"xllm": [timed(lambda: llm.generate(prompts, params)) for _ in range(2)][-1]}
        where, dtype = llm.backend.target.device, llm.backend.target.activation_dtype
    llm = None
    release_memory()
    if where.type == "jax":  # Transformers does not run there
        return seconds
    with torch.device(where):
        model = AutoModelForCausalLM.from_config(
            AutoConfig.from_pretrained(folder), dtype=dtype
        ).eval()
    model.generation_config = GenerationConfig(do_sample=False, pad_token_id=0, eos_token_id=-1)

    def static(size: int) -> None:
        order = sorted(range(count), key=counts.__getitem__)
        for batch in (order[i : i + size] for i in range(0, count, size)):
            width = max(len(prompts[i]) for i in batch)
            tokens = torch.tensor(
                [[0] * (width - len(prompts[i])) + prompts[i] for i in batch], device=where
            )
            model.generate(
                tokens, attention_mask=tokens != 0, max_new_tokens=counts[batch[-1]]
            ).cpu()

    def continuous() -> None:
        with model.continuous_batching_context_manager(
            generation_config=model.generation_config
        ) as manager:
            for prompt, tokens in zip(prompts, counts, strict=True):
                manager.add_request(prompt, max_new_tokens=tokens)
            results = [manager.get_result(timeout=300) for _ in prompts]
        if sum(len(result.generated_tokens) for result in results) != sum(counts):
            raise RuntimeError("it did not generate every token")

    ways = {f"Transformers, batches of {n}": lambda n=n: static(n) for n in (count // 2, count)}
    for name, way in (ways | {"Transformers, continuous batching": continuous}).items():
        try:
            seconds[name] = timed(way)
        except Exception as error:
            print(f"{name} did not run: {error!r}")
    return seconds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("device", metavar="NAME[:INDEX]")
    parser.add_argument(
        "--small", action="store_true", help="time a small model only, to try this script"
    )
    arguments = parser.parse_args()
    os.environ |= {"HF_HUB_OFFLINE": "1", "HF_HUB_DISABLE_PROGRESS_BARS": "1"}
    with tempfile.TemporaryDirectory() as name:
        use_checkout(scratch := Path(name))
        from xllm import cli

        device = arguments.device
        if cli.run(["devices", "--device", device]) or cli.run(["backend", "check", device]):
            raise SystemExit(1)
        print(
            f"\nMean logprob error against Transformers in fp32: {(error := agreement(scratch, device)):.2g}"
        )
        if not error < ALLOWED_ERROR:
            raise SystemExit(f"That is above {ALLOWED_ERROR}.")
        folders = {
            name: folder_with(scratch, c)
            for name, c in ({"small": SMALL} if arguments.small else SHAPES).items()
        }
        for name, folder in folders.items():
            for graphs in (True, False):
                release_memory()
                rate, share = one_stream(folder, device, graphs=graphs)
                mode = "graphs" if graphs else "eager"
                print(
                    f"{name}, one stream, {mode}: {rate:.0f} tokens/s, {share:.0%} of copy bandwidth"
                )
        release_memory()
        name, (count, lengths) = (
            next(iter(folders)),
            (8, range(4, 12)) if arguments.small else (256, range(100, 1025)),
        )
        for engine, seconds in many_requests(folders[name], device, count, lengths).items():
            print(f"{name}, {count} requests, {engine}: {seconds:.2f} s")


if __name__ == "__main__":
    main()
