"""A tool call comes out whole and valid, or as text, however the reply is cut into pieces."""

import json
import re

import pytest
from hypothesis import given
from hypothesis import strategies as st
from structlog.testing import capture_logs

from xllm.errors import ConfigError
from xllm.frontend.text.tool_arguments import MAX_DEPTH, Parameters
from xllm.frontend.text.tool_formats import BARE, FORMATS, HERMES, tool_format
from xllm.frontend.text.tool_parser import ToolParser
from xllm.frontend.text.tool_syntax import DSML

TOOLS = {
    "find": {"properties": {"q": {"type": "string"}, "n": {"type": "integer"}}},
    "now": None,
}
ARGUMENTS = {"q": 'a } " \\', "n": {"x": [1]}}
BOTH = [("find", ARGUMENTS), ("now", {})]
ONE = json.dumps(ARGUMENTS)
FIND = f'{{"name": "find", "arguments": {ONE}}}'
NOW = '{"name": "now", "arguments": {}}'
BEGIN, END, CALL, SEP, CALL_END = FORMATS["deepseek"].markers
PYTHON_FIND = r"""find(q='a } " \\', n={"x": [1]})"""
GEMMA_FIND = '<|tool_call>call:find{q:<|"|>a } " \\<|"|>,n:{x:[1]}}<tool_call|>'


def tagged(body):
    return f"<tool_call>\n{body}\n</tool_call>"


def function(name, **values):
    """A call as Qwen3-Coder writes it."""
    lines = [f"<parameter={key}>\n{value}\n</parameter>\n" for key, value in values.items()]
    return tagged(f"<function={name}>\n{''.join(lines)}</function>")


def pairs(name, **values):
    """A call as GLM writes it."""
    lines = [f"<arg_key>{k}</arg_key>\n<arg_value>{v}</arg_value>\n" for k, v in values.items()]
    return f"<tool_call>{name}\n{''.join(lines)}</tool_call>"


def invoke(name, **values):
    """A call as MiniMax writes it."""
    lines = [f'<parameter name="{key}">{value}</parameter>\n' for key, value in values.items()]
    return f'<invoke name="{name}">\n{"".join(lines)}</invoke>'


def dsml(calls):
    """Such calls as DeepSeek-V3.2 writes them."""
    typed = calls.replace('"q"', '"q" string="true"').replace('"n"', '"n" string="false"')
    return re.sub("</?", rf"\g<0>{DSML}", f"<function_calls>\n{typed}\n</function_calls>")


def kimi(name, arguments):
    separator = "<|tool_call_argument_begin|>"
    return f"<|tool_call_begin|>functions.{name}:7{separator}{arguments}<|tool_call_end|>"


INVOKES = invoke("find", q=ARGUMENTS["q"], n='{"x": [1]}') + "\n" + invoke("now")


def parse_pieces(form, reply, size):
    parser = ToolParser(form, TOOLS)
    parts = []
    for start in range(0, len(reply), size):
        parts += parser.push(reply[start : start + size], last=start + size >= len(reply))

    text = "".join(part for part in parts if isinstance(part, str))
    calls = [part for part in parts if not isinstance(part, str)]
    assert [call.index for call in calls] == list(range(len(calls)))
    return text, [(call.name, json.loads(call.arguments)) for call in calls]


def parse(name, reply):
    """The text and the calls, which must be the same for every size of piece."""
    whole = parse_pieces(FORMATS[name], reply, len(reply))
    for size in range(1, 14):
        assert parse_pieces(FORMATS[name], reply, size) == whole
    return whole


