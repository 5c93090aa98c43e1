"""Thinking budgets and forced calls, on a random model that would never keep to them."""

import json

import jsonschema
import pytest

from support.checkpoints import CHAT_TEMPLATE, EOS, VOCAB, make_tokenizer, write_checkpoint
from xllm import LLM, SamplingParams
from xllm.frontend.text.grammar import requested_grammar
from xllm.frontend.text.reasoning import MISTRAL, THINK
from xllm.frontend.text.thinking import ThinkingConstraint, ThinkingTokens
from xllm.frontend.text.tokenizer import Tokenizer

HELLO = [{"role": "user", "content": "Hello"}]
TOKENIZER = Tokenizer(make_tokenizer())
SPELLED = ThinkingTokens(MISTRAL, TOKENIZER, VOCAB, [EOS])
"""The test tokenizer has a token for `</think>`, and none for `[/THINK]`."""


def encode(text):
    return TOKENIZER.encode(text, "text", False)


def allowed(constraint):
    bits = int.from_bytes(constraint.mask, "little")
    return [token for token in range(VOCAB) if (bits >> token) & 1]


def forced_after(constraint, text):
    """The text that leaves the model no choice, once it has written this."""
    for token in encode(text):
        constraint.advance(token)

    forced = []
    while constraint.mask is not None and len(allowed(constraint)) == 1:
        forced += allowed(constraint)
        constraint.advance(forced[-1])
    return TOKENIZER.decode(forced)


@pytest.mark.parametrize(
    ("text", "forced"),
    [
        ("\n[THINK]123", "[/THINK]"),
        ("[THINK]1[/", "THINK]"),
        ("[THINK]12", ""),
        ("So [THINK]123", ""),
    ],
)
def test_the_closer_is_forced_at_the_budget(text, forced):
    constraint = ThinkingConstraint(SPELLED, already_open=False, budget=3, answer=None)
    assert forced_after(constraint, text) == forced
    assert constraint.mask is None


def test_reasoning_that_ends_by_itself_leaves_the_answer_free():
    constraint = ThinkingConstraint(SPELLED, already_open=True, budget=20, answer=None)
    for token in encode("1[/THINK]" + "2" * 30):
        assert constraint.mask is None
        constraint.advance(token)


def test_a_fork_spends_its_own_budget():
    constraint = ThinkingConstraint(SPELLED, already_open=True, budget=2, answer=None)
    assert forced_after(constraint.fork(), "12") == "[/THINK]"
    assert forced_after(constraint, "1") == ""


def test_under_a_grammar_markers_of_several_tokens_are_completed(llm):
    grammar = requested_grammar(SamplingParams(choice=["1", "2"]))
    answer = llm.internals.constraints.grammars.compile(grammar)
    constraint = ThinkingConstraint(SPELLED, already_open=False, budget=None, answer=answer).fork()
    assert allowed(constraint) == sorted(encode("12["))
    assert forced_after(constraint, "[") == "THINK]"

    assert EOS not in allowed(constraint)
    assert len(constraint.mask) == len(answer.mask)
    assert forced_after(constraint, "Hm[/THINK") == "]"
    assert allowed(constraint) == encode("12")


@pytest.fixture(scope="module", params=[THINK, MISTRAL], ids=["one token", "several tokens"])
def reasoner(request, tmp_path_factory):
    """A checkpoint whose template opens the reasoning, and its closer."""
    form = request.param
    folder = tmp_path_factory.mktemp("reasoner")
    return write_checkpoint(folder, template=CHAT_TEMPLATE + form.opener), form.closer


