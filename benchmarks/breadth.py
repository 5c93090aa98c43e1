"""Speed across models, contexts, clients, ways of sampling and interfaces.

Each row is set against the hardware's limit, and some against the best peer.
"""

import argparse
import json
import random
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from itertools import pairwise
from pathlib import Path
from typing import Any, NamedTuple

from transformers import AutoConfig, AutoTokenizer

from harness import (
    MODEL,
    MOE_MODEL,
    SMALL_MODEL,
    Server,
    print_header,
    print_row,
    prose,
    serve,
    timed,
)
from peers import NAMES, Peers, add_peers_flag
from workloads import SAMPLING, Workload, time_workload
from xllm import LLM, SamplingParams
from xllm.bench.limit import Limit
from xllm.bench.subjects import Hardware, Timing
from xllm.engine.stats import ModelSize

SHAPE_3B = {
    "hidden_size": 3072,
    "intermediate_size": 8192,
    "num_hidden_layers": 28,
    "head_dim": 128,
    "num_attention_heads": 24,
    "num_key_value_heads": 8,
}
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
SAMPLING_VARIANTS: dict[str, dict[str, Any]] = {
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
    """One line of the table."""

    name: str
    seconds: float
    tokens: int
    limit_seconds: float
    """The least that the hardware could take."""
    for_peers: Workload | None = None


def workload(clients: int, words: int = 30, tokens: int = 48, rounds: int = 1) -> Workload:
    return Workload(clients, [(prose(rng, words), tokens) for _ in range(clients * rounds)])


class Subject:
    """A server that is warm, and the limit of the hardware for its model."""

    def __init__(self, server: Server) -> None:
        self._server = server
        size = ModelSize(
            body=int(server.metric("xllm_model_body_parameters")),
            head=int(server.metric("xllm_model_head_parameters")),
            bytes_per_parameter=server.metric("xllm_model_bytes_per_parameter"),
        )
        self._limit = Limit.measure(Hardware(size, "cpu", "float32"))
        self.row("warm up", workload(1, words=5, tokens=16))

    def complete(self, prompt: str, tokens: int, **fields: Any) -> Timing:
        body = {
            "prompt": prompt,
            "max_tokens": tokens,
            "stream_options": {"include_usage": True},
            **SAMPLING,
            **fields,
        }
        arrivals = []
        started = time.perf_counter()
        for event in self._server.stream(body):
            if event["choices"]:
                arrivals.append(time.perf_counter())

        usage = event["usage"]
        return Timing(
            started=started,
            arrivals=arrivals,
            prompt_tokens=usage["prompt_tokens"],
            cached_tokens=0,
            output_tokens=usage["completion_tokens"],
        )

    def row(self, name: str, requests: Workload, *, peers: bool = False, **fields: Any) -> Row:
        timings = []

        def complete(prompt: str, tokens: int) -> None:
            timings.append(self.complete(prompt, tokens, **fields))

        seconds = time_workload(complete, requests)
        return Row(
            name=name,
            seconds=seconds,
            tokens=sum(timing.output_tokens for timing in timings),
            limit_seconds=self._limit.seconds(timings, requests.clients),
            for_peers=requests if peers else None,
        )


@contextmanager
def served(name: str, notes: list[str], model: str, *flags: str) -> Iterator[Subject]:
    with serve(model, *flags) as server:
        notes.append(
            f"{name}: ready after {server.start_seconds:.1f} s, "
            f"with {server.resident_bytes() / 1e6:,.0f} MB resident."
        )
        yield Subject(server)


def main_model_rows(subject: Subject) -> Iterator[Row]:
    for clients, rounds in ((1, 4), (4, 2), (16, 1), (128, 1)):
        yield subject.row(f"360M, {clients} at once", workload(clients, rounds=rounds), peers=True)
    yield subject.row("360M, context of 100", workload(1, words=85, rounds=4), peers=True)
    yield subject.row("360M, context of 8,000", workload(1, words=6850), peers=True)
    for name, fields in SAMPLING_VARIANTS.items():
        yield subject.row(f"360M, {name}, 1 at once", workload(1, rounds=3), **fields)
        yield subject.row(f"360M, {name}, 16 at once", workload(16), **fields)


def worst_gap_beside_a_long_prompt(subject: Subject) -> str:
    jobs = workload(4, words=5, tokens=100).jobs
    with ThreadPoolExecutor() as pool:
        streams = [pool.submit(subject.complete, prompt, tokens) for prompt, tokens in jobs]
        time.sleep(1)
        subject.complete(prose(rng, 1800), 1)

    gap = max(
        later - earlier
        for stream in streams
        for earlier, later in pairwise(stream.result().arrivals)
    )
    return (
        "While a prompt of 1,800 words arrives, "
        f"the worst gap in four other streams is {gap:.2f} s."
    )


def through_python(requests: Workload) -> float:
    prompts = [prompt for prompt, _ in requests.jobs]
    params = [SamplingParams(max_tokens=tokens, **SAMPLING) for _, tokens in requests.jobs]
    with LLM(MODEL) as llm:
        return timed(lambda: llm.generate(prompts, params, use_tqdm=False))


def through_batch(requests: Workload) -> float:
    """The time of `xllm batch`, less that for a file of one token, which is start-up."""
    return time_batch_file(requests.jobs) - time_batch_file([("Hi", 1)])


def time_batch_file(jobs: list[tuple[str, int]]) -> float:
    lines = []
    for index, (prompt, tokens) in enumerate(jobs):
        body = {"prompt": prompt, "max_tokens": tokens, **SAMPLING}
        line = {"custom_id": str(index), "method": "POST", "url": "/v1/completions", "body": body}
        lines.append(json.dumps(line))

    command = [sys.executable, "-m", "xllm", "batch", MODEL, "-i", "in", "-o", "out"]
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "in").write_text("\n".join(lines))
        return timed(lambda: subprocess.run(command, cwd=folder, check=True, capture_output=True))


