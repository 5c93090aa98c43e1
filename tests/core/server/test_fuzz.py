"""No request, however malformed, gets a 5xx."""

import copy
import json
import math
import subprocess
import sys

import pytest

from support.servers import in_thread
from xllm import LLM


def test_schemathesis_finds_no_server_error(tiny, tmp_path):
    command = [sys.executable, "-m", "schemathesis.cli", "run", "--checks=not_a_server_error"]
    command += ["--phases=fuzzing", "--max-examples=30", "--seed=0", "--suppress-health-check=all"]
    with LLM(tiny, device="reference", max_model_len=64) as llm, in_thread(llm) as client:
        command.append(f"{client.base_url}/openapi.json")
        result = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
        assert result.returncode == 0, result.stdout + result.stderr
        assert "passed" in result.stdout
        assert client.get("/health").status_code == 200


SCHEMA = {"type": "object", "properties": {"a": {"type": "string"}}, "required": ["a"]}
FUNCTION = {"name": "f", "description": "d", "parameters": SCHEMA}
TEXT = {"type": "text", "text": "Hi"}
CALL = {"id": "1", "type": "function", "function": {"name": "f", "arguments": "{}"}}
CUSTOM = {"name": "c", "format": {"syntax": "regex", "definition": "a"}}
VALID = {
    "/v1/completions": {
        "prompt": ["a", [9]],
        "max_tokens": 1,
        "echo": True,
        "logprobs": 1,
        "logit_bias": {"9": 1},
        "stop": ["a"],
        "choice": ["a"],
    },
    "/v1/chat/completions": {
        "messages": [
            {"role": "system", "content": [TEXT]},
            {"role": "user", "content": [TEXT]},
            {"role": "assistant", "tool_calls": [CALL, {"custom": {"name": "c", "input": "a"}}]},
            {"role": "tool", "content": "1"},
        ],
        "tools": [{"type": "function", "function": FUNCTION}, {"type": "custom", "custom": CUSTOM}],
        "tool_choice": {"type": "function", "function": {"name": "f"}},
        "chat_template_kwargs": {"a": 1},
        "max_tokens": 1,
    },
    "/v1/responses": {
        "input": [
            {"type": "message", "role": "user", "content": [TEXT]},
            {"type": "reasoning", "content": [TEXT]},
            {"type": "function_call", "call_id": "1", "name": "f", "arguments": "{}"},
            {"type": "function_call_output", "call_id": "1", "output": "1"},
            {"type": "custom_tool_call", "namespace": "n", "name": "c", "input": "a"},
            {"type": "custom_tool_call_output", "output": [TEXT]},
            {"type": "additional_tools", "tools": [{"type": "web_search"}]},
        ],
        "tools": [
            {"type": "function", **FUNCTION},
            {
                "type": "namespace",
                "name": "n",
                "description": "d",
                "tools": [{"type": "custom", **CUSTOM}],
            },
        ],
        "tool_choice": {
            "type": "allowed_tools",
            "mode": "auto",
            "tools": [{"type": "function", "name": "f"}],
        },
        "text": {"format": {"type": "json_schema", "schema": SCHEMA}},
        "metadata": {"a": "b"},
        "max_output_tokens": 1,
    },
    "/v1/messages": {
        "system": [TEXT],
        "messages": [
            {
                "role": "assistant",
                "content": [
                    {"type": "thinking", "thinking": "a"},
                    {"type": "tool_use", "id": "1", "name": "f", "input": {}},
                ],
            },
            {
                "role": "user",
                "content": [
                    {"type": "tool_result", "tool_use_id": "1", "is_error": True, "content": [TEXT]}
                ],
            },
        ],
        "tools": [{"name": "f", "input_schema": SCHEMA}],
        "tool_choice": {"type": "any"},
        "thinking": {"type": "enabled", "budget_tokens": 1},
        "max_tokens": 1,
    },
}
JUNK = [None, -1, 10**30, math.nan, "", "\ud800", [], [[1]], {"a": []}]


def mutations(value):
    """The value with one part, at any depth, replaced by junk."""
    yield from JUNK
    if not isinstance(value, dict | list):
        return
    for key in value if isinstance(value, dict) else range(len(value)):
        for changed in mutations(value[key]):
            mutant = copy.copy(value)
            mutant[key] = changed
            yield mutant


@pytest.mark.parametrize("path", VALID)
def test_junk_deep_in_a_valid_request_is_no_server_error(client, path):
    """schemathesis seldom gets this far into a body."""
    assert client.post(path, json=VALID[path]).status_code == 200
    headers = {"content-type": "application/json"}
    for body in map(json.dumps, mutations(VALID[path])):
        assert client.post(path, content=body, headers=headers).status_code < 500, body
