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
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from harness import decode_rate, register_plugin, timed

PACKAGES = Path(__file__).resolve().parent.parent / "packages"
LLAMA = {
    "model_type": "llama",
    "vocab_size": 128256,
    "max_position_embeddings": 8192,
    "dtype": "bfloat16",
}
LLAMA_1B = LLAMA | {
    "hidden_size": 2048,
    "intermediate_size": 8192,
    "num_hidden_layers": 16,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "tie_word_embeddings": True,
}
LLAMA_8B = LLAMA | {
    "hidden_size": 4096,
    "intermediate_size": 14336,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
}
SMALL_VOCAB = 2000
SMALL = LLAMA | {
    "hidden_size": 256,
    "intermediate_size": 688,
    "num_hidden_layers": 3,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "vocab_size": SMALL_VOCAB,
}
ALLOWED_ERROR = 0.05
PAD_TOKEN = 0


class Request(NamedTuple):
    """A prompt, and how many tokens to generate."""

    prompt: list[int]
    tokens: int


def use_checkout(scratch: Path) -> None:
    """Put the packages and their entry points on the path, ahead of any that are installed."""
    for package in PACKAGES.iterdir():
        pyproject = (package / "pyproject.toml").read_text()
        [entry_point] = re.findall(r"entry-points.xllm\]\n(.*)", pyproject)
        register_plugin(scratch, package.name, entry_point.replace('"', ""))
        sys.path.insert(0, str(package / "src"))


def folder_with(scratch: Path, config: dict[str, Any]) -> str:
    folder = tempfile.mkdtemp(dir=scratch)
    Path(folder, "config.json").write_text(json.dumps(config))
    return folder


def logprob_error(scratch: Path, device: str) -> float:
    """The mean error against Transformers, over a prompt and then through decoding."""
    import torch
    from tokenizers import Tokenizer, models
    from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedTokenizerFast

    from xllm import LLM, SamplingParams

    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_config(AutoConfig.for_model(**SMALL, initializer_range=0.06))
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=Tokenizer(models.BPE({"a": 0}, [])))
    folder = scratch / "small"
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)

    prompt = torch.randint(SMALL_VOCAB, (600,)).tolist()
    params = SamplingParams(max_tokens=40, logprobs=0, prompt_logprobs=0, ignore_eos=True, seed=0)
    with LLM(folder, device=device, max_cache_size=2**26, max_tokens_per_batch=256) as llm:
        [output] = llm.generate(prompt, params, use_tqdm=False)
    [reply] = output.outputs
    tokens = prompt + reply.token_ids
    entries = output.prompt_logprobs + reply.logprobs

    with torch.no_grad():
        expected = model.float()(torch.tensor([tokens])).logits[0].log_softmax(-1)
    errors = [
        abs(entries[position][token].logprob - expected[position - 1, token])
        for position, token in enumerate(tokens[1:], start=1)
    ]
    return float(sum(errors) / len(errors))


def release_memory() -> None:
    import torch

    gc.collect()
    device_module = torch.get_device_module()
    if hasattr(device_module, "empty_cache"):
        device_module.empty_cache()


def copy_bandwidth(llm: Any) -> float:
    """Bytes read and written in a second."""
    import torch

    rounds = 10
    with llm.backend.stream.scope():
        source = torch.ones(2**28, device=llm.backend.target.device)
        destination = torch.empty_like(source)

        def copy() -> None:
            for _ in range(rounds):
                destination.copy_(source)
            destination[0].item()  # waits for the device

        seconds = min(timed(copy) for _ in range(3))
    return 2 * rounds * source.nbytes / seconds


def report_one_stream(name: str, folder: str, device: str, *, graphs: bool) -> None:
    """Print the decoding rate, and how much of the copy bandwidth its reads of the weights are."""
    from xllm import LLM, SamplingParams

    settings = {"enable_graph": graphs, "max_cache_size": 2**28, "num_speculative_tokens": 0}
    params = SamplingParams(max_tokens=257, ignore_eos=True, temperature=0)
    with LLM(folder, device=device, load_format="dummy", **settings) as llm:
        for _ in range(2):  # the first compiles and captures
            rate = decode_rate(llm.stream([7] * 32, params), params.max_tokens)
        size = llm.model_size
        bytes_per_token = (size.body + size.head) * size.bytes_per_parameter
        share = rate * bytes_per_token / copy_bandwidth(llm)

    mode = "graphs" if graphs else "eager"
    print(f"{name}, one stream, {mode}: {rate:.0f} tokens/s, {share:.0%} of copy bandwidth")


def random_requests(count: int, lengths: range) -> list[Request]:
    rng = random.Random(0)
    prompts = [rng.choices(range(3, SMALL_VOCAB), k=rng.choice(lengths)) for _ in range(count)]
    return [Request(prompt, rng.choice(lengths)) for prompt in prompts]


