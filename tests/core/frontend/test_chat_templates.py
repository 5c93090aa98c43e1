"""Conversations fitted to templates. Each template here makes one demand that real ones make."""

import json
import re

import pytest

from support.checkpoints import make_tokenizer
from xllm.errors import RequestError
from xllm.frontend.text import chat_template
from xllm.frontend.text.chat_renderer import ChatRenderer
from xllm.frontend.text.conversation import IMAGE_LEFT_OUT
from xllm.frontend.text.escaping import MAX_CHARACTERS, unmark
from xllm.frontend.text.tokenizer import Tokenizer
from xllm.frontend.text.tool_formats import FORMATS, HERMES

FIND = {"name": "find", "description": "Looks up", "parameters": {"type": "object"}}
IMAGE = {"type": "image_url", "image_url": {"url": "data:,"}}


def template(*, check="", tool="t.function.name", arguments="c.function.arguments | tojson"):
    """Writes `role:content name(arguments)|` for each message, after `check`."""
    return (
        "{% for t in tools or [] %}{{ " + tool + " }};{% endfor %}"
        "{% for m in messages %}" + check + "{{ m.role }}:{{ m.content or '' }}"
        "{% for c in m.tool_calls %} {{ c.function.name }}({{ " + arguments + " }}){% endfor %}"
        "|{% endfor %}"
    )


def refusing(condition):
    return template(check="{% if " + condition + " %}{{ raise_exception('no') }}{% endif %}")


def skipping(condition):
    return template(check="{% if " + condition + " %}{% continue %}{% endif %}")


def render(source, messages, functions=(), form=HERMES, **variables):
    renderer = ChatRenderer(Tokenizer(make_tokenizer(source)), form)
    return unmark(renderer.render(messages, functions, variables).escaped)


def say(role, content):
    return {"role": role, "content": content}


def calls(*arguments, content=None, name="find"):
    made = [
        {"id": f"toolu_{i}", "type": "function", "function": {"name": name, "arguments": each}}
        for i, each in enumerate(arguments)
    ]
    return {"role": "assistant", "content": content, "tool_calls": made}


def result(index, content):
    return {"role": "tool", "tool_call_id": f"toolu_{index}", "content": content}


QUESTION = say("user", "q")
LOOP = [QUESTION, calls('{"n":1}'), result(0, "r")]
SYSTEMS = [say("system", "a"), say("developer", "b"), QUESTION]
ALTERNATING = refusing("(m.role == 'user') != (loop.index0 % 2 == 0)")


def test_a_template_that_takes_anything_gets_the_conversation_as_it_is():
    prompt = render(template(), [*SYSTEMS, *LOOP], [FIND])
    assert prompt == 'find;system:a|system:b|user:q|user:q|assistant: find({"n": 1})|tool:r|'


def test_kimi_gets_the_ids_that_it_names_functions_by():
    source = template(check="{{ m.tool_call_id }}", arguments="c.id, c.function.arguments | tojson")
    prompt = render(source, LOOP * 2, [FIND], FORMATS["kimi_k2"])
    assert re.findall(r"functions\.find:(\d)", prompt) == ["0", "0", "1", "1"]
    assert "toolu" not in prompt


def test_a_template_without_calls_gets_them_as_its_model_writes_them():
    source = "{% for m in messages %}{{ m.content }}|{% endfor %}"
    prompt = render(source, LOOP, [FIND], FORMATS["lfm2"])
    assert "<|tool_call_start|>[find(n=1)]<|tool_call_end|>" in prompt


def test_text_stands_apart_from_a_call_if_the_template_refuses_it_with_reasoning():
    source = refusing("m.tool_calls and m.content and m.thinking")
    reply = {**calls('{"n":1}', content="a"), "reasoning_content": "Hm"}
    prompt = render(source, [QUESTION, reply, result(0, "r")], [FIND])
    assert prompt == 'find;user:q|assistant:a|assistant: find({"n": 1})|tool:r|'


