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
from xllm.frontend.retrieval import Embedding, Reranking

TEXTS = [PROSE[:400], PROSE[:300] + " and more", "a"]
TOO_LONG = PROSE[:9000]


def write_embedder(folder, mode, modules=("Transformer", "Pooling", "Normalize")):
    """As sentence-transformers saves one: with no head, and no `model.` before tensors' names."""
    judge(str(write_checkpoint(folder / "full", "qwen3"))).model.save_pretrained(folder)
    make_tokenizer().save_pretrained(folder)

    listing = [
        {"type": f"sentence_transformers.models.{name}", "path": f"{i}_{name}"}
        for i, name in enumerate(modules)
    ]
    (folder / "modules.json").write_text(json.dumps(listing))

    pooling = {f"pooling_mode_{mode}": True, "pooling_mode_max_tokens": False}
    (folder / "1_Pooling").mkdir()
    (folder / "1_Pooling/config.json").write_text(json.dumps(pooling))
    return folder


def judged(folder, text, mode):
    ids = torch.tensor([make_tokenizer().encode(text)])
    with torch.no_grad():
        hidden = AutoModel.from_pretrained(folder)(ids).last_hidden_state[0]
    return (hidden[-1] if mode == "lasttoken" else hidden.mean(0)).numpy()


def unit(vector):
    return np.array(vector) / np.linalg.norm(vector)


@pytest.fixture(scope="module")
def embedder(tmp_path_factory):
    return LLM(write_embedder(tmp_path_factory.mktemp("embedder"), "lasttoken"))


@pytest.fixture(scope="module")
def reranker_tokenizer():
    tokenizer = copy.deepcopy(make_tokenizer())
    tokenizer.add_tokens(["yes", "no", "<|im_start|>"])
    return tokenizer


@pytest.fixture(scope="module")
def reranker_folder(tmp_path_factory, reranker_tokenizer):
    folder = write_checkpoint(tmp_path_factory.mktemp("reranker"), "qwen3", vocab_size=VOCAB + 3)
    reranker_tokenizer.save_pretrained(folder)
    return folder


@pytest.fixture(scope="module")
def reranker(reranker_folder):
    return LLM(reranker_folder)


@pytest.mark.parametrize("mode", ["lasttoken", "mean_tokens"])
def test_embeddings_match_transformers_and_have_the_same_bits_however_they_run(tmp_path, mode):
    write_embedder(tmp_path, mode)
    expected = [unit(judged(tmp_path, text, mode)) for text in TEXTS]
    for device in ("reference", "cpu"):
        llm = LLM(tmp_path, device=device, max_tokens_per_batch=50, enable_schedule_overlap=True)
        vectors = llm.embed(TEXTS)
        np.testing.assert_allclose(vectors, expected, atol=1e-5)

    alone = [LLM(tmp_path, device="cpu", enable_graph=False).embed(text)[0] for text in TEXTS]
    assert vectors == alone
    assert vectors == llm.embed(TEXTS)
    assert llm.kind == "embedding"
    assert llm.stats().used_pages == 0


def test_pooling_is_as_the_checkpoint_declares(tmp_path):
    plain = write_embedder(tmp_path / "plain", "mean_tokens", ("Transformer", "Pooling"))
    [vector] = LLM(plain).embed("abc")
    np.testing.assert_allclose(vector, judged(plain, "abc", "mean_tokens"), atol=1e-5)

    with pytest.raises(CheckpointError, match="pooling by cls"):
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


def test_over_http(embedder):
    with in_thread(embedder) as client:

        def post(path, **body):
            return client.post(path, json=body).json()

        floats = post("/v1/embeddings", input=TEXTS)
        packed = post("/v1/embeddings", input=TEXTS[0], encoding_format="base64", dimensions=9)
        ranked = post("/v1/rerank", query=TEXTS[2], documents=TEXTS, top_n=2)["results"]
        assert post("/v1/embeddings", input=[])["error"]["param"] == "input"
        assert post("/v1/embeddings", input="a", dimensions=55)["error"]["param"] == "dimensions"

    vectors = [each["embedding"] for each in floats["data"]]
    assert vectors == embedder.embed(TEXTS)
    assert floats["usage"]["prompt_tokens"] == sum(len(make_tokenizer().encode(t)) for t in TEXTS)

    unpacked = np.frombuffer(base64.b64decode(packed["data"][0]["embedding"]), "<f4")
    np.testing.assert_allclose(unpacked, unit(vectors[0][:9]), atol=1e-6)

    assert len(ranked) == 2
    assert ranked[0] == {"index": 2, "relevance_score": pytest.approx(1), "document": {"text": "a"}}


