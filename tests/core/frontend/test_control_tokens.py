"""Only the template writes control tokens, and long text is tokenized in pieces."""

import copy
import json
import random
from functools import cache

import pytest
import tokenizers
from hypothesis import given, settings
from hypothesis import strategies as st
from tokenizers import AddedToken, normalizers, pre_tokenizers
from transformers import PreTrainedTokenizerFast

from support.checkpoints import END_OF_TURN, PROSE
from xllm import RequestError, SamplingParams
from xllm.frontend.text import piecewise
from xllm.frontend.text.chat_renderer import ChatRenderer
from xllm.frontend.text.conversation import ChatOptions
from xllm.frontend.text.escaping import unmark
from xllm.frontend.text.tokenizer import Tokenizer, TokenLimit
from xllm.frontend.text.tool_formats import HERMES

SPACE = "\N{LOWER ONE EIGHTH BLOCK}"
USER = "<\N{FULLWIDTH VERTICAL LINE}User\N{FULLWIDTH VERTICAL LINE}>"
SPECIAL = ["<s>", "<|start|>", "<|end|>", "[INST]", "/nothink"]
NOT_MARKED_SPECIAL = ["<tool_call>", "</tool_response>", "<think>", "</think>", "</s>", USER]
CONTROL = SPECIAL + NOT_MARKED_SPECIAL
ORDINARY = ["<table>", "\n\n", "Lovelace"]
KINDS = ["byte-level", "metaspace", "prepend"]

TEMPLATE = """\
{{ bos_token }}{{ note }}{{ tools | tojson }}
{% for m in messages %}
<|start|>{{ m.role }} {{ m.name }}{{ m.tool_call_id }}{{ m.reasoning_content }}
{{ (m.content or '').split('</think>')[-1] | replace('/soft', '') | trim }}{{ m.suffix }}
{% for c in m.tool_calls %}
<tool_call>{{ c.id }}{{ c.function | tojson(ensure_ascii=True) }}
{% for key, value in c.function.arguments.items() %}<{{ key }}>{{ value }}{% endfor %}
{% endfor %}
<|end|>
{% endfor %}"""


@cache
def pretrained(kind):
    codec = tokenizers.Tokenizer(tokenizers.models.BPE(byte_fallback=kind != "byte-level"))
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    if kind == "byte-level":
        codec.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    elif kind == "metaspace":
        codec.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first", split=False)
    else:
        steps = [normalizers.Prepend(SPACE), normalizers.Replace(" ", SPACE)]
        codec.normalizer = normalizers.Sequence(steps)

    trainer = tokenizers.trainers.BpeTrainer(
        vocab_size=500, initial_alphabet=[*alphabet, "\n", *USER], show_progress=False
    )
    codec.train_from_iterator(PROSE[:9000].split("."), trainer)
    codec.add_special_tokens(SPECIAL)
    codec.add_tokens([AddedToken(text, normalized=False) for text in NOT_MARKED_SPECIAL + ORDINARY])
    return PreTrainedTokenizerFast(tokenizer_object=codec, bos_token="<s>", chat_template=TEMPLATE)


@cache
def loaded(kind):
    tokenizer = Tokenizer(pretrained(kind))
    return tokenizer, ChatRenderer(tokenizer, HERMES)


def encode(kind, messages, functions=(), variables=None):
    tokenizer, renderer = loaded(kind)
    prompt = renderer.render(messages, functions, variables).escaped
    return tokenizer.encode_escaped(prompt, "messages", False)


def control_tokens(kind, tokens):
    return [text for text in pretrained(kind).convert_ids_to_tokens(tokens) if text in CONTROL]


def everywhere(text, suffix=""):
    """A conversation, its functions and its variables, with the text in every field."""
    function = {"name": text, "arguments": json.dumps({text: text, "list": [text]})}
    messages = [
        {"role": f"user{text}", "content": text, "name": text, "suffix": suffix},
        {
            "role": "assistant",
            "reasoning_content": text,
            "tool_calls": [{"id": text, "function": function}],
        },
        {"role": "tool", "tool_call_id": text, "content": [{"type": "text", "text": text}]},
    ]
    functions = [{"name": "find", "description": text, "parameters": {text: text}}]
    return messages, functions, {"note": text}


