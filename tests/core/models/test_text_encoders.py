import json
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from peft import LoraConfig, get_peft_model
from safetensors.torch import save_file
from transformers import AutoModel, AutoModelForSequenceClassification, AutoTokenizer

from support.checkpoints import PROSE
from support.encoders import CONTEXT, FAMILIES, judged, word_pieces, write_encoder, write_modules
from support.servers import in_thread
from xllm import LLM, RequestError
from xllm.errors import CheckpointError, ConfigError, GenerationError
from xllm.frontend.retrieval import Reranking
from xllm.models.families.bert import TEXT_ENCODERS

TEXTS = [PROSE[:380], "a", PROSE[500:560] + " [PAD] and more"]
TOO_LONG = PROSE[:2000]
EXACT = {"device": "reference", "dtype": "float32"}


def close(found, expected, tolerance=2e-5):
    np.testing.assert_allclose(found, np.asarray(expected), atol=tolerance)


def cosines(first, second):
    return torch.cosine_similarity(torch.tensor(first), torch.as_tensor(second))


@pytest.fixture(scope="module")
def bert(tmp_path_factory):
    folder = tmp_path_factory.mktemp("bert")
    return folder, write_encoder(folder)


@pytest.fixture(scope="module")
def embedder(bert):
    with LLM(bert[0], **EXACT) as llm:
        yield llm


@pytest.fixture(scope="module")
def cross_encoder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("cross")
    model = write_encoder(folder, labels=1)
    with LLM(folder, **EXACT) as llm:
        yield llm, model


def test_every_family_is_tested():
    assert FAMILIES.keys() == TEXT_ENCODERS.keys()


@pytest.mark.parametrize("family", FAMILIES)
def test_a_family_embeds_and_classifies_as_in_transformers(tmp_path, family):
    model = write_encoder(tmp_path, family, labels=3)
    classifier = LLM(tmp_path, **EXACT)
    pair = {"text": TEXTS[1], "text_pair": TEXTS[0]}
    expected = [*(judged(model, text) for text in TEXTS), judged(model, TEXTS[1], TEXTS[0])]

    scores = classifier.classify([*TEXTS, pair])
    assert classifier.kind == "classifier"
    assert classifier.config.max_model_len == CONTEXT
    assert list(scores[0]) == ["LABEL_0", "LABEL_1", "LABEL_2"]
    close([list(each.values()) for each in scores], torch.stack(expected).softmax(1))

    vectors = LLM(tmp_path, backend="embedding", **EXACT).embed(TEXTS)
    close(vectors, [judged(model.base_model, text).mean(0) for text in TEXTS])


@pytest.mark.parametrize(("family", "mode"), [("mpnet", "mean"), ("modernbert", "cls")])
def test_a_vector_has_the_same_bits_alone_or_in_a_crowd(tmp_path, family, mode):
    model = write_encoder(tmp_path, family)
    write_modules(tmp_path, Pooling={"pooling_mode": mode})
    texts = [PROSE[40 * i : 49 * i + 1] for i in range(30)]
    eager = LLM(tmp_path, device="cpu", enable_graph=False)
    alone = [eager.embed(text)[0] for text in texts]

    llm = LLM(tmp_path, device="cpu", max_tokens_per_batch=200)
    assert llm.embed(texts) == alone
    assert llm.stats().device.graph_replays < len(texts) / 2
    assert not any(llm.stats().device.eager_steps.values())
    with ThreadPoolExecutor(8) as clients:
        assert [vector for [vector] in clients.map(llm.embed, texts)] == alone

    hidden = [judged(model, text) for text in texts]
    expected = torch.stack([rows[0] if mode == "cls" else rows.mean(0) for rows in hidden])
    assert cosines(alone, expected).min() > 0.99999
    assert llm.backend.target.dtype == torch.float16
    assert llm.backend.batch_invariant


def test_every_mode_of_pooling_without_the_prompt(tmp_path):
    model = write_encoder(tmp_path)
    modes = ["weightedmean", "cls", "max", "mean", "mean_sqrt_len_tokens", "lasttoken"]
    write_modules(tmp_path, Pooling={"pooling_mode": modes, "include_prompt": False})
    settings = {"prompts": {"query": "the object "}}
    (tmp_path / "config_sentence_transformers.json").write_text(json.dumps(settings))

    first = len(word_pieces().encode("the object ")) - 1
    rows = judged(model, "the object " + TEXTS[2])[first:]
    weights = torch.arange(len(rows)) + first + 1.0
    expected = [weights @ rows / weights.sum(), rows[0], rows.amax(0), rows.mean(0)]
    expected += [rows.sum(0) / len(rows) ** 0.5, rows[-1]]
    close(LLM(tmp_path, **EXACT).embed(TEXTS[2], prompt_name="query")[0], torch.cat(expected))