@pytest.mark.parametrize(
    ("form", "reply"),
    [
        ("hermes", f"{tagged(FIND)}\n{tagged(NOW)}\n"),
        ("hermes", f"<tool_call>{FIND}<tool_call>{NOW}"),
        ("llama3", f"<|python_tag|>{FIND}; {NOW}".replace("arguments", "parameters")),
        ("llama3", f"{FIND}\n{NOW}"),
        ("llama3", f'{{"type": "function", {FIND[1:]}\n{NOW}'),
        ("mistral", f'[TOOL_CALLS] [{FIND[:-1]}, "id": "abc123456"}}, {NOW}]'),
        ("mistral", f"[TOOL_CALLS]find[ARGS]{ONE}[TOOL_CALLS]now{{}}"),
        ("mistral", f"[TOOL_CALLS]find[CALL_ID]abc123456[ARGS]{ONE}[TOOL_CALLS]now[ARGS]{{}}"),
        ("deepseek", f"{BEGIN}{CALL}find{SEP}{ONE}{CALL_END}{CALL}now{SEP}{{}}{CALL_END}{END}"),
        (
            "deepseek",
            (
                f"{BEGIN}{CALL}function{SEP}find\n```json\n{ONE}\n```{CALL_END}\n"
                f"{CALL}function{SEP}now\n```json\n{{}}\n```{CALL_END}{END}"
            ),
        ),
        ("granite", f"<|tool_call|>[{FIND}, {NOW}]"),
        ("granite", f"<tool_call>[{FIND}, {NOW}]"),
        ("phi4_mini_json", f"<|tool_call|>[{FIND}, {NOW}]<|/tool_call|>"),
        ("phi4_mini_json", f"functools[{FIND}, {NOW}]"),
        ("qwen3_coder", function("find", q=ARGUMENTS["q"], n='{"x": [1]}') + function("now")),
        ("glm45", pairs("find", q=ARGUMENTS["q"], n='{"x": [1]}') + "<tool_call>now</tool_call>"),
        ("minimax_m2", f"<minimax:tool_call>\n{INVOKES}\n</minimax:tool_call>"),
        ("deepseek_v32", dsml(INVOKES)),
        ("kimi_k2", f"<|tool_calls_section_begin|>{kimi('find', ONE)}{kimi('now', '{}')}"),
        ("gemma4", GEMMA_FIND + "<|tool_call>call:now{}<tool_call|>"),
        ("nemotron", f"<TOOLCALL>[{FIND}, {NOW}]</TOOLCALL>"),
        ("lfm2", f"<|tool_call_start|>[{PYTHON_FIND}, now()]<|tool_call_end|>"),
        ("olmo3", f"<function_calls>{PYTHON_FIND}\nnow()</function_calls>"),
        ("llama4", f"[{PYTHON_FIND}, now()]"),
        ("llama4", f"<|python_start|>[{PYTHON_FIND}, now()]<|python_end|>"),
        ("llama4", f"<|python_start|><|python_end|>{FIND}{NOW}"),
    ],
)
def test_each_format_gives_its_calls(form, reply):
    assert parse(form, reply) == ("", BOTH)


@pytest.mark.parametrize(
    ("reply", "text"),
    [
        (f"Sure.\n{tagged(NOW)}\n", "Sure."),
        (f"{tagged(NOW)}\n[1] Done. ", "[1] Done. "),
        (f"Sure.\n{tagged(NOW)}\nDone.", "Sure.\nDone."),
        (f"{tagged(NOW)}{FIND}", FIND),
        (f"{tagged(FIND[:-1])}{tagged(NOW)}", tagged(FIND[:-1])),
        (f"{tagged(NOW)}<tool_call>{FIND[:30]}", f"<tool_call>{FIND[:30]}"),
    ],
)
def test_the_text_around_a_call_is_kept(reply, text):
    assert parse("hermes", reply) == (text, [("now", {})])


@pytest.mark.parametrize(
    ("body", "call"),
    [
        ('{"name": "find", "arguments": {"q": "a\nb\tc"}}', ("find", {"q": "a\nb\tc"})),
        ('{"name": "find", "arguments": {"q": "\\ud83d\\ude42"}}', ("find", {"q": "🙂"})),
        ('{"name": "find", "arguments": "{\\"n\\": 1}"}', ("find", {"n": 1})),
        (f'{{"arguments": {{"q": {NOW}}}, "name": "find"}}', ("find", {"q": json.loads(NOW)})),
        ('{"name": "find", "arguments": {"q": "</tool_call>"}}', ("find", {"q": "</tool_call>"})),
        ('{"name": "now"}', ("now", {})),
        ('{"name": "now", "arguments": null}', ("now", {})),
        ('{"name": "no.such-tool", "arguments": {}}', ("no.such-tool", {})),
    ],
)
def test_json_that_is_unusual_but_clear_is_a_call(body, call):
    assert parse("hermes", tagged(body)) == ("", [call])


