"""The peers in the encoders' race, in process and without HTTP.

`encoders.py` runs this file with a Python that has them:

    pip install sentence-transformers openvino && pip uninstall -y openvino-telemetry
"""

import json
import sys
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

from encoder_workloads import WORKLOADS, time_jobs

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


PEERS: dict[str, Callable[[str], Peers]] = {
    "passages": partial(_text_peers, reranks=False),
    "queries": partial(_text_peers, reranks=False),
    "rerank": partial(_text_peers, reranks=True),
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
