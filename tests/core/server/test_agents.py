"""Requests in the shapes that coding agents send, and replies sent back as history."""

import json

import pytest

from support.servers import events
from xllm import LLM
from xllm.server.protocols.anthropic import MessagesBody
from xllm.server.protocols.base import Served
from xllm.server.protocols.chat import ChatBody
from xllm.server.protocols.responses import ResponsesBody
from xllm.server.protocols.retrieval import EmbeddingsBody, RerankBody

HELLO = [{"role": "user", "content": "Hello"}]
OBJECT = {"type": "object"}
PATCH = '*** Begin Patch\n+ "é"\n*** End Patch'
GRAMMAR = {"type": "grammar", "syntax": "lark", "definition": "start: hunk+"}
CODEX_TOOLS = [
    {"type": "web_search", "external_web_access": False},
    {"type": "function", "name": "shell", "strict": False, "parameters": OBJECT},
    {"type": "custom", "name": "apply_patch", "description": "Edit.", "format": GRAMMAR},
    {
        "type": "namespace",
        "name": "mcp__docs",
        "description": "The manual.",
        "tools": [{"type": "function", "name": "find", "parameters": OBJECT}],
    },
]
CODEX = {
    "input": [
        {"type": "message", "role": "user", "content": [{"type": "input_text", "text": "a"}]}
    ],
    "tools": CODEX_TOOLS,
    "tool_choice": "auto",
    "reasoning": {"effort": "medium", "summary": "auto"},
    "store": False,
    "include": ["reasoning.encrypted_content"],
    "prompt_cache_key": "session",
    "text": {"verbosity": "low"},
    "client_metadata": {"x-codex-installation-id": "1"},
    "max_output_tokens": 200,
}
CUSTOM_CALL = f"[TOOL_CALLS]apply_patch{json.dumps({'input': PATCH})}"
CALLS = f'<think>\nHm.\n</think>\n\nOk.[TOOL_CALLS]mcp__docs.find{{"q": "a"}}{CUSTOM_CALL}'


def post(client, path, body):
    response = client.post(path, json=body)
    assert response.status_code == 200, response.text
    return events(response) if body.get("stream") else response.json()


def started(llm, kind, body, tenant=""):
    """The state of a request that has been admitted, and has not run."""
    served = Served(llm.input_processor, "m", tenant=tenant)
    return kind.model_validate(body).start(served, "id").states[0]


def prompt_of(llm, kind, body):
    return llm.tokenizer.decode(started(llm, kind, body).request.prompt)


def claude_code(header):
    hint = {"cache_control": {"type": "ephemeral"}}
    return {
        "system": [
            {"type": "text", "text": f"x-anthropic-billing-header: cc_version=2; cch={header};"},
            {"type": "text", "text": "You are a coding agent. " * 5, **hint},
        ],
        "messages": [{"role": "user", "content": [{"type": "text", "text": "Hello", **hint}]}],
        "tools": [
            {"name": "Read", "input_schema": OBJECT},
            {"type": "web_search_20250305", "name": "web_search", "max_uses": 8},
        ],
        "metadata": {"user_id": "u"},
        "context_management": {"edits": [{"type": "clear_thinking_20251015", "keep": "all"}]},
        "thinking": {"type": "enabled", "budget_tokens": 31_999},
        "max_tokens": 32_000,
    }


def test_the_billing_header_does_not_defeat_the_prefix_cache(client):
    post(client, "/v1/messages?beta=true", claude_code("aaaaa") | {"max_tokens": 1})
    usage = post(client, "/v1/messages?beta=true", claude_code("bbbbb") | {"max_tokens": 1})[
        "usage"
    ]
    assert usage["input_tokens"] <= 16


def test_the_billing_header_is_dropped_behind_a_gateway_too(llm):
    blocks = claude_code("a")["system"]
    text = "\n".join(block["text"] for block in blocks)
    expected = prompt_of(llm, ResponsesBody, {"instructions": blocks[1]["text"], "input": HELLO})

    assert prompt_of(llm, ResponsesBody, {"instructions": text, "input": HELLO}) == expected
    for content in (text, blocks):
        messages = [{"role": "system", "content": content}, *HELLO]
        assert prompt_of(llm, ChatBody, {"messages": messages}) == expected