def test_dense_modules_prompts_case_and_length(tmp_path):
    model = write_encoder(tmp_path)
    linear = {"out_features": 9, "bias": False, "activation_function": "torch.nn.Identity"}
    pooling = {"pooling_mode_cls_token": True, "pooling_mode_mean_tokens": False}
    write_modules(
        tmp_path, Pooling=pooling, Dense1={"out_features": 20}, Dense2=linear, Normalize={}
    )
    first, bias, second = torch.randn(20, 48) / 7, torch.randn(20), torch.randn(9, 20)
    save_file({"linear.weight": first, "linear.bias": bias}, tmp_path / "Dense1/model.safetensors")
    save_file({"linear.weight": second}, tmp_path / "Dense2/model.safetensors")

    prompts = {"prompts": {"passage": "of ", "other": "in "}, "default_prompt_name": "other"}
    (tmp_path / "config_sentence_transformers.json").write_text(json.dumps(prompts))
    module = {"max_seq_length": 20, "do_lower_case": True}
    (tmp_path / "sentence_bert_config.json").write_text(json.dumps(module))

    def expected(text):
        vector = second @ torch.tanh(first @ judged(model, text)[0] + bias)
        return vector / vector.norm()

    llm = LLM(tmp_path, **EXACT)
    close(llm.embed("The List")[0], expected("in the list"))
    close(llm.embed("The List", prompt_name="document")[0], expected("of the list"))
    close(llm.rerank("a", ["b"]), [expected("in a") @ expected("of b")])
    assert llm.config.max_model_len == 20
    assert LLM(tmp_path, max_model_len=99, **EXACT).config.max_model_len == 99
    with pytest.raises(RequestError, match=r"^prompt_name: .*passage, other"):
        llm.embed("a", prompt_name="title")
    with pytest.raises(RequestError, match=r"^dimensions: .* to 9"):
        llm.embed("a", dimensions=10)


def test_a_long_input_is_refused_with_its_index_unless_it_may_be_cut(bert, embedder):
    with pytest.raises(RequestError, match=rf"^prompt\[1\]: has \d+ tokens, .* most {CONTEXT};"):
        embedder.embed(["a", TOO_LONG])
    with pytest.raises(RequestError, match=r"^truncate_prompt_tokens: leaves no room"):
        embedder.embed("a", truncate_prompt_tokens=2)

    for asked, kept in [(-1, CONTEXT), (9, 9), (9999, CONTEXT)]:
        expected = judged(bert[1], TOO_LONG, truncation=True, max_length=kept).mean(0)
        close(embedder.embed(TOO_LONG, truncate_prompt_tokens=asked)[0], expected)

    huge = TOO_LONG + PROSE * 3
    assert embedder.embed(huge, truncate_prompt_tokens=9) == embedder.embed(
        TOO_LONG, truncate_prompt_tokens=9
    )


def test_a_cross_encoder_scores_pairs_and_cuts_them_as_tokenizers_does(cross_encoder):
    llm, model = cross_encoder
    documents = [TEXTS[0], "a", TOO_LONG]
    with pytest.raises(RequestError, match=r"^documents\[2\]: has \d+ tokens"):
        llm.rerank("a", documents)
    with pytest.raises(RequestError, match=r"^query: has \d+ tokens"):
        llm.rerank(TOO_LONG, ["a"])

    for query in ("the list", PROSE[:700]):
        cut = {"truncation": "longest_first", "max_length": 50}
        expected = [judged(model, query, text, **cut).sigmoid()[0] for text in documents]
        close(llm.rerank(query, documents, truncate_prompt_tokens=50), expected)
    assert llm.rerank("a", ["the of in is"], max_tokens_per_doc=2) == llm.rerank("a", ["the of"])


def test_a_document_cannot_write_a_separator(cross_encoder):
    llm, _ = cross_encoder
    [state] = Reranking(llm.input_processor, "a [SEP]", ["[SEP] b"], None).states
    assert state.request.prompt.count(llm.tokenizer.token_id("[SEP]")) == 2


@pytest.mark.parametrize(
    ("settings", "activation"),
    [
        ({"labels": 1, "sbert_ce_default_activation_function": "torch.nn.Identity"}, torch.clone),
        ({"labels": 2, "problem_type": "multi_label_classification"}, torch.sigmoid),
    ],
)
def test_scores_have_the_declared_activation(tmp_path, settings, activation):
    model = write_encoder(tmp_path, **settings)
    [scores] = LLM(tmp_path, **EXACT).classify("a")
    close(list(scores.values()), activation(judged(model, "a")))