@pytest.mark.parametrize("demand", [refusing, skipping])
def test_system_messages_are_joined_for_a_template_that_takes_one(demand):
    source = demand("m.role == 'system' and not loop.first")
    assert render(source, SYSTEMS) == "system:a\n\nb|user:q|"
    assert render(source, [QUESTION, say("system", "a")]) == "system:a|user:q|"


@pytest.mark.parametrize("demand", [refusing, skipping])
def test_the_user_says_the_system_message_for_a_template_that_takes_none(demand):
    assert render(demand("m.role == 'system'"), SYSTEMS) == "user:a\n\nb\n\nq|"


def test_the_system_message_is_not_lost_during_a_tool_loop():
    source = skipping("m.role == 'system' and messages[-1].role != 'user'")
    assert render(source, [say("system", "a"), *LOOP]).startswith("user:a\n\nq|")


def test_roles_are_made_to_alternate():
    messages = [say("assistant", "a"), QUESTION, say("assistant", None), say("user", "b")]
    assert render(ALTERNATING, messages) == "user:|assistant:a|user:q\n\nb|"


def test_a_template_without_tools_is_told_of_them_in_plain_messages():
    prompt = render(ALTERNATING, [*LOOP, say("user", "go on")], [FIND], form=None)
    question, call, response, _ = prompt.split("|")
    assert json.dumps(FIND) in question
    assert call == 'assistant:<tool_call>\n{"name": "find", "arguments": {"n": 1}}\n</tool_call>'
    assert response == "user:<tool_response>\nr\n</tool_response>\n\ngo on"


def test_tools_are_described_if_the_template_only_mentions_them():
    source = "{% for m in messages %}{{ m.tools }}{{ m.content }}{% endfor %}"
    assert json.dumps(FIND) in render(source, [QUESTION], [FIND])


def test_the_assistant_ends_a_tool_loop_if_no_user_may_follow_a_result():
    source = refusing("m.role == 'user' and loop.previtem and loop.previtem.role == 'tool'")
    assert render(source, [*LOOP, say("user", "b")]).endswith("tool:r|assistant:OK.|user:b|")


@pytest.mark.parametrize("given", ['{"n": 1}', {"n": 1}])
@pytest.mark.parametrize(
    "written",
    ["'' + c.function.arguments", "c.function.arguments", "c.function.arguments | tojson"],
)
def test_arguments_come_out_as_json_however_the_template_writes_them(given, written):
    prompt = render(template(arguments=written), [QUESTION, calls(given), result(0, "r")])
    assert 'find({"n": 1})' in prompt


@pytest.mark.parametrize(
    ("given", "shown"),
    [
        ('{"n": "cut', '{"arguments": "{\\"n\\": \\"cut"}'),
        ("[1]", '{"arguments": [1]}'),
        ("", "{}"),
        (None, "{}"),
        ('"\\ud800"', '{"arguments": "\\"\\\\ud800\\""}'),
        ("[" * 200 + "]" * 200, '{"arguments": "[[['),
    ],
)
def test_broken_arguments_are_accepted_by_a_template_that_needs_a_mapping(given, shown):
    source = template(arguments="dict(c.function.arguments.items()) | tojson")
    messages = [QUESTION, calls(given, name="not a name!"), result(0, "r")]
    assert f"not a name!({shown}" in render(source, messages)


def test_content_stays_null_for_a_template_that_shows_calls_only_then():
    source = template().replace("in m.tool_calls", "in m.tool_calls if m.content is none")
    assert 'user:q|assistant: find({"n": 1})|' in render(source, LOOP)

    with_text = [QUESTION, calls("{}", content="a"), result(0, "r")]
    assert "assistant:a|assistant: find({})|" in render(source, with_text)


def test_parallel_calls_take_a_turn_each_if_they_must():
    messages = [QUESTION, calls('{"n":0}', '{"n":1}'), result(1, "one"), result(0, "zero")]
    prompt = render(refusing("m.tool_calls | length > 1"), messages)
    assert (
        prompt == 'user:q|assistant: find({"n": 0})|tool:zero|assistant: find({"n": 1})|tool:one|'
    )