def time_xllm(folder: str, device: str, requests: list[Request]) -> tuple[float, Any]:
    """The seconds for all requests, and the backend's `Target`."""
    from xllm import LLM, SamplingParams

    prompts = [request.prompt for request in requests]
    params = [
        SamplingParams(max_tokens=request.tokens, temperature=0, ignore_eos=True)
        for request in requests
    ]
    with LLM(folder, device=device, load_format="dummy", enable_prefix_cache=False) as llm:
        llm.generate(prompts, params)  # compiles and captures
        return timed(lambda: llm.generate(prompts, params)), llm.backend.target


def static_batching(model: Any, requests: list[Request], batch_size: int) -> None:
    """Transformers' `generate`, on left-padded batches with replies of similar length."""
    import torch

    by_length = sorted(requests, key=lambda request: request.tokens)
    for start in range(0, len(by_length), batch_size):
        batch = by_length[start : start + batch_size]
        width = max(len(request.prompt) for request in batch)
        padded = [[PAD_TOKEN] * (width - len(prompt)) + prompt for prompt, _ in batch]
        tokens = torch.tensor(padded, device=model.device)
        mask = tokens != PAD_TOKEN
        model.generate(tokens, attention_mask=mask, max_new_tokens=batch[-1].tokens).cpu()


def continuous_batching(model: Any, requests: list[Request]) -> None:
    config = model.generation_config
    with model.continuous_batching_context_manager(generation_config=config) as manager:
        for prompt, tokens in requests:
            manager.add_request(prompt, max_new_tokens=tokens)
        results = [manager.get_result(timeout=300) for _ in requests]

    generated = sum(len(result.generated_tokens) for result in results)
    if generated != sum(request.tokens for request in requests):
        raise RuntimeError("it did not generate every token")


def time_transformers(folder: str, target: Any, requests: list[Request]) -> dict[str, float]:
    """The seconds for all requests, in each way that Transformers can batch them."""
    import torch
    from transformers import AutoConfig, AutoModelForCausalLM, GenerationConfig

    config = AutoConfig.from_pretrained(folder)
    with torch.device(target.device):
        model = AutoModelForCausalLM.from_config(config, dtype=target.activation_dtype).eval()
    model.generation_config = GenerationConfig(
        do_sample=False, pad_token_id=PAD_TOKEN, eos_token_id=-1
    )

    ways = {
        f"Transformers, batches of {size}": partial(static_batching, model, requests, size)
        for size in (len(requests) // 2, len(requests))
    }
    ways["Transformers, continuous batching"] = partial(continuous_batching, model, requests)
    seconds = {}
    for name, run in ways.items():
        try:
            seconds[name] = timed(run)
        except Exception as error:
            print(f"{name} did not run: {error!r}")
    return seconds


def report_many_requests(name: str, folder: str, device: str, requests: list[Request]) -> None:
    our_seconds, target = time_xllm(folder, device, requests)
    release_memory()
    results = {"xllm": our_seconds}
    if target.device.type != "jax":  # Transformers does not run there
        results |= time_transformers(folder, target, requests)
    for engine, seconds in results.items():
        print(f"{name}, {len(requests)} requests, {engine}: {seconds:.2f} s")


def check_correctness(scratch: Path, device: str) -> None:
    from xllm import cli

    if cli.run(["devices", "--device", device]) or cli.run(["backend", "check", device]):
        raise SystemExit(1)
    error = logprob_error(scratch, device)
    print(f"\nMean logprob error against Transformers in fp32: {error:.2g}")
    if not error < ALLOWED_ERROR:  # also if it is NaN
        raise SystemExit(f"That is above {ALLOWED_ERROR}.")


def report_speed(scratch: Path, device: str, *, small: bool) -> None:
    if small:
        configs = {"small": SMALL}
        requests = random_requests(8, lengths=range(4, 12))
    else:
        configs = {"Llama-3.2-1B": LLAMA_1B, "Llama-3.1-8B": LLAMA_8B}
        requests = random_requests(256, lengths=range(100, 1025))
    folders = {name: folder_with(scratch, config) for name, config in configs.items()}

    for name, folder in folders.items():
        for graphs in (True, False):
            release_memory()
            report_one_stream(name, folder, device, graphs=graphs)
    release_memory()
    smallest = next(iter(folders))
    report_many_requests(smallest, folders[smallest], device, requests)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("device", metavar="NAME[:INDEX]")
    parser.add_argument(
        "--small", action="store_true", help="time a small model only, to try this script"
    )
    arguments = parser.parse_args()

    os.environ |= {"HF_HUB_OFFLINE": "1", "HF_HUB_DISABLE_PROGRESS_BARS": "1"}
    with tempfile.TemporaryDirectory() as folder:
        scratch = Path(folder)
        use_checkout(scratch)
        check_correctness(scratch, arguments.device)
        report_speed(scratch, arguments.device, small=arguments.small)


if __name__ == "__main__":
    main()
