"""gpt-oss's channels become reasoning, text and tool calls, however the reply is cut."""

import json

import pytest

from support.checkpoints import CHAT_TEMPLATE, make_tokenizer, write_checkpoint
from xllm import LLM, SamplingParams
from xllm.frontend.text import harmony
from xllm.frontend.text.harmony import HarmonyParser
from xllm.frontend.text.reasoning import GEMMA, HARMONY, THINK, ReasoningParser, reasoning_format
from xllm.frontend.text.tool_formats import FORMATS
from xllm.frontend.text.tool_parser import ToolParser

NEXT = "<|end|><|start|>assistant"
THOUGHT = f"<|channel|>analysis<|message|>Hm, a < b.\n{NEXT}"
FINAL = "<|channel|>final<|message|>"
ARGUMENTS = '<|message|>{"q": "cats"}'
FIND = [("find", {"q": "cats"})]


def parse_pieces(reply, size, **state):
    channels = HarmonyParser(**{"already_open": False, **state})
    tools = ToolParser(FORMATS["harmony"], {"find": None})
    reasoning = ""
    parts = []
    for start in range(0, len(reply), size):
        last = start + size >= len(reply)
        thought, answer = channels.push(reply[start : start + size], last=last)
        reasoning += thought
        parts += tools.push(answer, last=last)

    text = "".join(part for part in parts if isinstance(part, str))
    calls = [(part.name, json.loads(part.arguments)) for part in parts if not isinstance(part, str)]
    return reasoning, text, calls


def parse(reply, **state):
    whole = parse_pieces(reply, len(reply), **state)
    for size in range(1, 14):
        assert parse_pieces(reply, size, **state) == whole
    return whole


@pytest.mark.parametrize(
    ("reply", "reasoning", "text"),
    [
        (f"{THOUGHT}{FINAL}Yes.", "Hm, a < b.", "Yes."),
        (f"{FINAL}Yes.<|return|>", "", "Yes."),
        (f"{THOUGHT}{THOUGHT}{FINAL}Yes.", "Hm, a < b.\nHm, a < b.", "Yes."),
        (f"<|channel|>commentary<|message|>Wait.{NEXT}{FINAL}Yes.", "", "Wait.\nYes."),
        (f"{FINAL}Write to=functions.find", "", "Write to=functions.find"),
        (f"{THOUGHT}<|channel|>fin", "Hm, a < b.", ""),
        ('{"answer": 1}', "", '{"answer": 1}'),
    ],
)
def test_analysis_is_reasoning_and_the_other_channels_are_text(reply, reasoning, text):
    assert parse(reply) == (reasoning, text, [])


@pytest.mark.parametrize(
    "header",
    [
        "<|channel|>commentary to=functions.find <|constrain|>json",
        " to=functions.find<|channel|>commentary json",
        "<|channel|>analysis to=functions.find code",
    ],
)
def test_a_message_with_a_recipient_is_a_call(header):
    assert parse(header + ARGUMENTS) == ("", "", FIND)
    assert parse(THOUGHT + header + ARGUMENTS + "<|call|>") == ("Hm, a < b.", "", FIND)


def test_a_call_that_is_cut_short_is_text():
    reply = '<|channel|>commentary to=functions.find<|message|>{"q": "ca'
    assert parse(reply) == ("", reply, [])


def test_a_prompt_may_have_begun_the_reasoning():
    assert parse(f" see.{NEXT}{FINAL}Yes.", already_open=True, midway=True) == (" see.", "Yes.", [])


def test_gemmas_thought_channel_is_reasoning():
    parser = ReasoningParser(GEMMA, already_open=False)
    assert parser.push("<|channel>thought\nHm.\n<channel|>Yes.", last=True) == ("Hm.", "Yes.")


@pytest.mark.parametrize("form", [HARMONY, GEMMA, THINK])
def test_the_reasoning_format_is_picked_from_the_template(form):
    assert reasoning_format("auto", f"{{{{ '{form.opener}' }}}}") is form


@pytest.fixture(scope="module")
def gpt_oss(tmp_path_factory):
    """A random model with Harmony's special tokens, and a template that names its channels."""
    tokenizer = make_tokenizer(f"{{# {HARMONY.opener} {harmony.CALL_OPENER} #}}{CHAT_TEMPLATE}")
    tokenizer.add_tokens(list(harmony.TOKENS), special_tokens=True)
    folder = write_checkpoint(tmp_path_factory.mktemp("harmony"), vocab_size=len(tokenizer))
    tokenizer.save_pretrained(folder)
    (folder / "generation_config.json").unlink()  # in which `<|end|>` ends the turn
    with LLM(folder, device="reference", max_cache_size=2**22) as llm:
        yield llm


def eager_for(llm, token, **params):
    """Parameters with which the model writes this token wherever it may, and opens a channel."""
    token_id = llm.tokenizer.token_id
    bias = {token_id(harmony.CHANNEL): 50, token_id(token): 100}
    return SamplingParams(logit_bias=bias, temperature=0, max_tokens=60, **params)


def test_under_a_grammar_the_end_of_the_reasoning_leads_to_the_final_channel(gpt_oss):
    params = eager_for(gpt_oss, "<|end|>", choice=["yes"])
    [output] = gpt_oss.chat([{"role": "user", "content": "Hi"}], params)
    [choice] = output.outputs

    written = gpt_oss.tokenizer.decode(choice.token_ids)
    assert written.startswith(f"{HARMONY.opener}{NEXT}{FINAL}yes")
    assert choice.text == "yes"


def test_a_forced_call_follows_reasoning_that_ends_at_its_budget(gpt_oss):
    params = eager_for(gpt_oss, "z", thinking_token_budget=3)
    tools = [{"type": "function", "function": {"name": "now"}}]
    choice = {"type": "function", "function": {"name": "now"}}
    messages = [{"role": "user", "content": "Hi"}]
    [output] = gpt_oss.chat(messages, params, tools=tools, tool_choice=choice)

    assert output.outputs[0].reasoning == "zzz"
    assert [call.name for call in output.outputs[0].tool_calls] == ["now"]