@contextmanager
def config_of_3b() -> Iterator[str]:
    """A folder with a larger model's config and no weights."""
    with tempfile.TemporaryDirectory() as folder:
        AutoConfig.from_pretrained(MODEL, **SHAPE_3B).save_pretrained(folder)
        AutoTokenizer.from_pretrained(MODEL).save_pretrained(folder)
        yield folder


def measure(notes: list[str]) -> Iterator[Row]:
    with served("360M", notes, MODEL) as subject:
        yield from main_model_rows(subject)
        notes.append(worst_gap_beside_a_long_prompt(subject))
        for_each_interface = workload(32)
        over_http = subject.row("360M, 32 at once, HTTP", for_each_interface)

    with served("135M", notes, SMALL_MODEL) as subject:
        yield subject.row("135M, 1 at once", workload(1, rounds=4))
        yield subject.row("135M, 16 at once", workload(16))
    with (
        config_of_3b() as folder,
        served("3B, random", notes, folder, "--load-format=dummy") as subject,
    ):
        yield subject.row("3B, random, 1 at once", workload(1))
        yield subject.row("3B, random, 16 at once", workload(16, words=10, tokens=16))
    with served("MoE", notes, MOE_MODEL) as subject:
        yield subject.row("MoE, 1 at once", workload(1, rounds=4))
        yield subject.row("MoE, 16 at once", workload(16))

    yield over_http
    for name, run in (("`LLM`", through_python), ("`xllm batch`", through_batch)):
        yield over_http._replace(name=f"360M, 32 at once, {name}", seconds=run(for_each_interface))


def best_peer(row: Row, peer_seconds: dict[str, dict[str, float]]) -> str:
    rivals = [(times[row.name], peer) for peer, times in peer_seconds.items() if row.name in times]
    if not rivals:
        return ""
    seconds, peer = min(rivals)
    return f"{seconds / row.seconds:.2f}, {peer}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add_peers_flag(parser)
    arguments = parser.parse_args()

    notes: list[str] = []
    rows = list(measure(notes))
    peer_seconds = {}
    if arguments.peers:
        workloads = {row.name: row.for_peers for row in rows if row.for_peers}
        peer_seconds = {name: Peers(*arguments.peers).time_all(name, workloads) for name in NAMES}

    print_header("", "Seconds", "Tokens/s", "Limit over xllm", "Best peer over xllm")
    for row in rows:
        print_row(
            row.name,
            f"{row.seconds:.1f}",
            f"{row.tokens / row.seconds:.1f}",
            f"{row.limit_seconds / row.seconds:.2f}",
            best_peer(row, peer_seconds),
        )
    print("", *notes, sep="\n")


if __name__ == "__main__":
    main()