def test_max_tokens_beyond_the_room_fills_the_context(client):
    messages = [{"role": "user", "content": "\x01" * 1000}]

    def generate(path, **body):
        return post(client, path, {**body, "ignore_eos": True})

    message = generate("/v1/messages", messages=messages, max_tokens=32_000)
    assert message["stop_reason"] == "model_context_window_exceeded"
    assert sum(message["usage"].values()) == 1024

    room = message["usage"]["output_tokens"]
    assert (
        generate("/v1/messages", messages=messages, max_tokens=room)["stop_reason"] == "max_tokens"
    )

    chat = generate("/v1/chat/completions", messages=messages, max_completion_tokens=32_000)
    assert chat["choices"][0]["finish_reason"] == "length"
    assert chat["usage"]["total_tokens"] == 1024

    response = generate("/v1/responses", input=messages, max_output_tokens=32_000)
    assert response["status"] == "incomplete"
    assert response["usage"]["total_tokens"] == 1024

    completion = generate("/v1/completions", prompt=[9] * 1020, max_tokens=32_000)
    assert completion["usage"]["completion_tokens"] == 4


def test_thinking_budgets_reach_the_parameters(llm):
    def budget(kind, body):
        return started(llm, kind, body).request.params.thinking_token_budget

    assert budget(MessagesBody, claude_code("a")) == 31_999
    assert budget(ChatBody, {"messages": HELLO, "thinking_token_budget": 5}) == 5
    assert budget(ResponsesBody, {"input": "a", "thinking_token_budget": 0}) == 0