@pytest.mark.parametrize(
    ("form", "reply"),
    [
        ("hermes", "Use <tool_call> tags, or <tool_ "),
        ("hermes", tagged('{"name": "find", "arguments": {"n": NaN}}')),
        ("hermes", tagged('{"name": "find", "arguments": {"n": 1e999}}')),
        ("hermes", tagged('{"name": "find", "arguments": {"q": "\\ud83d"}}')),
        ("hermes", tagged('{"name": "find", "arguments": {"n": 1,}}')),
        ("hermes", tagged('{"name": "find", "arguments": [1]}')),
        ("hermes", tagged('{"name": "find", "arguments": "cats"}')),
        ("hermes", tagged('{"name": "find", "q": "cats"}')),
        ("hermes", tagged('{"name": "no such tool", "arguments": {}}')),
        ("hermes", tagged('{"name": "now", "arguments": {"n": ' + "[" * 3000 + "]" * 3000 + "}}")),
        ("hermes", function("now")),
        ("llama3", '{"name": "Ada", "arguments": {}}'),
        ("llama3", '{"arguments": {}, "name": "Ada"}'),
        ("llama3", '{"name": "find"}'),
        ("llama3", '{"name": "find", "age": 3}'),
        ("llama3", f"Write {NOW}"),
        ("llama3", "<|python_tag|>print(1)"),
        ("qwen3_coder", f"<tool_call><function=find><parameter=q>{tagged(NOW)}"),
        ("qwen3_coder", function("find", q="a</parameter><parameter=q>b")),
        ("qwen3_coder", tagged("<function=find>cats</function>")),
        ("glm45", pairs("find", q="a", n=1).replace("</arg_value>", "", 1)),
        ("llama4", "[find(this) in the list]"),
        ("llama4", "[Ada(n=1)]"),
        ("llama4", "[find(n=1 + 1)]"),
        ("llama4", "[find(n=now())]"),
        ("llama4", "[find(n=1, n=2)]"),
        ("llama4", "[find(n=1e999)]"),
        ("llama4", r"[find(q='\ud83d')]"),
        ("llama4", "[find(n=" + "[" * 3000 + "]" * 3000 + ")]"),
        ("gemma4", "<|tool_call>call:find{q:cats}<tool_call|>"),
        ("deepseek_v32", dsml(invoke("find", n="many"))),
    ],
    ids=lambda value: value[:60],
)
def test_what_is_not_a_call_is_text(form, reply):
    assert parse(form, reply) == (reply, [])


@pytest.mark.parametrize(
    ("form", "reply"),
    [
        ("hermes", f"<tool_call>\n{FIND}"),
        ("llama3", FIND),
        ("mistral", f"[TOOL_CALLS]find[ARGS]{ONE}"),
        ("deepseek", f"{BEGIN}{CALL}find{SEP}{ONE}"),
        ("qwen3_coder", function("find", q="</function>", n=1).removesuffix("\n</tool_call>")),
        ("glm45", pairs("find", q="a", n=1)),
        ("minimax_m2", "<minimax:tool_call>" + invoke("find", q="a", n=1)),
        ("gemma4", GEMMA_FIND.removesuffix("<tool_call|>")),
        ("llama4", f"[{PYTHON_FIND}"),
    ],
)
def test_a_reply_that_ends_anywhere_inside_a_call_is_text(form, reply):
    assert len(parse(form, reply)[1]) == 1
    for end in range(1, len(reply)):
        assert parse_pieces(FORMATS[form], reply[:end], 3) == (reply[:end], [])


def test_nesting_has_a_limit():
    def nested(depth):
        lists = depth - 2  # within the call and its arguments
        return tagged('{"name": "now", "arguments": {"n": ' + "[" * lists + "]" * lists + "}}")

    assert parse("hermes", nested(MAX_DEPTH))[1]
    assert not parse("hermes", nested(MAX_DEPTH + 1))[1]


@pytest.mark.parametrize(
    "value",
    ["12", "null", '"a"', "\n  indented\n", "", "</parameter>", "</function>", "\n<parameter=x>"],
)
def test_a_string_parameter_is_kept_as_it_is(value):
    assert parse("qwen3_coder", function("find", q=value)) == ("", [("find", {"q": value})])
    assert parse("glm45", pairs("find", q=value)) == ("", [("find", {"q": value})])
    reply = "<minimax:tool_call>" + invoke("find", q=value)
    assert parse("minimax_m2", reply) == ("", [("find", {"q": value})])


@pytest.mark.parametrize(
    ("text", "value"),
    [
        (r"'it\'s\n\x41\u00e9 é'", "it's\nAé é"),
        (r'"\ud83d\ude42"', "🙂"),
        (r"'\d+'", r"\d+"),
        ("'two\nlines'", "two\nlines"),
        ('"""a "b" c"""', 'a "b" c'),
        ("''", ""),
        ("(-1.5e3, None, true, False,)", [-1500.0, None, True, False]),
        ("{'a': {}}", {"a": {}}),
    ],
)
def test_values_are_read_as_python_writes_them(text, value):
    assert parse("llama4", f"[find(q = {text})]") == ("", [("find", {"q": value})])


