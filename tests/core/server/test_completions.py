"""Completions and chat completions, whole and streamed."""

import pytest

from support.servers import events

HELLO = [{"role": "user", "content": "Hello"}]


def post(client, path, body):
    response = client.post(path, json=body)
    assert response.status_code == 200, response.text
    return events(response) if body.get("stream") else response.json()


def complete(client, **body):
    return post(client, "/v1/completions", {"prompt": "The value", "seed": 0, **body})


def chat(client, **body):
    defaults = {"messages": HELLO, "seed": 0, "max_tokens": 30}
    return post(client, "/v1/chat/completions", defaults | body)


def pieces(chunks, index):
    return [choice for chunk in chunks for choice in chunk["choices"] if choice["index"] == index]


@pytest.mark.parametrize(
    "extra",
    [
        {},
        {"stop": ["e", " t"]},
        {"echo": True},
        {"echo": True, "prompt": [9] * 90, "logprobs": 100, "max_tokens": 2},
        {"prompt": ["Ünï", [8, 9]]},
    ],
)
def test_a_streamed_completion_is_the_whole_one(client, extra):
    body = {"max_tokens": 40, "n": 2, "logprobs": 2, **extra}
    whole = complete(client, **body)
    *chunks, last = complete(client, **body, stream=True, stream_options={"include_usage": True})
    assert last["choices"] == []
    assert last["usage"] == whole["usage"]

    for choice in whole["choices"]:
        own = pieces(chunks, choice["index"])
        *earlier, final = [piece["finish_reason"] for piece in own]
        assert "".join(piece["text"] for piece in own) == choice["text"]
        assert not any(earlier)
        assert final == choice["finish_reason"]
        for name in ("tokens", "text_offset"):
            streamed = [each for piece in own for each in piece["logprobs"][name]]
            assert streamed == choice["logprobs"][name]


def test_a_long_echo_is_streamed_in_small_chunks(client):
    chunks = complete(client, prompt=[9] * 200, echo=True, logprobs=100, max_tokens=0, stream=True)
    sizes = [len(piece["logprobs"]["tokens"]) for piece in pieces(chunks, 0)]
    assert sum(sizes) == 200
    assert max(sizes) <= 40


def test_continuous_usage_grows_to_the_final_usage(client):
    options = {"include_usage": True, "continuous_usage_stats": True}
    body = {"prompt": [[55] * 40, [56]], "n": 2, "max_tokens": 3, "ignore_eos": True, "logprobs": 0}
    complete(client, **body)
    *chunks, last = complete(client, **body, stream=True, stream_options=options)

    assert [chunk["usage"]["completion_tokens"] for chunk in chunks] == list(range(1, 13))
    assert chunks[-1]["usage"] == last["usage"]
    assert last["usage"]["prompt_tokens_details"]["cached_tokens"] == 32


def test_a_streamed_chat_is_the_whole_one(client):
    body = {"n": 2, "logprobs": True, "top_logprobs": 2}
    chunks = chat(client, **body, stream=True)
    for choice in chat(client, **body)["choices"]:
        first, *own = pieces(chunks, choice["index"])
        text = "".join(piece["delta"].get("content", "") for piece in own)
        assert first["delta"]["role"] == "assistant"
        assert text == choice["message"]["content"]

        streamed = [each for piece in own for each in piece["logprobs"]["content"]]
        whole = choice["logprobs"]["content"]
        assert [each["bytes"] for each in streamed] == [each["bytes"] for each in whole]
        assert {len(each["top_logprobs"]) for each in streamed} == {2}


def test_bytes_that_are_not_utf8_become_replacement_characters(client, llm):
    lead = llm.tokenizer.encode("é", "prompt", False)[0]
    [choice] = complete(client, max_tokens=2, logit_bias={lead: 100}, logprobs=0)["choices"]
    assert choice["text"] == "\ufffd\ufffd"
    assert choice["logprobs"]["tokens"] == ["bytes:\\xc3"] * 2


def test_usage_counts_the_prompt_once_and_reports_cache_hits(client):
    for cached in (0, 32):
        usage = complete(client, prompt=[77] * 48, n=3, max_tokens=4, ignore_eos=True)["usage"]
        assert usage["prompt_tokens"] == 48
        assert usage["completion_tokens"] == 12
        assert usage["prompt_tokens_details"]["cached_tokens"] == cached


def test_scoring(client):
    prompt = "The value of an expression is what it is, or else it is not that value at all."
    for _ in range(2):
        reply = complete(client, prompt=prompt, echo=True, logprobs=1, max_tokens=0)
        [choice] = reply["choices"]
        scores = choice["logprobs"]
        first, *others = scores["token_logprobs"]

        assert choice["text"] == prompt
        assert first is None
        assert None not in others
        assert 1 + len(others) == reply["usage"]["prompt_tokens"]
        for token, offset in zip(scores["tokens"][1:], scores["text_offset"][1:], strict=True):
            assert prompt.startswith(token, offset)


def test_best_of_keeps_the_likeliest(client):
    body = {"max_tokens": 5, "ignore_eos": True}
    choices = complete(client, n=6, logprobs=0, **body)["choices"]
    ranked = sorted(choices, key=lambda choice: -sum(choice["logprobs"]["token_logprobs"]))
    best = complete(client, n=2, best_of=6, **body)["choices"]
    assert [choice["index"] for choice in best] == [0, 1]
    assert [choice["text"] for choice in best] == [choice["text"] for choice in ranked[:2]]
    assert [choice["logprobs"] for choice in best] == [None, None]


def test_what_clients_really_send(client):
    expected = chat(client, messages=[{"role": "system", "content": "Hi"}, *HELLO], max_tokens=6)
    messages = [
        {"role": "developer", "content": [{"type": "text", "text": "Hi"}], "name": None},
        {**HELLO[0], "tool_calls": None, "refusal": None},
    ]
    nulls = dict.fromkeys(
        ["stop", "n", "temperature", "tools", "tool_choice", "logit_bias", "max_tokens", "audio"]
    )
    hints = {
        "model": "gpt-4o",
        "user": "u",
        "store": False,
        "metadata": {"a": "b"},
        "priority": "HIGH",
        "offline": True,
    }
    reply = chat(client, messages=messages, max_completion_tokens=6, **nulls, **hints)
    assert reply["choices"] == expected["choices"]


def test_a_request_may_bring_its_id(client):
    response = client.post("/v1/completions", json={"token_ids": [9], "request_id": "job-7"})
    assert response.json()["id"] == "cmpl-job-7"
    assert response.headers["x-request-id"] == "job-7"

    response = client.post("/v1/completions", json={"prompt": "a"}, headers={"x-request-id": "a b"})
    assert " " not in response.headers["x-request-id"]


def test_tokenize_and_detokenize(client):
    tokens = client.post("/tokenize", json={"prompt": "Ünï 🙂"}).json()["tokens"]
    assert client.post("/detokenize", json={"tokens": tokens}).json() == {"prompt": "<s>Ünï 🙂"}
    count = client.post("/tokenize", json={"messages": HELLO}).json()["count"]
    assert count == chat(client)["usage"]["prompt_tokens"]
    assert client.post("/tokenize", json={"prompt": "word " * 5000}).json()["count"] > 5000


def test_models(client):
    [card] = client.get("/v1/models").json()["data"]
    assert card["id"] == "tiny"
    assert card["max_model_len"] == 1024
    assert client.get("/v1/models/tiny").json() == card
