import pytest

from support.servers import events

HELLO = [{"role": "user", "content": "Hello"}]


def complete(client, **body):
    response = client.post("/v1/completions", json={"prompt": "The value", "seed": 0, **body})
    assert response.status_code == 200, response.text
    return events(response) if body.get("stream") else response.json()


def chat(client, **body):
    response = client.post(
        "/v1/chat/completions", json={"messages": HELLO, "seed": 0, "max_tokens": 30, **body}
    )
    assert response.status_code == 200, response.text
    return events(response) if body.get("stream") else response.json()


def pieces(chunks, index):
    return [choice for chunk in chunks for choice in chunk["choices"] if choice["index"] == index]


@pytest.mark.parametrize(
    "extra", [{}, {"stop": ["e", " t"]}, {"echo": True}, {"prompt": ["Ünï", [8, 9]]}]
)
def test_a_streamed_completion_is_the_whole_one(client, extra):
    body = {"max_tokens": 40, "n": 2, "logprobs": 2, **extra}
    whole = complete(client, **body)
    *chunks, last = complete(client, **body, stream=True, stream_options={"include_usage": True})
    assert (last["choices"], last["usage"]) == ([], whole["usage"])
    for choice in whole["choices"]:
        own = pieces(chunks, choice["index"])
        assert "".join(piece["text"] for piece in own) == choice["text"]
        assert [piece["finish_reason"] for piece in own] == [None] * (len(own) - 1) + [
            choice["finish_reason"]
        ]
        for name in ("tokens", "text_offset"):
            assert [each for piece in own for each in piece["logprobs"][name]] == choice[
                "logprobs"
            ][name]


def test_a_streamed_chat_is_the_whole_one(client):
    body = {"n": 2, "logprobs": True, "top_logprobs": 2}
    chunks = chat(client, **body, stream=True)
    for choice in chat(client, **body)["choices"]:
        first, *own = pieces(chunks, choice["index"])
        assert first["delta"]["role"] == "assistant"
        assert (
            "".join(piece["delta"].get("content", "") for piece in own)
            == choice["message"]["content"]
        )
        tokens = [each for piece in own for each in piece["logprobs"]["content"]]
        assert [each["bytes"] for each in tokens] == [
            each["bytes"] for each in choice["logprobs"]["content"]
        ]
        assert {len(each["top_logprobs"]) for each in tokens} == {2}


def test_bytes_that_are_not_utf8_become_replacement_characters(client, llm):
    lead = llm.tokenizer.encode("é", "prompt", False)[0]
    [choice] = complete(client, max_tokens=2, logit_bias={lead: 100}, logprobs=0)["choices"]
    assert (choice["text"], choice["logprobs"]["tokens"]) == ("\ufffd\ufffd", ["bytes:\\xc3"] * 2)


def test_usage_counts_the_prompt_once_and_reports_cache_hits(client):
    for cached in (0, 32):
        usage = complete(client, prompt=[77] * 48, n=3, max_tokens=4, ignore_eos=True)["usage"]
        counts = (
            usage["prompt_tokens"],
            usage["completion_tokens"],
            usage["prompt_tokens_details"]["cached_tokens"],
        )
        assert counts == (48, 12, cached)


def test_scoring(client):
    prompt = "The value of an expression is what it is, or else it is not that value at all."
    for _ in range(2):
        reply = complete(client, prompt=prompt, echo=True, logprobs=1, max_tokens=0)
        [choice], count = reply["choices"], reply["usage"]["prompt_tokens"]
        scores = choice["logprobs"]
        assert choice["text"] == prompt
        assert [value is None for value in scores["token_logprobs"]] == [True] + [False] * (
            count - 1
        )
        assert all(
            prompt.startswith(t, at)
            for t, at in zip(scores["tokens"][1:], scores["text_offset"][1:], strict=True)
        )


def test_best_of_keeps_the_likeliest(client):
    body = {"max_tokens": 5, "ignore_eos": True}
    choices = complete(client, n=6, logprobs=0, **body)["choices"]
    ranked = sorted(choices, key=lambda choice: -sum(choice["logprobs"]["token_logprobs"]))
    best = complete(client, n=2, best_of=6, **body)["choices"]
    assert [(c["index"], c["text"], c["logprobs"]) for c in best] == [
        (i, ranked[i]["text"], None) for i in (0, 1)
    ]


def test_what_clients_really_send(client):
    expected = chat(client, messages=[{"role": "system", "content": "Hi"}, *HELLO], max_tokens=6)[
        "choices"
    ]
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
    assert (
        chat(client, messages=messages, max_completion_tokens=6, **nulls, **hints)["choices"]
        == expected
    )


def test_a_request_may_bring_its_id(client):
    response = client.post("/v1/completions", json={"token_ids": [9], "request_id": "job-7"})
    assert (response.json()["id"], response.headers["x-request-id"]) == ("cmpl-job-7", "job-7")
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
    assert (card["id"], card["max_model_len"]) == ("tiny", 1024)
    assert client.get("/v1/models/tiny").json() == card