@pytest.mark.parametrize(
    "messages",
    [LOOP, [QUESTION, {**calls(), "tool_calls": [{"function": FIND}]}, say("tool", "r")]],
    ids=["foreign", "missing"],
)
def test_ids_get_nine_characters_and_still_match(messages):
    check = (
        "{% for id in m.tool_calls | map(attribute='id') | list + [m.tool_call_id] if id %}"
        "#{{ id if id | length == 9 else raise_exception('no') }}#{% endfor %}"
    )
    _, call_id, _, result_id, _ = render(template(check=check), messages).split("#")
    assert len(call_id) == 9
    assert result_id == call_id


def test_a_tool_needs_no_description_or_parameters():
    tool = "t.function.name + t.function.description + t.function.parameters.properties | tojson"
    assert render(template(tool=tool), [QUESTION], [{"name": "now"}]) == "now{};user:q|"


def test_the_template_for_tools_is_used_when_there_are_any():
    sources = {"default": "plain " + template(), "tool_use": template()}
    assert render(sources, [QUESTION]) == "plain user:q|"
    assert render(sources, [QUESTION], [FIND]) == "find;user:q|"


@pytest.mark.parametrize("content", ["m.content", "m.content | trim"])
def test_a_prefill_ends_where_transformers_ends_it(content):
    source = "{% for m in messages %}{{ " + content + " }}<|end|>{% endfor %}"
    messages = [QUESTION, say("assistant", "<think>\nSo [1] ")]
    expected = make_tokenizer(source).apply_chat_template(
        messages, tokenize=False, continue_final_message=True
    )
    assert render(source, messages, continue_final_message=True) == expected


def test_a_text_model_gets_a_note_for_a_tools_image_and_refuses_a_users():
    content = [{"type": "text", "text": "r"}, IMAGE]
    prompt = render(template(), [*LOOP[:2], result(0, content)])
    assert prompt.endswith(f"tool:r\n{IMAGE_LEFT_OUT}|")

    with pytest.raises(RequestError, match=r"content\[1\]: is an image"):
        render(template(), [say("user", content)])


def test_templates_run_in_a_sandbox_and_requests_cannot_bring_their_own():
    with pytest.raises(RequestError, match="unsafe"):
        render("{{ messages.__class__.__mro__[1] }}", LOOP)
    with pytest.raises(RequestError, match="may not set chat_template"):
        render(template(), LOOP, chat_template="x")


@pytest.mark.parametrize(
    ("value", "problem"),
    [
        ("a" * (MAX_CHARACTERS + 1), "limit of 8000000 characters"),
        ("<" * (MAX_CHARACTERS // 8), "limit of 8000000 characters"),
        (json.loads("[" * 200 + "]" * 200), "100 levels deep"),
        ("\ud800", "lone surrogate"),
    ],
    ids=["long", "brackets", "deep", "surrogate"],
)
def test_hostile_variables_are_refused(value, problem):
    with pytest.raises(RequestError, match=f"chat_template_kwargs: .*{problem}"):
        render(template(), LOOP, value=value)


def test_a_template_is_stopped_when_it_writes_too_much():
    source = "{% for m in messages %}{{ m.content }}{{ eos_token }}{% endfor %}"
    with pytest.raises(RequestError, match="characters after the chat template"):
        render(source, [QUESTION] * 10_000, eos_token="a" * 2**20)


def test_a_template_is_stopped_when_it_takes_too_long(monkeypatch):
    monkeypatch.setattr(chat_template, "MAX_SECONDS", 0.05)
    source = "{% for m in messages %}{% for _ in messages %}{% endfor %}{{ m.content }}{% endfor %}"
    with pytest.raises(RequestError, match=r"limit of 0\.05 s"):
        render(source, [QUESTION] * 10_000)