@pytest.mark.parametrize("tag", ["</parameter>\n", "<tool_call>\n"])
def test_the_tags_that_qwen3_coder_tends_to_forget_may_be_missing(tag):
    reply = function("find", q="cats", n=3).replace(tag, "")
    assert parse("qwen3_coder", reply) == ("", [("find", {"q": "cats", "n": 3})])


@pytest.mark.parametrize(
    ("schema", "text", "value"),
    [
        ({"type": "number"}, " 2.5", 2.5),
        ({"type": "number"}, "NaN", "NaN"),
        ({"type": "integer"}, "many", "many"),
        ({"type": "boolean"}, "True", True),
        ({"type": "array"}, '[1, "a\nb"]', [1, "a\nb"]),
        ({"type": ["string", "integer"]}, "12", 12),
        ({"anyOf": [{"type": "string"}, {"type": "null"}]}, "12", "12"),
        ({"anyOf": [{"type": "string"}, {"type": "null"}]}, "None", None),
        ({"enum": ["1", "2"]}, "1", "1"),
        ({"$ref": "#/$defs/zip"}, "10115", "10115"),
        ({"$ref": "#/$defs/post%20code/anyOf/1"}, "10115", "10115"),
        ({"$ref": "#/$defs/post%20code/anyOf/2"}, "10115", 10115),
        ({"$ref": "#/$defs/loop"}, "1", 1),
        ({"type": [{}], "anyOf": 3, "enum": 4, "$ref": 5}, "1", 1),
        ({}, "cats", "cats"),
    ],
)
def test_the_schema_gives_a_parameter_its_type(schema, text, value):
    definitions = {
        "root": {"properties": {"key": schema}},
        "zip": {"type": "string"},
        "post code": {"anyOf": [{"type": "null"}, {"type": "string"}]},
        "loop": {"$ref": "#/$defs/loop"},
    }
    converted = Parameters({"$ref": "#/$defs/root", "$defs": definitions}).convert("key", text)
    assert converted == value
    assert type(converted) is type(value)


def test_a_call_comes_out_as_soon_as_it_is_whole():
    parser = ToolParser(HERMES, TOOLS)
    assert parser.push(f"Sure. <tool_call>{FIND[:-1]}") == ["Sure."]
    [call] = parser.push("}")
    assert call.arguments == ONE


@pytest.mark.parametrize("start", ['{"age": 3', '{"name": "Ada', '{"type": "cat'])
def test_an_answer_in_json_is_not_held_back(start):
    assert "".join(ToolParser(BARE, TOOLS).push(start)) == start


JSON_VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.text(),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text(), inner, max_size=3),
    max_leaves=5,
)


@given(
    st.sampled_from([BARE, *FORMATS.values()]),
    st.dictionaries(st.text(), JSON_VALUES, max_size=3),
    st.integers(1, 9),
)
def test_a_format_reads_what_it_writes(form, arguments, size):
    reply = form.write("find", json.dumps(arguments))
    assert parse_pieces(form, reply, size) == ("", [("find", arguments)])


@pytest.mark.parametrize(
    ("name", "template"),
    [
        ("hermes", r'{{ "<tool_call>\n{\"name\": " }}'),
        ("qwen3_coder", 'Tools: {"name": 1}. <tool_call><function=f><parameter=p>'),
        ("glm45", "<tool_call>f<arg_key>"),
        ("llama3", '<|start_header_id|>ipython {"name": '),
        ("mistral", "[TOOL_CALLS]"),
        ("deepseek", BEGIN),
        ("granite", "<|tool_call|>"),
        ("phi4_mini_json", "<|tool|><|/tool|>"),
        ("harmony", "<|channel|>commentary"),
        ("gemma4", "<|tool_call>call:"),
        ("kimi_k2", kimi("f", "")),
        ("minimax_m2", "<minimax:tool_call>"),
        ("deepseek_v32", dsml("")),
        ("nemotron", "<TOOLCALL>"),
        ("lfm2", "<|im_start|>List of tools: ["),
        ("olmo3", "<functions><function_calls>"),
        ("llama4", "<|header_start|>ipython"),
    ],
)
def test_the_format_is_picked_from_the_template(name, template):
    assert tool_format("auto", template) is FORMATS[name]
    assert tool_format(name, "") is FORMATS[name]


def test_an_unknown_body_in_tool_call_tags_is_not_taken_for_hermes():
    with capture_logs() as logs:
        assert tool_format("auto", '<tool_call><invoke name="f">') is None
    assert [entry["log_level"] for entry in logs] == ["warning"]


def test_an_unknown_parser_is_refused():
    with pytest.raises(ConfigError, match="qwen3_coder"):
        tool_format("morse", "")