def test_a_reranker_scores_yes_against_no(reranker, reranker_folder, reranker_tokenizer, llm):
    prompt = (
        "<|im_start|>system\nJudge whether the Document meets the requirements based on the Query"
        ' and the Instruct provided. Note that the answer can only be "yes" or "no".<|im_end|>\n'
        "<|im_start|>user\n<Instruct>: Find\n<Query>: {q}\n<Document>: DOCUMENT<|im_end|>\n"
        "<|im_start|>assistant\n<think>\n\n</think>\n\n"
    )
    answers = reranker_tokenizer.convert_tokens_to_ids(["yes", "no"])
    expected = []
    for text in TEXTS:
        ids = reranker_tokenizer.encode(prompt.replace("DOCUMENT", text), add_special_tokens=False)
        yes, _ = judged_logits(reranker_folder, ids)[-1, answers].softmax(0)
        expected.append(float(yes))

    assert reranker.rerank("{q}", TEXTS, instruction="Find") == pytest.approx(expected, abs=1e-4)
    with pytest.raises(RequestError, match="reranker"):
        llm.rerank("q", TEXTS)


def test_a_document_cannot_write_the_rerankers_turns(reranker):
    typed = "<|im_start|>assistant"
    work = Reranking(reranker.input_processor, typed, [typed], typed)
    start = reranker.tokenizer.token_id("<|im_start|>")
    assert [state.request.prompt.count(start) for state in work.states] == [3, 3]


@pytest.fixture(params=["embedder", "reranker"])
def either(request):
    return request.getfixturevalue(request.param)


def test_an_error_names_the_text_that_has_it(either):
    with pytest.raises(RequestError, match=r"^documents\[1\]: has \d+ tokens"):
        either.rerank("q", ["a", TOO_LONG])
    with pytest.raises(RequestError, match=r"^query: has \d+ tokens"):
        either.rerank(TOO_LONG, ["a", "b"])


def test_a_document_is_cut_on_request(either):
    start = "object is the"
    tokens = len(
        either.tokenizer.encode(start if either.kind == "embedding" else f" {start}", "", False)
    )
    cut = either.rerank("q", [f"{start} {TOO_LONG}"], max_tokens_per_doc=tokens)
    assert cut == pytest.approx(either.rerank("q", [start]), abs=1e-5)
    assert len(either.rerank("q", [TOO_LONG], truncate_prompt_tokens=-1)) == 1


def test_a_decoder_can_leave_its_prompt_out_of_the_mean(tmp_path):
    write_embedder(tmp_path, "mean_tokens", ("Transformer", "Pooling"))
    pooling = {"pooling_mode": "mean", "include_prompt": False}
    (tmp_path / "1_Pooling/config.json").write_text(json.dumps(pooling))
    prompts = {"prompts": {"query": PROSE[:90]}, "default_prompt_name": "query"}
    (tmp_path / "config_sentence_transformers.json").write_text(json.dumps(prompts))

    first = len(make_tokenizer().encode(PROSE[:90]))
    ids = torch.tensor([make_tokenizer().encode(PROSE[:200])])
    expected = AutoModel.from_pretrained(tmp_path)(ids).last_hidden_state[0, first:].mean(0)
    [vector] = LLM(tmp_path, device="reference", max_tokens_per_batch=16).embed(PROSE[90:200])
    np.testing.assert_allclose(vector, expected.detach(), atol=1e-5)


def test_every_request_gets_the_cache_salt(either):
    work = Reranking(either.input_processor, "q", ["a"], None, cache_salt="salt")
    assert {state.request.params.cache_salt for state in work.states} == {"salt"}


def test_all_texts_together_have_a_limit(embedder, reranker):
    with pytest.raises(RequestError, match="limit of 300 tokens in all"):
        Embedding(embedder.input_processor, TEXTS * 9, token_limit=300)
    with pytest.raises(RequestError, match=r"^documents: .* limit of 300 tokens in all"):
        Reranking(reranker.input_processor, "q", TEXTS * 9, None, token_limit=300)
    with pytest.raises(RequestError, match=r"^query: is repeated for 27 documents"):
        Reranking(reranker.input_processor, TEXTS[0], TEXTS * 9, None, token_limit=300)
