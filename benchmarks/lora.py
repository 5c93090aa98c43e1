"""The race's batch workload on the base model, and spread over random LoRA adapters."""

import argparse
import tempfile
from itertools import cycle
from pathlib import Path

from harness import MODEL, Server, print_header, print_row, serve
from workloads import SAMPLING, WARM_UP, Workload, time_workload, workloads


def write_adapters(model: str, folder: Path, count: int, rank: int) -> list[str]:
    """Adapters on every projection, as `--lora-modules` takes them."""
    from peft import LoraConfig, get_peft_model
    from transformers import AutoModelForCausalLM

    config = LoraConfig(r=rank, lora_alpha=rank, target_modules="all-linear")
    adapted = get_peft_model(AutoModelForCausalLM.from_pretrained(model), config)
    for index in range(count):
        for parameter in adapted.parameters():
            if parameter.requires_grad:
                parameter.data.normal_(std=0.01)
        adapted.save_pretrained(folder / str(index))
    return [f"adapter-{index}={folder / str(index)}" for index in range(count)]


def seconds_on(server: Server, names: list[str], workload: Workload, salt: str) -> float:
    """The requests take the names in turn. The salt keeps earlier runs' pages from serving them."""
    turns = cycle(names)

    def complete(prompt: str, tokens: int) -> object:
        body = {"model": next(turns), "prompt": prompt, "max_tokens": tokens, "cache_salt": salt}
        return list(server.stream(body | SAMPLING))

    time_workload(complete, WARM_UP)
    return time_workload(complete, workload)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=MODEL)
    parser.add_argument("--workload", choices=list(workloads(0)), default="batch")
    parser.add_argument("--adapters", type=int, default=8)
    parser.add_argument("--rank", type=int, default=16)
    parser.add_argument("--seeds", type=int, default=2)
    arguments = parser.parse_args()

    with tempfile.TemporaryDirectory() as folder:
        modules = write_adapters(arguments.model, Path(folder), arguments.adapters, arguments.rank)
        names = [module.partition("=")[0] for module in modules]
        with serve(arguments.model, "--enable-warm-up", "--lora-modules", *modules) as server:
            print_header("seed", "base, seconds", "adapters, seconds", "throughput kept")
            for seed in range(arguments.seeds):
                workload = workloads(seed)[arguments.workload]
                base = seconds_on(server, [""], workload, str(seed))
                adapted = seconds_on(server, names, workload, str(seed))
                print_row(str(seed), f"{base:.1f}", f"{adapted:.1f}", f"{base / adapted:.0%}")


if __name__ == "__main__":
    main()
