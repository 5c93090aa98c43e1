"""Bad requests: each gets a 4xx in its protocol's shape, which names the field."""

import json
import math

import pytest

from support.checkpoints import VOCAB
from support.servers import in_thread
from xllm import RequestError, SamplingParams
from xllm.server.bodies import MAX_BODY_BYTES
from xllm.server.errors import ApiError
from xllm.server.protocols import limits

HELLO = [{"role": "user", "content": "Hello"}]
BASES = {
    "/v1/completions": {"prompt": "a"},
    "/v1/chat/completions": {"messages": HELLO},
    "/v1/responses": {"input": "a"},
    "/v1/messages": {"messages": HELLO, "max_tokens": 1},
    "/v1/messages/count_tokens": {"messages": HELLO},
    "/v1/embeddings": {"input": "a"},
    "/v1/rerank": {"query": "a", "documents": ["a"]},
    "/detokenize": {},
    "/tokenize": {},
}
COMPLETE, CHAT, RESPOND, MESSAGES, COUNT, EMBED, RERANK, DETOKENIZE, TOKENIZE = BASES
JSON = {"content-type": "application/json"}
BROKEN = {"type": "json_schema", "schema": {"type": "string", "pattern": "("}}
SEARCH = {"type": "web_search"}
SERVER_SEARCH = {"type": "web_search_20250305", "name": "web_search"}


def said(content):
    return [{"role": "user", "content": content}]


def part(kind):
    return said([{"type": kind}])


def forced(parameters):
    function = {"name": "f", "parameters": parameters}
    return {"tools": [{"function": function}], "tool_choice": "required"}


def refusal(client, path, body):
    response = client.post(path, content=json.dumps(BASES[path] | body), headers=JSON)
    assert response.status_code == 400, response.text[:500]
    return response.json()


BAD_VALUES = [
    (COMPLETE, {"prompt": [VOCAB]}, "prompt"),
    (COMPLETE, {"prompt": [2**70]}, "prompt"),
    (COMPLETE, {"logit_bias": {str(VOCAB): 1}}, "logit_bias"),
    (COMPLETE, {"stop_token_ids": [-1]}, "stop_token_ids"),
    (DETOKENIZE, {"tokens": [VOCAB]}, "tokens"),
    (COMPLETE, {"prompt": ""}, "prompt"),
    (CHAT, {"messages": []}, "messages"),
    (RESPOND, {"input": []}, "input"),
    (MESSAGES, {"messages": []}, "messages"),
    (TOKENIZE, {}, "prompt"),
    (COMPLETE, {"prompt": [9] * 1100, "stream": True}, "prompt"),
    (CHAT, {"max_completion_tokens": -1}, "max_completion_tokens"),
    (RESPOND, {"max_output_tokens": -1}, "max_output_tokens"),
    (COMPLETE, {"best_of": 0}, "best_of"),
    (MESSAGES, {"stop_sequences": [""]}, "stop_sequences"),
    (COMPLETE, {"prompt": "\ud800"}, "prompt"),
    (COMPLETE, {"temperature": math.nan}, "temperature"),
    (COMPLETE, {"max_tokens": "many"}, "max_tokens"),
    (COMPLETE, {"request_id": "a\r\nSet-Cookie: b"}, "request_id"),
    (CHAT, {"response_format": {"type": "json_schema", "json_schema": BROKEN}}, "response_format"),
    (RESPOND, {"text": {"format": BROKEN}}, "text.format"),
    (MESSAGES, {"output_config": {"format": BROKEN}}, "output_config.format"),
    (CHAT, forced({"type": 3}), "tools[0].function.parameters"),
    (CHAT, {"tool_choice": "required"}, "tool_choice"),
    (RESPOND, {"tools": [SEARCH], "tool_choice": SEARCH}, "tool_choice"),
    (RESPOND, {"tools": [SEARCH], "tool_choice": "required"}, "tool_choice"),
    (
        MESSAGES,
        {"tools": [SERVER_SEARCH], "tool_choice": {"type": "tool", "name": "web_search"}},
        "tool_choice",
    ),
]
BAD_ITEMS = [
    (COMPLETE, {"prompt": ["a", []]}, "prompt[1]"),
    (COMPLETE, {"prompt": ["a", "b", [9] * 1100]}, "prompt[2]"),
    (CHAT, {"messages": [{"role": "wizard"}]}, "messages[0].role"),
    (CHAT, {"messages": said([{"type": "text", "text": "\ud800"}])}, "messages[0].content"),
    (CHAT, {"messages": part("input_audio")}, "messages[0].content"),
    (RESPOND, {"instructions": "a", "input": part("input_file")}, "input[0].content[0]"),
    (RESPOND, {"instructions": "a", "input": said("\ud800")}, "input[0]"),
    (RESPOND, {"tools": [SEARCH, {"type": "local_shell"}]}, "tools[1]"),
    (RESPOND, {"tools": [SEARCH, {"type": "function", "name": "a b"}]}, "tools[1].name"),
    (
        MESSAGES,
        {
            "tools": [SERVER_SEARCH, {"name": "f", "input_schema": BROKEN["schema"]}],
            "tool_choice": {"type": "any"},
        },
        "tools[1].input_schema",
    ),
    (RESPOND, {"input": [*HELLO, *part("input_image")]}, "input[1].content[0]"),
    (COUNT, {"system": "a", "messages": part("document")}, "messages[0].content[0]"),
    (COUNT, {"tools": [SERVER_SEARCH, {"type": "bash_20250124", "name": "bash"}]}, "tools[1]"),
]
PAST_A_LIMIT = [
    (COMPLETE, {"n": 100_000_000}, "n"),
    (COMPLETE, {"prompt": ["a"] * 100, "n": 100}, "prompt"),
    (COMPLETE, {"prompt": ["a"] * 4097}, "prompt"),
    (COMPLETE, {"stop": ["a"] * 65}, "stop"),
    (COMPLETE, {"logit_bias": dict.fromkeys(range(70_000), "x")}, "logit_bias"),
    (COMPLETE, {"logit_bias": dict.fromkeys(range(99), 1), "prompt": ["a"] * 4096}, "logit_bias"),
    (COMPLETE, {"prompt": [9] * 500, "echo": True, "logprobs": 100, "n": 128}, "logprobs"),
    (CHAT, {"logprobs": True, "top_logprobs": 101}, "top_logprobs"),
    (CHAT, {"logprobs": True, "top_logprobs": 100, "n": 128, "max_tokens": 99}, "top_logprobs"),
    (CHAT, {"cache_salt": "a" * 1025}, "cache_salt"),
    (CHAT, {"messages": HELLO * 10_001}, "messages"),
    (RESPOND, {"tools": [{"type": "namespace", "name": "a" * 127, "tools": []}]}, "tools[0].name"),
    (EMBED, {"input": ["a"] * 2049}, "input"),
    (RERANK, {"documents": ["a"] * 2049}, "documents"),
]


