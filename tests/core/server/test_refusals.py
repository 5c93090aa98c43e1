import json
import math

import pytest

from support.checkpoints import VOCAB
from support.servers import in_thread
from xllm.server.middleware import MAX_BODY_BYTES

HELLO = [{"role": "user", "content": "Hello"}]
BASES = {
    "/v1/completions": {"prompt": "a"},
    "/v1/chat/completions": {"messages": HELLO},
    "/v1/responses": {"input": "a"},
    "/v1/messages": {"messages": HELLO, "max_tokens": 1},
    "/v1/messages/count_tokens": {"messages": HELLO},
    "/detokenize": {},
    "/tokenize": {},
}
COMPLETE, CHAT, RESPOND, MESSAGES, COUNT, DETOKENIZE, TOKENIZE = BASES
JSON = {"content-type": "application/json"}
BROKEN = {"type": "json_schema", "schema": {"type": "string", "pattern": "("}}


def part(kind):
    return [{"role": "user", "content": [{"type": kind}]}]


@pytest.mark.parametrize(
    ("path", "body", "field"),
    [
        (COMPLETE, {"prompt": [VOCAB]}, "prompt"),
        (COMPLETE, {"prompt": [2**70]}, "prompt"),
        (COMPLETE, {"logit_bias": {str(VOCAB): 1}}, "logit_bias"),
        (COMPLETE, {"stop_token_ids": [-1]}, "stop_token_ids"),
        (DETOKENIZE, {"tokens": [VOCAB]}, "tokens"),
        (COMPLETE, {"prompt": ""}, "prompt"),
        (COMPLETE, {"prompt": [[]]}, "prompt"),
        (CHAT, {"messages": []}, "messages"),
        (RESPOND, {"input": []}, "input"),
        (MESSAGES, {"messages": []}, "messages"),
        (TOKENIZE, {}, "prompt"),
        (COMPLETE, {"prompt": [9] * 1100, "stream": True}, "prompt"),
        (CHAT, {"max_completion_tokens": 5000}, "max_completion_tokens"),
        (RESPOND, {"max_output_tokens": 5000}, "max_output_tokens"),
        (COMPLETE, {"n": 100_000_000}, "n"),
        (COMPLETE, {"best_of": 0}, "best_of"),
        (COMPLETE, {"prompt": ["a"] * 100, "n": 100}, "prompt"),
        (COMPLETE, {"stop": ["a"] * 65}, "stop"),
        (MESSAGES, {"stop_sequences": [""]}, "stop_sequences"),
        (CHAT, {"logprobs": True, "top_logprobs": 101}, "top_logprobs"),
        (COMPLETE, {"prompt": "\ud800"}, "prompt"),
        (
            CHAT,
            {"messages": [{"role": "user", "content": [{"type": "text", "text": "\ud800"}]}]},
            "messages",
        ),
        (COMPLETE, {"temperature": math.nan}, "temperature"),
        (COMPLETE, {"max_tokens": "many"}, "max_tokens"),
        (COMPLETE, {"request_id": "a\r\nSet-Cookie: b"}, "request_id"),
        (CHAT, {"messages": [{"role": "wizard"}]}, "messages[0].role"),
        (
            CHAT,
            {
                "response_format": {
                    "type": "json_schema",
                    "json_schema": {"schema": BROKEN["schema"]},
                }
            },
            "response_format",
        ),
        (RESPOND, {"text": {"format": BROKEN}}, "text.format"),
        (MESSAGES, {"output_config": {"format": BROKEN}}, "output_config.format"),
        (
            CHAT,
            {
                "tools": [{"function": {"name": "f", "parameters": {"type": 3}}}],
                "tool_choice": "required",
            },
            "tools",
        ),
        (CHAT, {"tool_choice": "required"}, "tool_choice"),
        (CHAT, {"messages": part("input_audio")}, "messages[0].content"),
        (CHAT, {"modalities": ["audio"]}, "modalities[0]"),
        (CHAT, {"web_search_options": {}}, "web_search_options"),
        (COMPLETE, {"suffix": "end"}, "suffix"),
        (COMPLETE, {"beam_width": 4}, "beam_width"),
        (RESPOND, {"previous_response_id": "resp_1"}, "previous_response_id"),
        (RESPOND, {"tools": [{"type": "web_search"}]}, "tools[0]"),
        (RESPOND, {"input": part("input_file")}, "input[0].content"),
        (COUNT, {"messages": part("document")}, "messages[0].content"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_request_gets_400_in_its_protocols_shape_naming_the_field(client, path, body, field):
    response = client.post(path, content=json.dumps(BASES[path] | body), headers=JSON)
    error = response.json()["error"]
    assert (response.status_code, error["type"]) == (400, "invalid_request_error")
    assert error["message"].startswith(f"{field}: ")
    assert (
        response.json()["type"] == "error" if path.startswith(MESSAGES) else error["param"] == field
    )


def test_too_long_gives_the_length_and_the_limit(client):
    error = client.post(COMPLETE, json={"prompt": [9] * 1100}).json()["error"]
    assert ("1100" in error["message"], "1024" in error["message"], error["code"]) == (
        True,
        True,
        "context_length_exceeded",
    )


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
    assert (response.status_code, message in response.json()["error"]["message"]) == (status, True)


def test_brackets_in_strings_are_not_nesting(client):
    assert client.post(COMPLETE, json={"prompt": '\\"[{' * 110, "user": "\\"}).status_code == 200


def test_the_key_guards_every_route_but_health(llm):
    with in_thread(llm, api_key="sésame") as client:
        for path in [*BASES, "/v1/models", "/metrics", "/openapi.json", "/unknown", "/health/"]:
            for headers in ({}, {"authorization": "Bearer open"}, {"x-api-key": ""}):
                assert client.get(path, headers=headers).status_code == 401
        assert client.get("/health").status_code == 200
        for headers in (
            {"authorization": "Bearer sésame".encode()},
            {"x-api-key": "sésame".encode()},
        ):
            assert client.post(COMPLETE, json=BASES[COMPLETE], headers=headers).status_code == 200


def test_a_server_with_a_model_id_refuses_other_names(llm):
    with in_thread(llm, model_id="ours") as client:
        assert (
            client.post(COMPLETE, json={"prompt": "a", "model": "ours"}).json()["model"] == "ours"
        )
        assert client.post(COMPLETE, json={"prompt": "a", "model": "theirs"}).status_code == 404