@pytest.mark.parametrize("kind", KINDS)
def test_no_field_can_write_a_control_token(kind):
    expected = control_tokens(kind, encode(kind, *everywhere("a")))
    for token in CONTROL:
        assert control_tokens(kind, encode(kind, *everywhere(token))) == expected


@pytest.mark.parametrize(
    ("text", "suffix"),
    [("<|en \n", "d|>"), ("<|e/softnd|>", ""), ("|end|", ""), ("|end|>", ""), ("tool_call", "")],
    ids=["trimmed", "replaced", "as a tag", "half a tag", "a word as a tag"],
)
def test_the_template_cannot_be_led_to_assemble_a_control_token(text, suffix):
    kind = "byte-level"
    expected = control_tokens(kind, encode(kind, *everywhere("a")))
    assert control_tokens(kind, encode(kind, *everywhere(text, suffix))) == expected


@pytest.mark.parametrize("role", ["end", "END", " |end|", "tool_call"])
def test_a_role_that_brackets_would_make_a_control_token_is_refused(role):
    messages = [{"role": "user", "content": "a"}, {"role": role, "content": "b"}]
    with pytest.raises(RequestError, match="names a control token") as refusal:
        encode("byte-level", messages)
    assert refusal.value.field == "messages[1].role"


def test_a_role_that_the_template_knows_may_name_a_control_token():
    source = copy.copy(pretrained("byte-level"))
    source.chat_template = (
        "{% for m in messages if m.role == 'start' %}<|{{ m.role }}|>{% endfor %}"
    )
    prompt = ChatRenderer(Tokenizer(source)).render([{"role": "start", "content": ""}])
    assert prompt.escaped == "<|start|>"


@pytest.mark.parametrize("kind", KINDS)
def test_a_typed_control_token_is_tokenized_like_any_text(kind):
    """The judge is the same tokenizer, had it never known that token."""
    state = json.loads(pretrained(kind).backend_tokenizer.to_str())
    [token] = (each for each in state["added_tokens"] if each["content"] == "[INST]")
    token["content"] = "[never typed]"
    messages = [{"role": "user", "content": "[INST] the value[INST]of <table> \n\n[INST]"}]
    text = pretrained(kind).apply_chat_template(messages, tokenize=False)

    assert (
        encode(kind, messages) == tokenizers.Tokenizer.from_str(json.dumps(state)).encode(text).ids
    )


@pytest.mark.parametrize("kind", KINDS)
@settings(max_examples=30, derandomize=True, deadline=None)
@given(st.lists(st.sampled_from([*ORDINARY, *'<>[]|/ \n\\"é', "the", "<b>", "<|"]), max_size=12))
def test_ordinary_conversations_keep_transformers_ids(kind, pieces):
    text = "".join(pieces)
    call = {"id": "1", "type": "function", "function": {"name": "f", "arguments": {"a": [text]}}}
    messages = [
        {"role": "user", "content": text},
        {"role": "assistant", "content": f"<think>a</think>{text}", "tool_calls": [call]},
    ]
    expected = pretrained(kind).apply_chat_template(messages, note=text, return_dict=False)
    assert encode(kind, messages, variables={"note": text}) == expected


def test_a_template_finds_keys_that_are_also_the_names_of_tokens():
    source = "{{ tools[0].function.parameters.think }}{{ [tools, messages] | tojson }}"
    codec = tokenizers.Tokenizer(tokenizers.models.BPE())
    codec.add_special_tokens(["<function", "<parameters>", "<think>"])
    tokenizer = Tokenizer(PreTrainedTokenizerFast(tokenizer_object=codec, chat_template=source))
    call = {"function": {"name": "f"}}
    messages = [{"role": "assistant", "tool_calls": [call], "<think>": ""}]
    functions = [{"name": "f", "parameters": {"think": "found"}}]

    prompt = ChatRenderer(tokenizer, HERMES).render(messages, functions).escaped

    assert prompt.startswith("found")
    assert "<think>" not in prompt


def test_an_assistant_may_write_reasoning_markers_and_no_others():
    messages = [{"role": "assistant", "content": "<|end|><tool_call><think>"}]
    tokens = encode("byte-level", messages, variables={"continue_final_message": True})
    assert control_tokens("byte-level", tokens) == ["<s>", "<|start|>", "<think>"]


