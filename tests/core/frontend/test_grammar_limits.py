"""Hostile and huge grammars cost only their own request."""

import json
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

from support.checkpoints import EOS, VOCAB
from xllm import RequestError, SamplingParams
from xllm.errors import GenerationError
from xllm.frontend.text.grammar import Grammar, GrammarCompiler, compiler, lexer, matcher, source

DIGIT = Grammar("grammar", "start: /[0-9]/")
EXPLODES_ON_USE = "x{70}" + "a?b?" * 300


@pytest.fixture
def grammars(llm):
    grammars = GrammarCompiler(llm.tokenizer, VOCAB, [EOS])
    yield grammars
    grammars.close()


@pytest.fixture
def compiled(monkeypatch):
    """The text of each grammar that this process compiles."""
    texts = []

    def record(tokenizer, lark):
        texts.append(lark)
        return matcher.new_parser(tokenizer, lark)

    monkeypatch.setattr(compiler, "new_parser", record)
    return texts


def sandboxes():
    children = psutil.Process().children()
    return {child for child in children if "xllm.frontend.text.grammar" in child.cmdline()}


def chained_definitions(count):
    definitions = {
        f"d{i}": {"type": "array", "items": {"$ref": f"#/$defs/d{i + 1}"}} for i in range(count)
    }
    return {"$ref": "#/$defs/d0", "$defs": {**definitions, f"d{count}": {"type": "null"}}}


def generate(llm, **params):
    [output] = llm.generate("Hello", SamplingParams(seed=0, **params))
    return output.outputs[0]


@pytest.mark.parametrize(
    ("params", "reason"),
    [
        ({"json_schema": chained_definitions(1500)}, "inside more than 200 arrays"),
        ({"grammar": "start: %json " + json.dumps(chained_definitions(1500))}, "nest too deeply"),
        ({"regex": "a?b?" * 50_000}, "more than the limit"),
        ({"regex": "a" * 1_000_001}, "the limit is 1000000"),
        ({"choice": ["a" * 100] * 10_001}, "the limit is 1000000"),
        ({"grammar": "root ::= " + "(" * 5000 + '"a"' + ")" * 5000}, "does not compile"),
    ],
)
def test_a_hostile_grammar_is_refused_and_never_compiled_here(llm, compiled, params, reason):
    with pytest.raises(RequestError, match=reason) as refusal:
        generate(llm, **params)
    assert refusal.value.field in params
    assert compiled == []
    assert generate(llm, choice=["fine"]).text == "fine"


def test_a_grammar_is_stopped_at_its_time_limit(llm, monkeypatch):
    monkeypatch.setattr(compiler, "_QUICK_SECONDS", 0.001)
    monkeypatch.setattr(compiler, "MAX_COMPILE_SECONDS", 0.01)
    grammars = GrammarCompiler(llm.tokenizer, VOCAB, [EOS])
    with pytest.raises(RequestError, match=r"more than the limit of 0\.01 s"):
        grammars.compile(Grammar("regex", f"start: /{'a?b?' * 50_000}/"))


def test_many_prompts_share_one_compilation(llm, compiled, monkeypatch):
    written = []
    write = source._write
    monkeypatch.setattr(source, "_write", lambda *given: written.append(1) or write(*given))
    choices = [f"option {i}" for i in range(1000)]

    outputs = llm.generate(["Hello"] * 20, SamplingParams(choice=choices))

    assert {output.outputs[0].text for output in outputs} <= set(choices)
    assert len(written) == 1
    assert len(compiled) == 1


def test_requests_that_arrive_together_share_one_compilation(grammars, compiled):
    with ThreadPoolExecutor(8) as threads:
        matchers = set(threads.map(grammars.compile, [DIGIT] * 8))
    assert len(matchers) == 1
    assert compiled == [DIGIT.lark]


@pytest.mark.parametrize("choices", [["", "a", "ab"], [f"{i:05}" for i in range(20_000)]])
def test_any_choices_can_be_chosen(llm, choices):
    [output] = llm.generate("Hello", SamplingParams(choice=choices, n=24, temperature=50, seed=0))
    chosen = {choice.text for choice in output.outputs}
    assert chosen <= set(choices)
    assert len(chosen) >= 3


def test_an_object_may_have_hundreds_of_optional_properties(llm):
    properties = {f"p{i}": {"type": "null"} for i in range(600)}
    schema = {"type": "object", "properties": properties, "additionalProperties": False}
    closers = [token for token in range(VOCAB) if "}" in llm.tokenizer.token_text(token)]

    choice = generate(llm, json_schema=schema, logit_bias=dict.fromkeys(closers, -100))

    assert choice.finish_reason == "stop"
    assert json.loads(choice.text).keys() <= properties.keys()
    assert len(json.loads(choice.text)) > 1


def test_a_grammar_that_fails_while_generating_is_its_requests_fault(llm, compiled):
    params = [SamplingParams(regex=EXPLODES_ON_USE), SamplingParams(choice=["fine"])]
    with pytest.raises(GenerationError, match="the grammar cannot go on") as failure:
        llm.generate(["Hello", "Hello"], params)
    assert failure.value.field == "regex"
    assert failure.value.outputs[1].outputs[0].text == "fine"

    assert generate(llm, regex=EXPLODES_ON_USE, max_tokens=3).text == "xxx"
    assert sum("a?b?" in text for text in compiled) == 2  # the broken lexer is not used again


def test_a_mask_that_takes_too_long_ends_its_request(grammars, llm, monkeypatch):
    monkeypatch.setattr(matcher, "MAX_MASK_SECONDS", -1)
    with pytest.raises(GenerationError, match="too ambiguous"):
        grammars.compile(DIGIT).fork().advance(llm.tokenizer.token_id("1"))


def test_grammars_in_use_share_a_memory_limit(grammars, monkeypatch):
    def large(name):
        return Grammar("choice", "start: " + " | ".join(f'"{name}{i}"' for i in range(3000)))

    in_use = grammars.compile(large("a")).fork()
    monkeypatch.setattr(lexer, "MAX_TOTAL_BYTES", in_use.lexer.bytes * 3 // 2)
    with pytest.raises(RequestError, match="the grammars in use fill"):
        grammars.compile(large("b"))

    del in_use
    assert any(grammars.compile(large("b")).mask)


def test_a_lexer_that_grows_past_the_shared_limit_is_stopped():
    ledger = lexer.Ledger()
    growth = lexer.MaskCost(seconds=0.1, bytes=150 * 2**20)
    first, second, third, ordinary = (lexer.Lexer(ledger, 0) for _ in range(4))

    assert first.charge(growth)
    assert second.charge(growth)
    assert not third.charge(growth)
    assert ordinary.charge(lexer.MaskCost(seconds=0.1, bytes=2**20))


def test_a_killed_sandbox_is_replaced_and_close_ends_it(grammars):
    others = sandboxes()
    grammars.compile(DIGIT)
    [sandbox] = sandboxes() - others
    sandbox.kill()

    assert any(grammars.compile(Grammar("grammar", "start: /[a-z]/")).mask)

    grammars.close()
    assert sandboxes() <= others
