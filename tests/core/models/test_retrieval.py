import base64
import copy
import json

import numpy as np
import pytest
import torch
from transformers import AutoModel

from support.checkpoints import PROSE, VOCAB, judge, judged_logits, make_tokenizer, write_checkpoint
from support.servers import in_thread
from xllm import LLM, RequestError
from xllm.errors import CheckpointError

TEXTS = [PROSE[:400], PROSE[:300] + " and more", "a"]


def write_embedder(folder, mode, modules=("Transformer", "Pooling", "Normalize")):
    """As sentence-transformers saves one: with no head, and no `model.` before the names of its tensors."""
    judge(str(write_checkpoint(folder / "full", "qwen3"))).model.save_pretrained(folder)
    make_tokenizer().save_pretrained(folder)
    listing = [
        {"type": f"sentence_transformers.models.{name}", "path": f"{i}_{name}"}
        for i, name in enumerate(modules)
    ]
    (folder / "modules.json").write_text(json.dumps(listing))
    (folder / "1_Pooling").mkdir()
    (folder / "1_Pooling/config.json").write_text(
        json.dumps({f"pooling_mode_{mode}": True, "pooling_mode_max_tokens": False})
    )
    return folder


def judged(folder, text, mode):
    with torch.no_grad():
        hidden = AutoModel.from_pretrained(folder)(
            torch.tensor([make_tokenizer().encode(text)])
        ).last_hidden_state[0]
    return (hidden[-1] if mode == "lasttoken" else hidden.mean(0)).numpy()


@pytest.mark.parametrize("mode", ["lasttoken", "mean_tokens"])
def test_embeddings_match_transformers_and_have_the_same_bits_however_they_run(tmp_path, mode):
    expected = np.array(
        [
            judged(write_embedder(tmp_path, mode), TEXTS[0], mode),
            *(judged(tmp_path, t, mode) for t in TEXTS[1:]),
        ]
    )
    for device in ("reference", "cpu"):
        llm = LLM(tmp_path, device=device, max_tokens_per_batch=50, enable_schedule_overlap=True)
        vectors = llm.embed(TEXTS)
        np.testing.assert_allclose(
            vectors, expected / np.linalg.norm(expected, axis=1, keepdims=True), atol=1e-5
        )
    assert (
        vectors
        == llm.embed(TEXTS)
        == [LLM(tmp_path, device="cpu", enable_graph=False).embed(text)[0] for text in TEXTS]
    )
    assert (llm.kind, llm.stats().used_pages) == ("embedding", 0)


def test_pooling_is_as_the_checkpoint_declares(tmp_path):
    plain = write_embedder(tmp_path / "plain", "mean_tokens", ("Transformer", "Pooling"))
    np.testing.assert_allclose(
        LLM(plain).embed("abc")[0], judged(plain, "abc", "mean_tokens"), atol=1e-5
    )
    with pytest.raises(CheckpointError, match="cls_token"):
        LLM(write_embedder(tmp_path / "cls", "cls_token"))
    with pytest.raises(CheckpointError, match="Dense"):
        LLM(write_embedder(tmp_path / "dense", "lasttoken", ("Transformer", "Pooling", "Dense")))


def test_the_kind_decides_what_a_model_does_and_an_explicit_one_wins(tiny, llm):
    with pytest.raises(RequestError, match="--backend embedding"):
        llm.embed("a")
    embedder = LLM(tiny, backend="embedding")
    assert np.linalg.norm(embedder.embed("a")) == pytest.approx(1)
    with pytest.raises(RequestError, match="embedding model"):
        embedder.generate("a")


def test_over_http(tmp_path):
    llm = LLM(write_embedder(tmp_path, "lasttoken"))
    with in_thread(llm) as client:
        floats = client.post("/v1/embeddings", json={"input": TEXTS}).json()
        packed = client.post(
            "/v1/embeddings", json={"input": TEXTS[0], "encoding_format": "base64", "dimensions": 9}
        ).json()
        ranked = client.post(
            "/v1/rerank", json={"query": TEXTS[2], "documents": TEXTS, "top_n": 2}
        ).json()["results"]
        for field, value in {"input": [], "dimensions": 55}.items():
            assert (
                client.post("/v1/embeddings", json={"input": "a", field: value}).json()["error"][
                    "param"
                ]
                == field
            )
    assert [each["embedding"] for each in floats["data"]] == llm.embed(TEXTS)
    assert floats["usage"]["prompt_tokens"] == sum(
        len(make_tokenizer().encode(text)) for text in TEXTS
    )
    start = np.array(floats["data"][0]["embedding"][:9])
    np.testing.assert_allclose(
        np.frombuffer(base64.b64decode(packed["data"][0]["embedding"]), "<f4"),
        start / np.linalg.norm(start),
        atol=1e-6,
    )
    assert (len(ranked), ranked[0]) == (
        2,
        {"index": 2, "relevance_score": pytest.approx(1), "document": {"text": "a"}},
    )


def test_a_reranker_scores_yes_against_no(tmp_path, llm):
    tokenizer = copy.deepcopy(make_tokenizer())
    tokenizer.add_tokens(["yes", "no", "<|im_start|>"])
    tokenizer.save_pretrained(write_checkpoint(tmp_path, "qwen3", vocab_size=VOCAB + 3))
    prompt = (
        "<|im_start|>system\nJudge whether the Document meets the requirements based on the Query and the Instruct"
        ' provided. Note that the answer can only be "yes" or "no".<|im_end|>\n<|im_start|>user\n<Instruct>: Find\n'
        "<Query>: {q}\n<Document>: DOCUMENT<|im_end|>\n<|im_start|>assistant\n<think>\n\n</think>\n\n"
    )
    logits = [
        judged_logits(
            tmp_path, tokenizer.encode(prompt.replace("DOCUMENT", t), add_special_tokens=False)
        )[-1]
        for t in TEXTS
    ]
    expected = [
        float(each[tokenizer.convert_tokens_to_ids(["yes", "no"])].softmax(0)[0]) for each in logits
    ]
    assert LLM(tmp_path).rerank("{q}", TEXTS, instruction="Find") == pytest.approx(
        expected, abs=1e-4
    )
    with pytest.raises(RequestError, match="reranker"):
        llm.rerank("q", TEXTS)
