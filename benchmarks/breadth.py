"""Models, contexts, clients, ways of sampling and interfaces, each against the hardware's limit and the best peer."""

import argparse
import json
import random
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from itertools import pairwise
from pathlib import Path
from typing import Any, NamedTuple

import psutil
from transformers import AutoConfig, AutoTokenizer

from harness import MODEL, Server, prose, serve
from peers import NAMES, Peers
from workloads import SAMPLING, Workload
from xllm import LLM, SamplingParams
from xllm.bench.limit import Limit
from xllm.bench.subjects import Hardware, Timing
from xllm.engine.stats import ModelSize

SMALL, MOE = "HuggingFaceTB/SmolLM2-135M-Instruct", "ibm-granite/granite-3.1-1b-a400m-instruct"
SHAPE_3B = {
    "hidden_size": 3072,
    "intermediate_size": 8192,
    "num_hidden_layers": 28,
    "head_dim": 128,
}
SHAPE_3B |= {"num_attention_heads": 24, "num_key_value_heads": 8}
PERSON = {
    "name": {"type": "string"},
    "age": {"type": "integer"},
    "bio": {"type": "string", "maxLength": 80},
}
PEOPLE = {
    "type": "array",
    "items": {"type": "object", "properties": PERSON, "required": [*PERSON]},
    "minItems": 100,
}
WAYS: dict[str, dict[str, Any]] = {
    "greedy": {"temperature": 0},
    "top-p without top-k": {"top_k": 0},
    "penalties": {"repetition_penalty": 1.1, "frequency_penalty": 0.2},
    "5 logprobs": {"logprobs": 5},
    "JSON schema": {
        "response_format": {"type": "json_schema", "schema": PEOPLE},
        "ignore_eos": False,
    },
}
rng = random.Random(0)


class Row(NamedTuple):
    name: str
    seconds: float
    tokens: int
    floor: float
    for_peers: Workload | None = None


def load(clients: int, words: int = 30, tokens: int = 48, rounds: int = 1) -> Workload:
    return Workload(clients, [(prose(rng, words), tokens) for _ in range(clients * rounds)])


class Subject:
    def __init__(self, server: Server) -> None:
        self.server = server
        body, head, width = map(server.metric, (f"xllm_model_{name}" for name in _SIZES))
        self._limit = Limit.measure(
            Hardware(ModelSize(int(body), int(head), width), "cpu", "float32")
        )
        self.timings: list[Timing] = []
        self.row("warm up", load(1, 5, 16))

    def complete(self, prompt: str, count: int, **way: Any) -> Timing:
        body = {
            "prompt": prompt,
            "max_tokens": count,
            "stream_options": {"include_usage": True},
            **SAMPLING,
            **way,
        }
        started, events = (
            time.perf_counter(),
            [(time.perf_counter(), event) for event in self.server.stream(body)],
        )
        usage = events[-1][1]["usage"]
        return Timing(
            started,
            [at for at, _ in events[:-1]],
            usage["prompt_tokens"],
            0,
            usage["completion_tokens"],
        )

    def row(self, name: str, workload: Workload, *, peers: bool = False, **way: Any) -> Row:
        with ThreadPoolExecutor(workload.clients) as pool:
            started = time.perf_counter()
            self.timings = list(pool.map(lambda job: self.complete(*job, **way), workload.jobs))
            seconds = time.perf_counter() - started
        tokens, floor = (
            sum(each.output_tokens for each in self.timings),
            self._limit.seconds(self.timings, workload.clients),
        )
        return Row(name, seconds, tokens, floor, workload if peers else None)


_SIZES = "body_parameters", "head_parameters", "bytes_per_parameter"