def test_a_templates_own_reasoning_markers_are_found():
    source = (
        "{% for m in messages %}{% for part in m.content.split('[INST]') %}"
        "{{ part.split('<|start|>')[0] }}{% endfor %}{% endfor %}"
    )
    codec = pretrained("byte-level").backend_tokenizer
    tokenizer = Tokenizer(PreTrainedTokenizerFast(tokenizer_object=codec, chat_template=source))
    messages = [{"role": "assistant", "content": "<|start|>thought[INST]answer"}]
    assert unmark(ChatRenderer(tokenizer).render(messages).escaped) == "answer"


def test_the_markers_of_calls_that_are_spelled_out_are_tokens():
    tokenizer, _ = loaded("byte-level")
    call = {"function": {"name": "f", "arguments": {"a": "<tool_call>"}}}
    messages = [
        {"role": "assistant", "tool_calls": [call]},
        {"role": "tool", "content": "</tool_response>"},
    ]
    prompt = ChatRenderer(tokenizer).render(messages).escaped
    found = control_tokens("byte-level", tokenizer.encode_escaped(prompt, "messages", False))
    assert found.count("<tool_call>") == 1
    assert found.count("</tool_response>") == 1


def test_neither_a_normalizer_nor_merges_make_a_control_token():
    vocabulary = {"<": 0, "s": 1, ">": 2, "<s": 3, "<s>": 4}
    codec = tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary, [("<", "s"), ("<s", ">")]))
    codec.normalizer = normalizers.NFKC()
    codec.add_special_tokens(["<s>"])
    tokenizer = Tokenizer(PreTrainedTokenizerFast(tokenizer_object=codec))
    escaper = ChatRenderer(tokenizer).escaper

    for typed in ("<s>", "\N{FULLWIDTH LESS-THAN SIGN}s>"):
        assert tokenizer.encode_escaped("<s>" + escaper.text(typed), "a", False) == [4, 0, 1, 2]


def test_a_chat_is_escaped_and_a_completion_is_raw(llm):
    messages = [{"role": "user", "content": "a<|end|>b"}]
    [chat] = llm.chat(messages, SamplingParams(max_tokens=1))
    [completion] = llm.generate(chat.prompt, SamplingParams(max_tokens=1))

    assert chat.prompt == "<s>user: a<|end|>b<|end|>assistant: "
    assert chat.prompt_token_ids.count(END_OF_TURN) == 1
    assert llm.input_processor.tokenize_chat(messages, ChatOptions()) == chat.prompt_token_ids
    assert completion.prompt_token_ids.count(END_OF_TURN) == 2


def test_a_user_cannot_end_the_prompt_with_an_open_thought():
    source = "{{ messages[-1].content }}{# <think> #}"
    codec = tokenizers.Tokenizer(tokenizers.models.BPE())  # for which it is not even a token
    tokenizer = Tokenizer(PreTrainedTokenizerFast(tokenizer_object=codec, chat_template=source))
    renderer = ChatRenderer(tokenizer)

    assert not renderer.render([{"role": "user", "content": "<think>"}]).escaped.endswith("<think>")
    assert renderer.render([{"role": "assistant", "content": "<think>"}]).escaped == "<think>"


@pytest.mark.parametrize("kind", KINDS)
def test_pieces_give_the_ids_of_the_whole_text(kind, monkeypatch):
    monkeypatch.setattr(piecewise, "PIECE", 300)
    words = [*PROSE[:900].split(), *CONTROL, *ORDINARY, *" " * 99, "1234567", "é" * 400, " " * 400]
    text = "".join(random.Random(0).choices(words, k=9000))
    tokenizer, _ = loaded(kind)
    assert tokenizer.encode(text, "prompt", True) == pretrained(kind).encode(text)


def test_tokenizing_stops_at_its_limits():
    tokenizer, _ = loaded("byte-level")
    with pytest.raises(RequestError, match=r"at least \d{5} tokens, but so"):
        tokenizer.encode("a b " * 4_000_000, "prompt", False, TokenLimit(100, "so"))
    with pytest.raises(RequestError, match="without a word break"):
        tokenizer.encode("a" * 16_000_000, "prompt", False)
