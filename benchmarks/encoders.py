"""xllm's encoders over HTTP, beside their peers in process. `--accuracy` compares the outputs."""

import argparse
import base64
import json
import random
import subprocess
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import httpx
import numpy as np

from encoder_workloads import (
    EMBEDDER,
    IMAGE_QUESTION,
    IMAGE_REPLY_TOKENS,
    RERANKER,
    WORKLOADS,
    passages,
    time_jobs,
)
from harness import print_header, print_row, prose, serve
from xllm import LLM

JUDGED = (
    EMBEDDER,
    "sentence-transformers/all-mpnet-base-v2",
    "intfloat/e5-small-v2",
    "answerdotai/ModernBERT-base",
    RERANKER,
)


def _embed(client: httpx.Client, texts: list[str]) -> httpx.Response:
    return client.post("/v1/embeddings", json={"input": texts, "encoding_format": "base64"})


def _rerank(client: httpx.Client, job: tuple[str, list[str]]) -> httpx.Response:
    query, documents = job
    return client.post("/v1/rerank", json={"query": query, "documents": documents})


def _describe(client: httpx.Client, png: bytes) -> httpx.Response:
    url = f"data:image/png;base64,{base64.b64encode(png).decode()}"
    parts = [
        {"type": "image_url", "image_url": {"url": url}},
        {"type": "text", "text": IMAGE_QUESTION},
    ]
    body = {
        "messages": [{"role": "user", "content": parts}],
        "temperature": 0,
        "max_tokens": IMAGE_REPLY_TOKENS,
        "ignore_eos": True,
    }
    return client.post("/v1/chat/completions", json=body)


def _transcribe(client: httpx.Client, wav: bytes) -> httpx.Response:
    files = {"file": ("speech.wav", wav)}
    return client.post("/v1/audio/transcriptions", files=files, data={"language": "en"})


SENDERS: dict[str, Callable[[httpx.Client, Any], httpx.Response]] = {
    "passages": _embed,
    "queries": _embed,
    "rerank": _rerank,
    "image": _describe,
    "speech": _transcribe,
}


def ask_peers(python: str, function: str, *arguments: object) -> Any:
    """Call a function of `encoder_peers.py`."""
    command = [python, Path(__file__).with_name("encoder_peers.py")]
    output = subprocess.check_output(command, input=json.dumps([function, *arguments]).encode())
    return json.loads(output.splitlines()[-1])


def over_http(name: str, seed: int, flags: list[str]) -> float:
    workload = WORKLOADS[name]
    with (
        serve(workload.model, *flags) as server,
        httpx.Client(base_url=server.url, timeout=600, trust_env=False) as client,
    ):
        send = partial(SENDERS[name], client)
        return time_jobs(
            lambda job: send(job).raise_for_status().json(), name, seed, workload.clients
        )


def race(arguments: argparse.Namespace) -> None:
    flags = [f"--quantization={arguments.quantization}"] if arguments.quantization else []
    print_header("workload", "xllm, seconds", "peers, seconds", "best peer over xllm")
    for name in arguments.workloads:
        ours = over_http(name, arguments.seed, flags)
        peers = (
            ask_peers(arguments.peers, "seconds", name, arguments.seed) if arguments.peers else {}
        )
        listed = ", ".join(f"{peer} {seconds:.2f}" for peer, seconds in peers.items())
        print_row(name, f"{ours:.2f}", listed, f"{min(peers.values()) / ours:.2f}" if peers else "")


def accuracy(arguments: argparse.Namespace) -> None:
    """A query and 32 passages, against sentence-transformers in float32."""
    rng = random.Random(arguments.seed)
    query, documents = prose(rng, 8), passages(rng)
    print_header("model", "least cosine", "largest error of a score", "same ranking")

    for model in arguments.models:
        with LLM(model, quantization=arguments.quantization) as llm:
            if llm.kind == "classifier":
                scores = np.array(llm.rerank(query, documents, use_tqdm=False))
                expected = np.array(ask_peers(arguments.peers, "scores", model, query, documents))
                cosine = ""
            else:
                texts = [query, *documents]
                ours = _unit(llm.embed(texts, truncate_prompt_tokens=-1, use_tqdm=False))
                theirs = _unit(ask_peers(arguments.peers, "embeddings", model, texts))
                scores, expected = ours[1:] @ ours[0], theirs[1:] @ theirs[0]
                cosine = f"{(ours * theirs).sum(1).min():.7f}"

        is_same = np.array_equal(scores.argsort(), expected.argsort())
        print_row(model, cosine, f"{abs(scores - expected).max():.1e}", "yes" if is_same else "no")


def _unit(vectors: list[list[float]]) -> Any:
    return vectors / np.linalg.norm(vectors, axis=1, keepdims=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--peers", metavar="PYTHON", help="one with what encoder_peers.py names")
    parser.add_argument("--workloads", nargs="+", choices=WORKLOADS, default=list(WORKLOADS))
    parser.add_argument("--seed", type=int, default=0, help="random seed of the inputs")
    parser.add_argument("--quantization", choices=("int8", "int4"), help="for xllm alone")
    parser.add_argument("--accuracy", action="store_true", help="needs --peers")
    parser.add_argument("--models", nargs="+", default=JUDGED, help="for --accuracy")
    arguments = parser.parse_args()

    if arguments.accuracy and not arguments.peers:
        parser.error("--accuracy needs --peers")
    (accuracy if arguments.accuracy else race)(arguments)


if __name__ == "__main__":
    main()
