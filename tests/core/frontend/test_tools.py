import json

import pytest

from support.checkpoints import make_tokenizer
from xllm import CompletionOutput, Delta, RequestError
from xllm.frontend.text.conversation import render
from xllm.frontend.text.tokenizer import Tokenizer
from xllm.frontend.text.tool_formats import BARE, FORMATS, tool_format
from xllm.frontend.text.tool_parser import ToolParser

ONE, TWO = '{"q": "a } \\" \\\\", "n": {"x": [1]}}', "{}"
CALLS = [("find", ONE), ("now", TWO)]
FIND, NOW = (f'{{"name": "{name}", "arguments": {arguments}}}' for name, arguments in CALLS)
[BEGIN], (END, CALL, CALL_END, SEP) = FORMATS["deepseek"].openers, FORMATS["deepseek"].markers


@pytest.mark.parametrize(
    ("form", "reply", "text", "calls"),
    [
        (
            "hermes",
            f"Sure.\n<tool_call>\n{FIND}\n</tool_call>\n<tool_call>\n{NOW}\n</tool_call>",
            "Sure.",
            CALLS,
        ),
        ("hermes", f"<tool_call>{NOW}</tool_call>Done.", "Done.", CALLS[1:]),
        (
            "hermes",
            '<tool_call>{"arguments": {"a": 1}, "name": "find"}</tool_call>',
            "",
            [("find", '{"a": 1}')],
        ),
        ("hermes", '<tool_call>{"name": "now"}</tool_call>', "", CALLS[1:]),
        ("hermes", "Use <tool_call> tags, or <tool_ ", None, []),
        (
            "hermes",
            '<tool_call>{"name": "find", "arguments": {"q": "cu',
            "",
            [("find", '{"q": "cu')],
        ),
        ("llama3", f"<|python_tag|>{FIND}; {NOW}".replace("arguments", "parameters"), "", CALLS),
        ("llama3", f"{FIND}\n{NOW}", "", CALLS),
        ("llama3", '{"name": "Ada", "arguments": {}}', None, []),
        ("llama3", f"Write {NOW}", None, []),
        ("llama3", '{"age": 3}', None, []),
        ("mistral", f'[TOOL_CALLS] [{FIND[:-1]}, "id": "abc123456"}}, {NOW}]', "", CALLS),
        ("mistral", f"[TOOL_CALLS]find[ARGS]{ONE}[TOOL_CALLS]now{TWO}", "", CALLS),
        (
            "deepseek",
            f"Ok{BEGIN}{CALL}function{SEP}find\n```json\n{ONE}\n```{CALL_END}{END}",
            "Ok",
            CALLS[:1],
        ),
        (
            "deepseek",
            f"{BEGIN}{CALL}find{SEP}{ONE}{CALL_END}{CALL}now{SEP}{TWO}{CALL_END}{END}",
            "",
            CALLS,
        ),
        ("granite", f"<|tool_call|>[{FIND}, {NOW}]", "", CALLS),
        ("granite", '<tool_call>[{"arguments": {}, "name": "now"}]', "", CALLS[1:]),
    ],
)
def test_calls_are_found_however_the_text_is_cut(form, reply, text, calls):
    for size in range(1, len(reply) + 1):
        parser, output = (
            ToolParser(FORMATS[form], {"find", "now"}, several=True),
            CompletionOutput(0),
        )
        for i in range(0, len(reply), size):
            piece, pieces = parser.push(reply[i : i + size], last=i + size >= len(reply))
            output.extend(Delta(0, piece, [], tool_calls=pieces))
        assert output.text == (reply if text is None else text)
        assert [(call.name, call.arguments) for call in output.tool_calls] == calls


def test_arguments_stream_and_a_second_call_can_be_ruled_out():
    parser = ToolParser(BARE, {"find", "now"}, several=False)
    assert parser.push('{"name": "find", "arguments": {"q')[1][0].arguments == '{"q'
    assert not parser.complete
    assert [call.arguments for call in parser.push(f'": 1}}}}\n{NOW}', last=True)[1]] == ['": 1}']


@pytest.mark.parametrize("name", FORMATS)
def test_a_format_is_picked_from_the_template_and_reads_what_it_writes(name):
    form = FORMATS[name]
    assert tool_format("auto", "".join(form.openers[:1]) or "<|start_header_id|>ipython") is form
    _, [call] = ToolParser(form, {"find"}, several=True).push(
        form.call.format(name="find", arguments=ONE), last=True
    )
    assert (call.name, call.arguments) == CALLS[0]


HISTORY = [
    {"role": "developer", "content": [{"type": "text", "text": "Be brief."}]},
    {
        "role": "assistant",
        "content": None,
        "tool_calls": [{"id": "1", "function": {"name": "find", "arguments": ONE}}],
    },
    {"role": "tool", "tool_call_id": "1", "content": "42"},
]


def test_a_template_that_knows_tools_gets_them_as_data():
    template = "<tool_call>{{ tools[0].function.name }} {{ messages[1].tool_calls[0].function.arguments.n | tojson }}"
    prompt = render(
        Tokenizer(make_tokenizer(template)), HISTORY, [{"name": "find"}], FORMATS["hermes"], None
    )
    assert prompt == '<tool_call>find {"x": [1]}'


def test_a_template_that_does_not_is_told_in_plain_messages():
    prompt = render(
        Tokenizer(make_tokenizer()),
        HISTORY,
        [{"name": "find", "description": "Looks up"}],
        None,
        None,
    )
    assert prompt.startswith("<s>system: Be brief.")
    for part in ("Looks up", json.dumps(json.loads(FIND)), "user: <tool_response>\n42"):
        assert part in prompt


def test_templates_run_in_a_sandbox_and_requests_cannot_bring_their_own():
    with pytest.raises(RequestError, match="unsafe"):
        render(
            Tokenizer(make_tokenizer("{{ messages.__class__.__mro__[1] }}")),
            HISTORY,
            [],
            None,
            None,
        )
    with pytest.raises(RequestError, match="may not set chat_template"):
        render(Tokenizer(make_tokenizer()), HISTORY, [], None, {"chat_template": "x"})
