"""What becomes of fields that a route does not declare."""

import pytest
from structlog.testing import capture_logs

from xllm.server.protocols import fields

HELLO = [{"role": "user", "content": "Hello"}]
BASES = {
    "/v1/completions": {"prompt": "a", "max_tokens": 4, "seed": 0},
    "/v1/chat/completions": {"messages": HELLO, "max_tokens": 4, "seed": 0},
    "/v1/responses": {"input": "a", "max_output_tokens": 4, "seed": 0},
    "/v1/messages": {"messages": HELLO, "max_tokens": 4, "seed": 0},
    "/v1/messages/count_tokens": {"messages": HELLO},
    "/tokenize": {"messages": HELLO},
    "/detokenize": {"tokens": [9]},
}
COMPLETE, CHAT, RESPOND, MESSAGES, COUNT, TOKENIZE, DETOKENIZE = BASES

ROUTER = {
    "no_stop_trim": False,
    "return_hidden_states": False,
    "separate_reasoning": True,
    "stream_reasoning": True,
    "include_reasoning": True,
    "continue_final_message": False,
    "priority": 0,
}


@pytest.fixture(autouse=True)
def _nothing_logged_yet(monkeypatch):
    monkeypatch.setattr(fields, "_logged", set())


def post(client, path, **extra):
    return client.post(path, json=BASES[path] | extra)


def ignored(logs):
    return [line["field"] for line in logs if line["event"] == "ignoring a request field"]


@pytest.mark.parametrize("path", BASES)
def test_an_unknown_field_is_ignored_and_logged_once(client, path):
    with capture_logs() as logs:
        statuses = [post(client, path, novelty={"a": 1}).status_code for _ in range(2)]
    assert statuses == [200, 200]
    assert ignored(logs) == ["novelty"]


def test_unknown_fields_are_logged_at_every_depth_but_not_inside_users_data(client):
    part = {"type": "text", "text": "Hello", "novelty": 1}
    function = {"name": "f", "parameters": {"title": "mine"}, "novelty": 1}
    with capture_logs() as logs:
        response = post(
            client,
            CHAT,
            messages=[{"role": "user", "content": [part, part]}],
            tools=[{"type": "function", "function": function}],
            stream_options={"novelty": 1},
            chat_template_kwargs={"mine": 1},
        )
    assert response.status_code == 200
    assert ignored(logs) == [
        "messages[].content[].novelty",
        "stream_options.novelty",
        "tools[].function.novelty",
    ]


def test_logged_names_stay_text_and_are_bounded(client):
    with capture_logs() as logs:
        post(client, COMPLETE, **{"a\n\x1b[2J": 1, "b" * 100_000: 1})
        for batch in range(5):
            post(client, COMPLETE, **{f"z{batch}z{index}": 1 for index in range(250)})
    names = ignored(logs)
    assert names[:2] == [r"a\n\x1b[2J", "b" * 200]
    assert len(names) == fields.MAX_LOGGED_FIELDS


def test_too_many_unknown_fields_are_refused(client):
    response = post(client, COMPLETE, **{f"z{index}": 1 for index in range(10_000)})
    assert "limit of 256 unknown fields" in response.json()["error"]["message"]


@pytest.mark.parametrize("path", [COMPLETE, CHAT, RESPOND, MESSAGES])
def test_neutral_values_and_hints_change_nothing(client, path):
    def reply(**extra):
        body = post(client, path, request_id="same", **extra).json()
        return body.get("choices") or body.get("output") or body["content"]

    neutral = {"n": 1, "best_of": 1, "beam_width": 1, "modalities": ["text"], "bad_words": []}
    hints = {"verbosity": "low", "truncation": "auto", "store": True, "models": ["other"]}
    assert reply(**ROUTER, **neutral, **hints) == reply()


@pytest.mark.parametrize(
    ("path", "extra", "field", "meant"),
    [
        (CHAT, {"temprature": 0}, "temprature", "temperature"),
        (CHAT, {"maxTokens": 1}, "maxTokens", "max_tokens"),
        (CHAT, {"strema": True}, "strema", "stream"),
        (COMPLETE, {"TopP": 1}, "TopP", "top_p"),
        (MESSAGES, {"stop_sequence": ["a"]}, "stop_sequence", "stop_sequences"),
        (MESSAGES, {"thinking": {"budget_token": 1}}, "thinking.budget_token", "budget_tokens"),
        (RESPOND, {"reasoning": {"efort": "low"}}, "reasoning.efort", "effort"),
        (
            CHAT,
            {"messages": [{"role": "user", "contents": "a"}]},
            "messages[0].contents",
            "content",
        ),
        (
            RESPOND,
            {"tools": [{"type": "function", "name": "f", "paramters": {}}]},
            "tools[0].paramters",
            "parameters",
        ),
        (
            COUNT,
            {"tools": [{"name": "f", "inputSchema": {}}]},
            "tools[0].inputSchema",
            "input_schema",
        ),
    ],
)
def test_a_near_miss_is_refused_with_a_suggestion(client, path, extra, field, meant):
    message = post(client, path, **extra).json()["error"]["message"]
    assert message == f"{field}: is not a known field; did you mean {meant}?"


@pytest.mark.parametrize(
    ("path", "field", "value", "advice"),
    [
        (CHAT, "audio", {"voice": "alloy"}, ""),
        (CHAT, "modalities", ["text", "audio"], ""),
        (CHAT, "web_search_options", {}, ""),
        (CHAT, "separate_reasoning", False, ""),
        (CHAT, "return_hidden_states", True, ""),
        (CHAT, "no_stop_trim", True, "; use include_stop_str_in_output"),
        (CHAT, "json_schema", {"type": "object"}, "; use response_format"),
        (CHAT, "system", "Be brief.", ""),
        (COMPLETE, "suffix", "end", ""),
        (RESPOND, "beam_width", 4, ""),
        (COMPLETE, "max_completion_tokens", 4, "; use max_tokens"),
        (COMPLETE, "truncate_prompt_tokens", 10, ""),
        (RESPOND, "max_tokens", 4, "; use max_output_tokens"),
        (RESPOND, "previous_response_id", "resp_1", "; use input"),
        (RESPOND, "background", True, ""),
        (MESSAGES, "stop", ["a"], "; use stop_sequences"),
        (MESSAGES, "n", 2, ""),
        (COUNT, "mcp_servers", [{"name": "a"}], ""),
        (TOKENIZE, "chat_template", "{{ 1 }}", ""),
    ],
)
def test_what_would_change_the_output_is_refused(client, path, field, value, advice):
    message = post(client, path, **{field: value}).json()["error"]["message"]
    assert message == f"{field}: is not supported on this route{advice}"


def test_counting_ignores_what_only_generation_reads(client):
    assert post(client, COUNT, max_tokens=5, n=2).json() == post(client, COUNT).json()


@pytest.mark.parametrize("path", [COMPLETE, CHAT, RESPOND, MESSAGES])
def test_every_protocol_takes_deadlines(client, path):
    assert post(client, path, ttft_slo_ms=500, tpot_slo_ms=50, ttlt_slo_ms=9000).status_code == 200
    assert post(client, path, tpot_slo_ms=-1).status_code == 400
