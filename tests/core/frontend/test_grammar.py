import json
import re

import jsonschema
import pytest

from support.checkpoints import CHAT_TEMPLATE, write_checkpoint
from xllm import LLM, RequestError, SamplingParams

HELLO = [{"role": "user", "content": "Hello"}]
SCHEMA = {
    "type": "object",
    "properties": {
        "unit": {"$ref": "#/$defs/unit"},
        "days": {"type": "integer", "minimum": 1, "maximum": 9},
    },
    "required": ["unit", "days"],
    "additionalProperties": False,
    "$defs": {"unit": {"enum": ["°C", "°F"]}},
}
TOOLS = [
    {"type": "function", "function": {"name": "weather", "parameters": SCHEMA}},
    {"function": {"name": "now"}},
]


def choices(llm, options=None, **params):
    return llm.chat(HELLO, SamplingParams(n=8, seed=0, max_tokens=300, **params), **options or {})[
        0
    ].outputs


@pytest.mark.parametrize(
    ("params", "pattern"),
    [
        ({"regex": r"\d{3}-[a-f]{2}"}, r"[0-9]{3}-[a-f]{2}"),
        ({"choice": ["yes", 'n"o', "🙂"]}, 'yes|n"o|🙂'),
        ({"grammar": 'root ::= "(" [0-9] ")"'}, r"\(\d\)"),
        ({"grammar": 'start: ("a" | "b") "!"'}, "[ab]!"),
        ({"json_schema": SCHEMA}, r'\{"unit": "°[CF]", "days": \d\}'),
        ({"json_schema": json.dumps(SCHEMA)}, r'\{"unit": "°[CF]", "days": \d\}'),
    ],
)
def test_a_random_model_is_held_to_the_grammar(llm, params, pattern):
    outputs = choices(llm, temperature=10, **params)
    assert all(
        re.fullmatch(pattern, output.text) and output.finish_reason == "stop" for output in outputs
    )
    assert len({output.text for output in outputs}) > 1


@pytest.mark.parametrize(
    "params",
    [
        {"regex": "("},
        {"regex": "\ud800"},
        {"json_schema": {"type": "string", "pattern": "("}},
        {"json_schema": {"type": "string", "pattern": r"(a+)\1", "x-guidance": {"lenient": True}}},
        {"json_schema": "{"},
        {"json_schema": {"$ref": "other.json"}},
        {"grammar": "start: missing"},
        {"choice": []},
        {"regex": "a", "choice": ["a"]},
        {"regex": "a", "min_tokens": 3},
    ],
)
def test_a_grammar_that_cannot_hold_is_refused(llm, params):
    with pytest.raises(RequestError) as refusal:
        choices(llm, **params)
    assert refusal.value.field in params


def test_a_required_call_is_enforced_on_a_model_that_knows_no_tools(llm):
    outputs = choices(llm, {"tools": TOOLS, "tool_choice": "required"})
    calls = [call for output in outputs for call in output.tool_calls]
    assert {(output.text, output.finish_reason) for output in outputs} == {("", "tool_calls")}
    assert {call.name for call in calls} == {"weather", "now"}
    assert len({call.id for call in calls}) == len(calls) > len(outputs)
    for call in calls:
        jsonschema.validate(
            json.loads(call.arguments), SCHEMA if call.name == "weather" else {"const": {}}
        )


def test_a_named_tool_is_called_once(llm):
    outputs = choices(
        llm, {"tools": TOOLS, "tool_choice": {"type": "function", "function": {"name": "now"}}}
    )
    assert [[(call.name, call.arguments) for call in output.tool_calls] for output in outputs] == [
        [("now", "{}")]
    ] * 8


@pytest.mark.parametrize("key", ["unit", "name"])
def test_with_tools_and_a_schema_the_model_calls_or_answers(llm, key):
    schema = {
        "type": "object",
        "properties": {key: {"const": "x"}},
        "required": [key],
        "additionalProperties": False,
    }
    outputs = choices(
        llm, {"tools": TOOLS[1:], "parallel_tool_calls": False}, json_schema=schema, temperature=10
    )
    assert {output.finish_reason for output in outputs} == {"stop", "tool_calls"}
    assert all(
        bool(output.tool_calls) != (output.text == json.dumps({key: "x"})) for output in outputs
    )


@pytest.mark.parametrize(
    "template", [CHAT_TEMPLATE + "<think>\n", "{# </think> #}" + CHAT_TEMPLATE]
)
def test_a_grammar_holds_for_the_answer_and_not_for_the_reasoning(tmp_path, template):
    with LLM(write_checkpoint(tmp_path, template=template), device="reference") as llm:
        outputs = choices(llm, choice=["yes"], logit_bias={3: 3, 4: 4})
    assert {output.text for output in outputs} == {"yes"}
    assert any(output.reasoning and output.num_reasoning_tokens for output in outputs)
