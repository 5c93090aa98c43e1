"""The peers in the encoders' race, in process and without HTTP.

`encoders.py` runs this file with a Python that has them:

    pip install sentence-transformers openvino faster-whisper "av<17"
    pip uninstall -y openvino-telemetry
"""

import io
import json
import os
import sys
import tempfile
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

from encoder_workloads import IMAGE_QUESTION, IMAGE_REPLY_TOKENS, WORKLOADS, time_jobs

Peers = Iterator[tuple[str, Callable[[Any], object]]]
"""The name of each, and its way to run one job."""

_BATCH = 8  # texts of similar length, so that little is padding


def _text_peers(model: str, *, reranks: bool) -> Peers:
    from sentence_transformers import CrossEncoder, SentenceTransformer

    if reranks:
        reranker = CrossEncoder(model)
        yield "sentence-transformers", lambda job: reranker.rank(*job, batch_size=_BATCH)
    else:
        yield "sentence-transformers", partial(SentenceTransformer(model).encode, batch_size=_BATCH)
    yield "OpenVINO", _openvino(model, reranks=reranks)


def _openvino(model: str, *, reranks: bool) -> Callable[[Any], None]:
    import openvino
    from transformers import AutoModel, AutoModelForSequenceClassification, AutoTokenizer

    tokenize = partial(AutoTokenizer.from_pretrained(model), padding=True)
    original = (AutoModelForSequenceClassification if reranks else AutoModel).from_pretrained(model)
    example = dict(tokenize(["a b c", "d"], return_tensors="pt"))
    network = openvino.compile_model(openvino.convert_model(original, example_input=example), "CPU")

    def run(job: Any) -> None:
        texts = sorted(job[1] if reranks else job, key=len)
        for first in range(0, len(texts), _BATCH):
            batch = texts[first : first + _BATCH]
            queries = [[job[0]] * len(batch)] if reranks else []
            network(dict(tokenize(*queries, batch, return_tensors="np")))

    return run


def _image_peers(model: str) -> Peers:
    import torch
    from PIL import Image
    from transformers import AutoModelForImageTextToText, AutoProcessor

    processor = AutoProcessor.from_pretrained(model)
    parts = [{"type": "image"}, {"type": "text", "text": IMAGE_QUESTION}]
    chat = [{"role": "user", "content": parts}]
    text = processor.apply_chat_template(chat, add_generation_prompt=True)

    # Without bfloat16 instructions that type is many times slower.
    dtype = torch.bfloat16 if torch.cpu._is_avx512_bf16_supported() else torch.float32
    network = AutoModelForImageTextToText.from_pretrained(model, dtype=dtype)
    length = dict.fromkeys(("min_new_tokens", "max_new_tokens"), IMAGE_REPLY_TOKENS)

    def run(png: bytes) -> str:
        inputs = processor(text=text, images=[Image.open(io.BytesIO(png))], return_tensors="pt")
        [tokens] = network.generate(**inputs.to(dtype), **length)
        return processor.decode(tokens[-IMAGE_REPLY_TOKENS:])

    yield "Transformers", run


def _speech_peers(model: str) -> Peers:
    from ctranslate2.converters import TransformersConverter
    from faster_whisper import BatchedInferencePipeline, WhisperModel

    def transcribe(pipeline: Any, wav: bytes) -> list[Any]:
        segments, _ = pipeline.transcribe(io.BytesIO(wav), "en", beam_size=1, temperature=0)
        return list(segments)

    threads = len(os.sched_getaffinity(0))
    with tempfile.TemporaryDirectory() as folder:
        files = ["tokenizer.json", "preprocessor_config.json"]
        TransformersConverter(model, copy_files=files).convert(folder, force=True)
        for kind in ("float32", "int8"):
            whisper = WhisperModel(folder, "cpu", compute_type=kind, cpu_threads=threads)
            yield f"faster-whisper {kind}", partial(transcribe, BatchedInferencePipeline(whisper))


PEERS: dict[str, Callable[[str], Peers]] = {
    "passages": partial(_text_peers, reranks=False),
    "queries": partial(_text_peers, reranks=False),
    "rerank": partial(_text_peers, reranks=True),
    "image": _image_peers,
    "speech": _speech_peers,
}


def seconds(workload: str, seed: int) -> dict[str, float]:
    peers = PEERS[workload](WORKLOADS[workload].model)
    return {name: time_jobs(run, workload, seed) for name, run in peers}


def embeddings(model: str, texts: list[str]) -> list[list[float]]:
    from sentence_transformers import SentenceTransformer

    embedder = SentenceTransformer(model, model_kwargs={"dtype": "float32"})
    return embedder.encode(texts, batch_size=_BATCH).tolist()


def scores(model: str, query: str, documents: list[str]) -> list[float]:
    from sentence_transformers import CrossEncoder

    return CrossEncoder(model).predict([(query, each) for each in documents]).tolist()


if __name__ == "__main__":
    function, *arguments = json.load(sys.stdin)
    known = {each.__name__: each for each in (seconds, embeddings, scores)}
    print(json.dumps(known[function](*arguments)))
