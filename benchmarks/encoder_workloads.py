"""The workloads of the encoders' race. They need no xllm, since the peers import it too."""

import io
import random
import subprocess
import tempfile
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

from PIL import Image

from harness import prose, timed

EMBEDDER = "sentence-transformers/all-MiniLM-L6-v2"
RERANKER = "cross-encoder/ms-marco-MiniLM-L6-v2"
VISION_MODEL = "HuggingFaceTB/SmolVLM-256M-Instruct"
IMAGE_QUESTION = "Describe this picture."
IMAGE_REPLY_TOKENS = 24
WHISPER = "openai/whisper-base"


class Workload(NamedTuple):
    """A model, and the requests for it."""

    model: str
    clients: int
    """How many send at a time over HTTP. A peer gets one job after another."""
    jobs: Callable[[random.Random], list[Any]]


def passages(rng: random.Random) -> list[str]:
    return [prose(rng, rng.randint(20, 150)) for _ in range(32)]


def _queries(rng: random.Random) -> list[list[str]]:
    return [[prose(rng, rng.randint(4, 14))] for _ in range(500)]


def picture(rng: random.Random) -> bytes:
    """A PNG file of 640 by 480 pixels."""
    file = io.BytesIO()
    Image.frombytes("RGB", (8, 6), rng.randbytes(8 * 6 * 3)).resize((640, 480)).save(file, "PNG")
    return file.getvalue()


def recording(rng: random.Random) -> bytes:
    """A WAV file with about two minutes of speech. It needs espeak-ng and sox."""
    spoken = subprocess.check_output(["espeak-ng", "--stdout", prose(rng, 330)])
    with tempfile.NamedTemporaryFile(suffix=".wav") as file:
        subprocess.run(["sox", "-R", "-V1", "-", "-r16000", file.name], input=spoken, check=True)
        return file.read()


WORKLOADS = {
    "passages": Workload(EMBEDDER, 4, lambda rng: [passages(rng) for _ in range(24)]),
    "queries": Workload(EMBEDDER, 1, _queries),
    "rerank": Workload(
        RERANKER, 4, lambda rng: [(prose(rng, 8), passages(rng)) for _ in range(16)]
    ),
    "image": Workload(VISION_MODEL, 1, lambda rng: [picture(rng)]),
    "speech": Workload(WHISPER, 1, lambda rng: [recording(rng)]),
}


def time_jobs(run: Callable[[Any], object], name: str, seed: int, clients: int = 1) -> float:
    """The seconds for a workload's jobs, after one other job as a warm-up."""
    make_jobs = WORKLOADS[name].jobs
    run(make_jobs(random.Random(seed + 1))[0])

    jobs = make_jobs(random.Random(seed))
    with ThreadPoolExecutor(clients) as pool:
        return timed(lambda: list(pool.map(run, jobs)))