def test_a_budget_holds_with_and_without_a_grammar_or_speculation(reasoner):
    folder, closer = reasoner
    repeating = {encode("1")[0]: 30}  # so that the drafts run on past the budget
    params = [
        SamplingParams(
            thinking_token_budget=budget, choice=choice, logit_bias=repeating, max_tokens=30, seed=0
        )
        for budget in (0, 9)
        for choice in (None, ["yes"])
    ]
    settings = {"device": "reference", "max_cache_size": 2**22}
    drafting = {"speculative_algorithm": "lookup", "enable_adaptive_speculation": False}

    with LLM(folder, **settings) as llm:
        plain = [output.outputs[0] for output in llm.chat([HELLO] * len(params), params)]
    with LLM(folder, num_speculative_tokens=5, **settings, **drafting) as llm:
        speculated = [output.outputs[0] for output in llm.chat([HELLO] * len(params), params)]

    assert speculated == plain
    for each, choice in zip(params, plain, strict=True):
        reasoning = "1" * each.thinking_token_budget
        assert choice.reasoning == reasoning
        assert TOKENIZER.decode(choice.token_ids).startswith(reasoning + closer)
        assert choice.text == "yes" if each.choice else set(choice.text) == {"1"}


def test_a_model_that_does_not_reason_ignores_a_budget(llm):
    params = [SamplingParams(max_tokens=8, seed=0, thinking_token_budget=n) for n in (None, 0)]
    free, budgeted = llm.chat([HELLO] * 2, params)
    assert budgeted.outputs == free.outputs


def node(reference):
    """A recursive model, as pydantic and zod write one."""
    child = {"anyOf": [{"$ref": reference}, {"type": "null"}]}
    properties = {"flag": {"type": "boolean"}, "child": child}
    return {"type": "object", "properties": properties, "required": ["flag", "child"]}


@pytest.mark.parametrize(
    "schema",
    [
        {"$defs": {"Node": node("#/$defs/Node")}, "$ref": "#/$defs/Node"},
        {
            "$schema": "http://json-schema.org/draft-07/schema#",
            "$ref": "#/definitions/Node",
            "definitions": {"Node": node("#/definitions/Node")},
        },
        node("#"),
        {
            "$defs": {"Node": {"$anchor": "node", **node("#node"), "additionalProperties": False}},
            "$ref": "#node",
        },
    ],
    ids=["pydantic", "zod-to-json-schema", "zod", "anchor"],
)
def test_a_forced_call_follows_a_recursive_schema(llm, schema):
    tools = [{"type": "function", "function": {"name": "grow", "parameters": schema}}]
    brief = {encode("}")[0]: 20}
    params = SamplingParams(n=4, seed=0, max_tokens=200, logit_bias=brief)
    [output] = llm.chat(HELLO, params, tools=tools, tool_choice=tools[0])

    for choice in output.outputs:
        [call] = choice.tool_calls
        arguments = json.loads(call.arguments)
        jsonschema.validate(arguments, schema)
        assert arguments.keys() == {"flag", "child"}


def test_sets_stay_sets_with_speculation_choices_reasoning_and_forced_calls(reasoner):
    folder, _ = reasoner
    digit = {"type": "integer", "minimum": 0, "maximum": 4}
    digits = {"type": "array", "items": digit, "uniqueItems": True, "minItems": 5}
    schema = {"properties": {"a": digits}, "required": ["a"]}
    tool = {"type": "function", "function": {"name": "f", "parameters": schema}}
    shared = {"n": 3, "seed": 0, "max_tokens": 100, "thinking_token_budget": 3}
    drafting = {"draft_model": str(folder), "enable_adaptive_speculation": False}

    with LLM(folder, device="reference", max_cache_size=2**22, **drafting) as llm:
        [answered] = llm.chat(HELLO, SamplingParams(json_schema=digits, **shared))
        [called] = llm.chat(HELLO, SamplingParams(**shared), tools=[tool], tool_choice=tool)

    for choice in answered.outputs:
        assert sorted(json.loads(choice.text)) == [0, 1, 2, 3, 4]
    for choice in called.outputs:
        assert sorted(json.loads(choice.tool_calls[0].arguments)["a"]) == [0, 1, 2, 3, 4]