def main_model(subject: Subject, notes: list[str]) -> Iterator[Row]:
    for clients, rounds in ((1, 4), (4, 2), (16, 1), (128, 1)):
        yield subject.row(f"360M, {clients} at once", load(clients, rounds=rounds), peers=True)
    for name, words, rounds in (("100", 85, 4), ("8,000", 6850, 1)):
        yield subject.row(f"360M, context of {name}", load(1, words, rounds=rounds), peers=True)
    for name, way in WAYS.items():
        yield subject.row(f"360M, {name}, 1 at once", load(1, rounds=3), **way)
        yield subject.row(f"360M, {name}, 16 at once", load(16), **way)
    with ThreadPoolExecutor() as pool:
        streams = [pool.submit(subject.complete, *job) for job in load(4, 5, 100).jobs]
        time.sleep(1)
        subject.complete(prose(rng, 1800), 1)
    gap = max(
        later - earlier
        for stream in streams
        for earlier, later in pairwise(stream.result().arrivals)
    )
    notes.append(
        f"While a prompt of 1,800 words arrives, the worst gap in four other streams is {gap:.2f} s."
    )


def through_python(workload: Workload) -> float:
    with LLM(MODEL) as llm:
        prompts, counts = zip(*workload.jobs, strict=True)
        started = time.perf_counter()
        llm.generate(
            prompts,
            [SamplingParams(max_tokens=count, **SAMPLING) for count in counts],
            use_tqdm=False,
        )
        return time.perf_counter() - started


def through_batch(workload: Workload) -> float:
    """Less the time for a file of one token, which is start-up."""

    def run(jobs: list[tuple[str, int]]) -> float:
        bodies = ({"prompt": prompt, "max_tokens": count, **SAMPLING} for prompt, count in jobs)
        lines = (
            {"custom_id": str(i), "method": "POST", "url": "/v1/completions", "body": x}
            for i, x in enumerate(bodies)
        )
        with tempfile.TemporaryDirectory() as folder:
            Path(folder, "in").write_text("\n".join(map(json.dumps, lines)))
            started = time.perf_counter()
            command = [sys.executable, "-m", "xllm", "batch", MODEL, "-i", "in", "-o", "out"]
            subprocess.run(command, cwd=folder, check=True, capture_output=True)
            return time.perf_counter() - started

    return run(workload.jobs) - run([("Hi", 1)])


def measure(notes: list[str]) -> Iterator[Row]:
    with tempfile.TemporaryDirectory() as shaped:
        AutoConfig.from_pretrained(MODEL, **SHAPE_3B).save_pretrained(shaped)
        AutoTokenizer.from_pretrained(MODEL).save_pretrained(shaped)
        models = {
            "360M": [MODEL],
            "135M": [SMALL],
            "3B, random": [shaped, "--load-format=dummy"],
            "MoE": [MOE],
        }
        for name, arguments in models.items():
            with serve(*arguments) as server:
                resident = psutil.Process(server.pid).memory_info().rss / 1e6
                notes.append(
                    f"{name}: ready after {server.start_seconds:.1f} s, with {resident:,.0f} MB resident."
                )
                subject, few = Subject(server), name.startswith("3B")
                if name != "360M":
                    yield subject.row(f"{name}, 1 at once", load(1, rounds=1 if few else 4))
                    yield subject.row(f"{name}, 16 at once", load(16, *((10, 16) if few else ())))
                    continue
                yield from main_model(subject, notes)
                over_http = subject.row("360M, 32 at once, HTTP", file := load(32))
    yield over_http
    interfaces: dict[str, Callable[[Workload], float]] = {
        "`LLM`": through_python,
        "`xllm batch`": through_batch,
    }
    for name, run in interfaces.items():
        yield over_http._replace(name=f"360M, 32 at once, {name}", seconds=run(file))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--peers", nargs=2, metavar=("PYTHON", "GGUF"), help="as for race.py")
    peers, notes = parser.parse_args().peers, list[str]()
    rows = list(measure(notes))
    workloads = {row.name: row.for_peers for row in rows if row.for_peers}
    theirs = {name: Peers(*peers).ask("seconds", name, workloads) for name in NAMES if peers}
    print("| | Seconds | Tokens/s | Limit over xllm | Best peer over xllm |\n|---|---|---|---|---|")
    for name, seconds, tokens, floor, _ in rows:
        best = min(
            ((times[name], peer) for peer, times in theirs.items() if name in times), default=None
        )
        beside = f"{best[0] / seconds:.2f}, {best[1]}" if best else ""
        print(
            f"| {name} | {seconds:.1f} | {tokens / seconds:.1f} | {floor / seconds:.2f} | {beside} |"
        )
    print("", *notes, sep="\n")


if __name__ == "__main__":
    main()