def test_an_image_in_a_tool_result_is_a_part_of_the_tool_message():
    image = {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": "AA"}}
    result = {"type": "tool_result", "tool_use_id": "1", "is_error": True, "content": [image]}
    body = MessagesBody(messages=[{"role": "user", "content": [result]}], max_tokens=1)

    [message] = body.conversation(body.toolset()).messages
    assert message["role"] == "tool"
    assert message["content"] == [
        {"type": "text", "text": "Error: "},
        {"type": "image_url", "image_url": "data:;base64,AA"},
    ]


def test_the_model_sees_every_tool_but_the_hosted_ones(llm):
    prompt = prompt_of(llm, ResponsesBody, CODEX)
    for shown in ("shell", "apply_patch", "start: hunk+", "mcp__docs.find", "The manual."):
        assert shown in prompt
    assert "web_search" not in prompt
    assert "web_search" not in prompt_of(llm, MessagesBody, claude_code("a"))


def test_allowed_tools_hides_the_others(llm):
    allowed = [{"type": "function", "name": "shell"}, {"type": "namespace", "name": "mcp__docs"}]
    choice = {"type": "allowed_tools", "mode": "auto", "tools": allowed}
    prompt = prompt_of(llm, ResponsesBody, CODEX | {"tool_choice": choice})
    assert "shell" in prompt
    assert "mcp__docs.find" in prompt
    assert "apply_patch" not in prompt


def test_namespaced_and_custom_calls_come_back_as_they_were_declared(scripted):
    *_, found, patched = post(scripted(CALLS), "/v1/responses", CODEX)["output"]

    assert found["type"] == "function_call"
    assert found["namespace"] == "mcp__docs"
    assert found["name"] == "find"
    assert json.loads(found["arguments"]) == {"q": "a"}

    assert patched["type"] == "custom_tool_call"
    assert patched["name"] == "apply_patch"
    assert patched["input"] == PATCH


def test_a_custom_call_has_its_own_events(scripted):
    stream = post(scripted(CUSTOM_CALL), "/v1/responses", CODEX | {"stream": True})
    added, delta, done, item_done, completed = stream[2:]

    assert added["item"]["input"] == ""
    assert delta["type"] == "response.custom_tool_call_input.delta"
    assert delta["delta"] == PATCH
    assert done["type"] == "response.custom_tool_call_input.done"
    assert done["input"] == PATCH
    assert [item_done["item"]] == completed["response"]["output"]


def test_a_call_of_an_undeclared_tool_is_passed_on(scripted):
    [call] = post(scripted("[TOOL_CALLS]guess{}"), "/v1/responses", CODEX)["output"]
    assert call["type"] == "function_call"
    assert call["name"] == "guess"


def test_a_response_is_accepted_as_history(scripted, llm):
    output = post(scripted(CALLS), "/v1/responses", CODEX)["output"]
    results = [
        {"type": f"{call['type']}_output", "call_id": call["call_id"], "output": f"result {index}"}
        for index, call in enumerate(output[-2:])
    ]
    history = {"input": [*CODEX["input"], *output, *results]}

    prompt = prompt_of(llm, ResponsesBody, history)
    for shown in ("Ok.", "mcp__docs.find", "Begin Patch", "result 0", "result 1"):
        assert shown in prompt


def test_a_custom_tool_in_a_chat_completion(scripted, llm):
    tools = [{"type": "custom", "custom": {"name": "apply_patch"}}]
    reply = post(scripted(CUSTOM_CALL), "/v1/chat/completions", {"messages": HELLO, "tools": tools})
    message = reply["choices"][0]["message"]

    assert message["tool_calls"][0]["custom"] == {"name": "apply_patch", "input": PATCH}
    assert "Begin Patch" in prompt_of(llm, ChatBody, {"messages": [*HELLO, message]})


def test_an_empty_reply_is_accepted_as_history(scripted, llm):
    reply = post(scripted(""), "/v1/messages", {"messages": HELLO, "max_tokens": 9})
    empty = {"role": "assistant", "content": reply["content"]}

    def prompt(*messages):
        return prompt_of(llm, MessagesBody, {"messages": messages, "max_tokens": 9})

    assert prompt(*HELLO, empty, *HELLO).count("user: Hello") == 2
    assert prompt(*HELLO, empty) == prompt(*HELLO)


def test_a_thread_may_be_created_but_is_never_found(client):
    body = {"messages": HELLO, "max_tokens": 1}
    first = post(client, "/v1/messages", {**body, "thread": {"type": "create"}})

    thread = {"type": "continue", "previous_message_id": first["id"]}
    error = client.post("/v1/messages", json={**body, "thread": thread}).json()["error"]
    assert error["details"] == {"error_code": "thread_not_found"}


def test_reasoning_can_be_left_out(scripted):
    body = {"messages": HELLO, "include_reasoning": False}
    reply = post(scripted("<think>\nHm.\n</think>\n\nOk."), "/v1/chat/completions", body)
    assert reply["choices"][0]["message"] == {"role": "assistant", "content": "Ok."}


def test_no_salt_reaches_the_pages_of_another_tenant(llm):
    def salt(tenant, chosen):
        body = {"messages": HELLO, "cache_salt": chosen}
        return started(llm, ChatBody, body, tenant).request.params.cache_salt

    forged = salt("a", None)
    pairs = [("", None), ("a", None), ("", "a"), ("a", "b"), ("ab", None), ("", forged)]
    assert len({salt(*pair) for pair in pairs}) == len(pairs)


@pytest.mark.parametrize("path", ["/v1/chat/completions", "/v1/messages"])
def test_only_equal_salts_share_pages(client, path):
    def cached(salt):
        messages = [{"role": "user", "content": f"A secret for {path}. " * 5}]
        usage = post(client, path, {"messages": messages, "max_tokens": 1, "cache_salt": salt})[
            "usage"
        ]
        details = usage.get("prompt_tokens_details")
        return details["cached_tokens"] if details else usage["cache_read_input_tokens"]

    assert cached("mine") == 0
    assert cached("mine") > 0
    assert cached("theirs") == 0
    assert cached(None) == 0


def test_embeddings_and_reranking_are_salted_too(tiny):
    with LLM(tiny, device="reference", backend="embedding", max_cache_size=2**22) as llm:
        embedding = started(llm, EmbeddingsBody, {"input": "a", "cache_salt": "s"}, "t")
        body = {"query": "a", "documents": ["b"], "cache_salt": "s"}
        reranking = started(llm, RerankBody, body, "t")
    assert embedding.request.params.cache_salt == '["t","s"]'
    assert reranking.request.params.cache_salt == '["t","s"]'