def test_the_routes(cross_encoder, embedder):
    llm, _ = cross_encoder
    request = {"query": "the list", "documents": ["a", {"text": "of"}]}
    scores = llm.rerank("the list", ["a", "of"])
    best = {"index": scores.index(max(scores)), "relevance_score": max(scores)}

    with in_thread(llm) as client:

        def post(path, **body):
            return client.post(path, json=body).json()

        assert post("/v2/rerank", **request, top_n=1)["results"] == [best]
        assert post("/rerank", **request)["results"] == post("/v1/rerank", **request)["results"]
        assert post("/rerank", query="a", documents=["a"])["results"][0]["document"] == {
            "text": "a"
        }
        assert post("/v2/rerank", query="a", documents=[TOO_LONG], max_tokens_per_doc=4096)[
            "results"
        ]

        [row] = post("/classify", input=[{"text": "the list", "text_pair": "a"}])["data"]
        probs = pytest.approx(scores[:1])
        assert row == {"index": 0, "label": "LABEL_0", "probs": probs, "num_classes": 1}
        assert post("/classify", input=["a", TOO_LONG])["error"]["param"] == "input[1]"
        assert "is a classifier" in post("/v1/embeddings", input="a")["error"]["message"]

        chat = post("/v1/chat/completions", messages=[{"role": "user", "content": "a"}])
        assert "cannot generate" in chat["error"]["message"]
        assert "cannot generate" in post("/v1/completions", prompt="a")["error"]["message"]
        assert client.get("/metrics").status_code == 200

    with in_thread(embedder) as client:
        reply = client.post("/v1/embeddings", json={"input": TOO_LONG, "truncate_prompt_tokens": 7})
        assert reply.json()["usage"]["prompt_tokens"] == 7
        assert client.post("/v1/embeddings", json={"input": []}).status_code == 400
        assert client.post("/classify", json={"input": "a"}).status_code == 400


@pytest.mark.parametrize(
    "settings",
    [{"tp_size": 2}, {"draft_model": "x"}, {"enable_lora": True}, {"backend": "llm"}],
)
def test_what_an_encoder_cannot_do_is_refused(bert, settings):
    with pytest.raises((ConfigError, CheckpointError), match="is a text encoder"):
        LLM(bert[0], **settings)


def test_what_would_be_run_wrongly_is_refused(tmp_path):
    write_encoder(tmp_path / "relative", position_embedding_type="relative_key")
    with pytest.raises(CheckpointError, match="position_embedding_type is 'relative_key'"):
        LLM(tmp_path / "relative", **EXACT)

    write_encoder(tmp_path)
    write_modules(tmp_path, SpladePooling={})
    with pytest.raises(CheckpointError, match="SpladePooling"):
        LLM(tmp_path, **EXACT)


def test_an_adapter_is_merged(tmp_path):
    write_encoder(tmp_path / "base")
    lora = LoraConfig(target_modules=["query", "value"], init_lora_weights=False)
    adapted = get_peft_model(AutoModel.from_pretrained(tmp_path / "base"), lora).eval()
    adapted.save_pretrained(tmp_path / "adapter")
    [vector] = LLM(tmp_path / "adapter", **EXACT).embed(TEXTS[0])
    close(vector, judged(adapted, TEXTS[0]).mean(0))


def test_an_overflow_is_an_error(tmp_path):
    model = write_encoder(tmp_path)
    model.embeddings.word_embeddings.weight.data[7] = torch.inf
    model.save_pretrained(tmp_path)
    with pytest.raises(GenerationError, match="not finite"):
        LLM(tmp_path, **EXACT).embed([0, 7, 2])


@pytest.mark.parametrize("device", ["reference", "cpu"])
def test_quantized(bert, embedder, device):
    vectors = LLM(bert[0], device=device, quantization="int8").embed(TEXTS)
    assert cosines(vectors, embedder.embed(TEXTS)).min() > 0.999


def test_in_the_engines_own_process(bert, embedder):
    with LLM(bert[0], engine_mode="process", **EXACT) as llm:
        close(llm.embed(TEXTS), embedder.embed(TEXTS), tolerance=1e-6)
        assert llm.stats().total_pages == 0


@pytest.mark.real
def test_a_real_embedder_and_a_real_reranker():
    name = "sentence-transformers/all-MiniLM-L6-v2"
    query, *documents = texts = ["How do I catch an error?", PROSE[:900], "Use try and except."]
    vectors = LLM(name, device="cpu").embed(texts)
    tokenizer, model = AutoTokenizer.from_pretrained(name), AutoModel.from_pretrained(name)
    with torch.no_grad():
        expected = [model(**tokenizer(text, return_tensors="pt"))[0][0].mean(0) for text in texts]
    assert cosines(vectors, torch.stack(expected)).min() > 0.99999

    name = "cross-encoder/ms-marco-MiniLM-L6-v2"
    pairs = tokenizer([query] * 2, documents, padding=True, return_tensors="pt")
    with torch.no_grad():
        logits = AutoModelForSequenceClassification.from_pretrained(name)(**pairs).logits
    close(LLM(name, device="cpu").rerank(query, documents), logits[:, 0], tolerance=0.02)