@pytest.mark.parametrize(
    ("path", "body", "field"),
    BAD_VALUES + BAD_ITEMS + PAST_A_LIMIT,
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_request_gets_400_in_its_protocols_shape_naming_the_field(client, path, body, field):
    reply = refusal(client, path, body)
    assert reply["error"]["type"] == "invalid_request_error"
    assert reply["error"]["message"].startswith(f"{field}: ")
    if path.startswith(MESSAGES):
        assert reply["type"] == "error"
    else:
        assert reply["error"]["param"] == field


def test_too_long_gives_the_length_and_the_limit(client):
    error = refusal(client, COMPLETE, {"prompt": [9] * 1100})["error"]
    assert "1100" in error["message"]
    assert "1024" in error["message"]
    assert error["code"] == "context_length_exceeded"


@pytest.mark.parametrize("repeats", [2000, 200_000], ids=["tokens", "characters"])
@pytest.mark.parametrize(
    ("path", "field"),
    [(COMPLETE, "prompt"), (CHAT, "messages"), (RESPOND, "input"), (MESSAGES, "messages")],
)
def test_an_overflow_has_the_words_that_clients_look_for(client, path, field, repeats):
    text = "word " * repeats
    body = {field: said(text) if field == "messages" else text}
    assert "prompt is too long" in refusal(client, path, body)["error"]["message"]


def test_python_refuses_max_tokens_beyond_the_room_unless_it_is_clamped(llm):
    with pytest.raises(RequestError, match="max_tokens: is 9"):
        llm.generate([[9] * 1020], SamplingParams(max_tokens=9))

    clamped = SamplingParams(max_tokens=9, clamp_max_tokens=True, ignore_eos=True)
    [output] = llm.generate([[9] * 1020], clamped)
    assert output.usage.num_generated_tokens == 4


def test_tokens_are_limited_over_all_prompts_and_choices(client, monkeypatch):
    monkeypatch.setattr(limits, "MAX_TOTAL_TOKENS", 40)
    body = {"prompt": [[9] * 8] * 2, "n": 2}
    assert client.post(COMPLETE, json={**body, "max_tokens": 2}).status_code == 200
    assert "44 tokens" in refusal(client, COMPLETE, {**body, "max_tokens": 3})["error"]["message"]


def test_a_chat_without_max_tokens_ends_at_the_limit_on_logprobs(client, monkeypatch):
    monkeypatch.setattr(limits, "MAX_TOTAL_LOGPROBS", 30)
    body = {"messages": HELLO, "n": 2, "logprobs": True, "top_logprobs": 2, "ignore_eos": True}
    reply = client.post(CHAT, json=body).json()
    assert reply["usage"]["completion_tokens"] == 10
    assert reply["choices"][0]["finish_reason"] == "length"


@pytest.mark.parametrize("given", [[9, 9], [[9], [9]], ["a", [9]]])
def test_token_ids_for_openais_embedding_models_name_langchains_switch(client, given):
    def message(model):
        return refusal(client, EMBED, {"model": model, "input": given})["error"]["message"]

    assert "check_embedding_ctx_length=False" in message("text-embedding-ada-002")
    assert "declares no pooling" in message("tiny")


@pytest.mark.parametrize(
    ("problem", "reason"),
    [
        ("must be a list, not ['secret']", "must be a list"),
        ("the model's template refused them: secret", "the model's template refused them"),
        ("a part of type 'secret' is not supported", "a part of type"),
        ("is empty", "is empty"),
    ],
)
def test_the_reason_for_the_log_cites_nothing_of_the_request(problem, reason):
    assert ApiError.refusing(RequestError("messages[0]", problem)).reason == reason


@pytest.mark.parametrize(
    ("content", "status", "message"),
    [
        (b"{", 400, "not valid JSON"),
        (b"[]", 400, "JSON object"),
        (b'{"prompt": "\xff"}', 400, "body"),
        (b'{"metadata": ' + b'{"a":[' * 100_000, 400, "nests deeper"),
        (b" " * (MAX_BODY_BYTES + 1), 413, str(MAX_BODY_BYTES)),
        (iter([b" " * 2**20] * 17), 413, str(MAX_BODY_BYTES)),
    ],
    ids=range(6),
)
def test_a_bad_body(client, content, status, message):
    response = client.post(COMPLETE, content=content, headers=JSON)
    assert response.status_code == status
    assert message in response.json()["error"]["message"]


def test_brackets_in_strings_are_not_nesting(client):
    assert client.post(COMPLETE, json={"prompt": '\\"[{' * 110, "user": "\\"}).status_code == 200


def test_the_key_guards_every_route_but_health(llm):
    wrong = [{}, {"authorization": "Bearer open"}, {"x-api-key": ""}]
    right = [{"authorization": "Bearer sésame".encode()}, {"x-api-key": "sésame".encode()}]
    with in_thread(llm, api_key="sésame") as client:
        for path in [*BASES, "/v1/models", "/metrics", "/openapi.json", "/unknown", "/health/"]:
            for headers in wrong:
                assert client.get(path, headers=headers).status_code == 401
        assert client.get("/health").status_code == 200
        for headers in right:
            assert client.post(COMPLETE, json=BASES[COMPLETE], headers=headers).status_code == 200


def test_a_server_with_a_model_id_refuses_other_names(llm):
    with in_thread(llm, model_id="ours") as client:
        ours = client.post(COMPLETE, json={"prompt": "a", "model": "ours"})
        theirs = client.post(COMPLETE, json={"prompt": "a", "model": "theirs"})
    assert ours.json()["model"] == "ours"
    assert theirs.status_code == 404


BIT = {"type": "integer", "minimum": 0, "maximum": 1}
THREE_BITS = {"type": "array", "items": BIT, "uniqueItems": True, "minItems": 3}
RUNS_OUT = {"type": "json_schema", "schema": THREE_BITS}


@pytest.mark.parametrize(
    ("path", "body", "field"),
    [
        (COMPLETE, {"response_format": RUNS_OUT}, "response_format"),
        (CHAT, {"response_format": RUNS_OUT}, "response_format"),
        (RESPOND, {"text": {"format": RUNS_OUT}}, "text.format"),
        (
            MESSAGES,
            {"output_config": {"format": RUNS_OUT}, "max_tokens": 16},
            "output_config.format",
        ),
    ],
)
def test_a_grammar_that_fails_while_generating_is_blamed_by_its_field(client, path, body, field):
    whole = client.post(path, json=BASES[path] | body)
    streamed = client.post(path, json=BASES[path] | body | {"stream": True})

    assert whole.status_code == 400
    assert whole.json()["error"]["message"].startswith(f"{field}: the grammar cannot go on")
    assert f'"{field}: the grammar cannot go on' in streamed.text
    assert "server_error" not in streamed.text
