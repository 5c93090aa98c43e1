"""From the engine's events to a request's output, with an engine that writes what it is told."""

import asyncio
import random

import pytest
from attrs import evolve

from support.checkpoints import EOS, VOCAB, make_tokenizer
from support.sentencepiece import make_sentencepiece
from xllm import RequestError, SamplingParams
from xllm.config import EngineConfig
from xllm.engine.admission import Admission
from xllm.engine.client import Handle
from xllm.engine.messages import Score, TokenEvent
from xllm.engine.protocol import ConstraintFacts
from xllm.errors import GenerationError
from xllm.frontend import output_processor
from xllm.frontend.output_processor import RequestBatch, RequestState
from xllm.frontend.reply_planner import ReplyPlanner
from xllm.frontend.text import tool_grammar
from xllm.frontend.text.conversation import ChatOptions
from xllm.frontend.text.reply import Markup
from xllm.frontend.text.tokenizer import Tokenizer

TOKENIZER = Tokenizer(make_tokenizer())
SENTENCEPIECE = Tokenizer(make_sentencepiece())
ADMISSION = Admission(
    vocab_size=VOCAB,
    context=1000,
    pool_tokens=1000,
    eos_tokens=frozenset([EOS]),
    sampling_defaults={},
    seeds=random.Random(0),
)
TOOLS = [{"type": "function", "function": {"name": "find"}}]
CALL = '<tool_call>\n{"name": "find", "arguments": {"q": "END"}}\n</tool_call>'


class Playback:
    """An engine client that sends prepared events, all at once, and notes what is aborted."""

    def __init__(self, events):
        self.events = events
        self.aborted = []

    def submit(self, requests, sink):
        for event in self.events:
            sink(event)

    def hold(self, question):
        handle = Handle(1)
        handle.facts = ConstraintFacts(may_reason=True)
        return handle

    def abort(self, request_ids, choice=None):
        self.aborted.append(choice)


def plan(params, options, tokenizer=TOKENIZER, prompt=""):
    config = EngineConfig(model="unused", reasoning_parser="think")
    planner = ReplyPlanner(config, tokenizer, Playback([]))
    return planner.for_chat(prompt, params, options, options.functions())[0]


def start(params, markup=None, tokenizer=TOKENIZER):
    request = ADMISSION.admit(tokenizer.encode("b", "prompt", False), params)
    return RequestState(request, tokenizer, "b", markup or Markup())


def writing(state, text, finish_reason="stop", tokenizer=TOKENIZER):
    """The events of a model that writes this text."""
    tokens = tokenizer.encode(text, "text", False)
    if finish_reason == "stop":
        tokens.append(EOS)
    events = [TokenEvent(state.request.id, 0, token) for token in tokens]
    events[-1].finish_reason = finish_reason
    return events


def run(state, events):
    """The request's one choice, and the choices that were aborted."""
    engine = Playback(events)
    deltas = [delta for _, delta in RequestBatch(engine, [state])]
    [choice] = state.output.outputs
    assert "".join(delta.text for delta in deltas) == choice.text
    return choice, engine.aborted


def reply(text, finish_reason="stop", parallel_tool_calls=True, **params):
    params = SamplingParams(**params)
    options = ChatOptions(tools=TOOLS, parallel_tool_calls=parallel_tool_calls)
    state = start(params, plan(params, options))
    return run(state, writing(state, text, finish_reason))


def test_stop_strings_apply_to_the_answer_and_not_to_the_reasoning():
    choice, aborted = reply("<think>\nOne.\nTwo.\n</think>\n\nThree.\nFour.", stop="\n")
    assert choice.reasoning == "One.\nTwo."
    assert choice.text == "Three."
    assert choice.stop_reason == "\n"
    assert aborted == [0]


@pytest.mark.parametrize(
    ("prompt", "continued", "reasoning", "text"),
    [
        ("bot: <think>Let me", True, " see", "Two."),
        ("bot: <think>\n", True, "see", "Two."),
        ("bot: <think>Hm</think>I", True, "", " see</think> Two."),
        ("bot: <think>Cut short<|end|>bot: I", True, "", " see</think> Two."),
        ("bot: <think>Cut short\nbot:", False, "", " see</think> Two."),
    ],
    ids=["midway", "just opened", "closed", "in an earlier turn", "no prefill"],
)
def test_a_prefill_that_ends_in_reasoning_goes_on_as_reasoning(prompt, continued, reasoning, text):
    params = SamplingParams()
    options = ChatOptions(chat_template_kwargs={"continue_final_message": continued})
    state = start(params, plan(params, options, prompt=prompt))
    choice, _ = run(state, writing(state, " see</think> Two."))
    assert choice.reasoning == reasoning
    assert choice.text == text


def test_stop_strings_spare_a_call_and_apply_around_it():
    choice, _ = reply(f"The E{CALL}ND is near. END{CALL}", stop="END")
    assert choice.text == "The END is near. "
    assert [call.arguments for call in choice.tool_calls] == ['{"q": "END"}']
    assert choice.finish_reason == "tool_calls"


def test_a_call_cut_by_max_tokens_says_so_whatever_it_holds():
    cut = CALL[: CALL.index("}")]
    choice, aborted = reply(CALL + cut, "length", stop="END")
    assert len(choice.tool_calls) == 1
    assert choice.text == cut
    assert choice.finish_reason == "length"
    assert aborted == []


def test_without_parallel_calls_the_reply_ends_at_a_second_one():
    choice, aborted = reply(f"{CALL}\n{CALL}\nMore.", parallel_tool_calls=False)
    assert len(choice.tool_calls) == 1
    assert choice.text == ""
    assert choice.finish_reason == "tool_calls"
    assert aborted == [0]


@pytest.mark.parametrize(
    ("grammar", "text"),
    [({"json_schema": {}}, '"a b"'), ({"choice": ['"a b"']}, '"a b"'), ({"regex": ".*"}, '"a')],
)
def test_stop_strings_never_cut_json_or_a_choice(grammar, text):
    state = start(SamplingParams(stop=" ", **grammar))
    choice, _ = run(state, writing(state, '"a b"'))
    assert choice.text == text


@pytest.mark.parametrize(
    ("options", "text"),
    [
        (ChatOptions(), "a b"),
        (ChatOptions(chat_template_kwargs={"continue_final_message": True}), " a b"),
        (None, " a b"),
    ],
    ids=["new message", "continued message", "completion"],
)
def test_only_a_continuation_keeps_the_space_of_a_sentencepiece_word(options, text):
    params = SamplingParams()
    markup = options and plan(params, options, SENTENCEPIECE)
    state = start(params, markup, SENTENCEPIECE)
    choice, _ = run(state, writing(state, "a b", tokenizer=SENTENCEPIECE))
    assert choice.text == text


@pytest.mark.parametrize(
    "parameters",
    [
        {"properties": {"q": {"type": "string", "pattern": "("}}, "required": ["q"]},
        {"properties": {"q": {"$ref": "#/$defs/missing"}}, "required": ["q"]},
        {"type": "string"},
        {"properties": 3},
        "text",
    ],
)
@pytest.mark.parametrize("choice", ["required", {"function": {"name": "broken"}}])
def test_a_schema_that_cannot_be_enforced_is_refused_by_its_index(llm, parameters, choice):
    tools = [*TOOLS, {"function": {"name": "broken", "parameters": parameters}}]
    with pytest.raises(RequestError) as refusal:
        llm.chat([{"role": "user", "content": "Hello"}], tools=tools, tool_choice=choice)
    assert refusal.value.field == "tools[1].function.parameters"


def test_the_schemas_of_all_tools_share_a_time_limit(monkeypatch):
    monkeypatch.setattr(tool_grammar, "MAX_SCHEMA_SECONDS", -1)
    with pytest.raises(RequestError, match="tools: their schemas take over"):
        plan(SamplingParams(), ChatOptions(tools=TOOLS, tool_choice="required"))


async def drain(batch):
    async for _ in batch:
        pass


@pytest.mark.parametrize("consume", [list, lambda batch: asyncio.run(drain(batch))])
def test_a_failure_is_raised_after_the_other_requests_have_finished(consume):
    failing = start(SamplingParams())
    healthy = start(SamplingParams())
    events = [TokenEvent(failing.request.id, 0, error="broken"), *writing(healthy, "Fine.")]

    with pytest.raises(GenerationError, match="broken") as failure:
        consume(RequestBatch(Playback(events), [failing, healthy]))
    assert [output.finished for output in failure.value.outputs] == [False, True]
    assert healthy.output.outputs[0].text == "Fine."


def turns_of_another_task(batch):
    async def count():
        draining = asyncio.create_task(drain(batch))
        turns = 0
        while not draining.done():
            await asyncio.sleep(0)
            turns += 1
        await draining
        return turns

    return asyncio.run(count())


def test_other_tasks_run_while_events_are_waiting(monkeypatch):
    monkeypatch.setattr(output_processor, "TIME_SLICE", -1)
    state = start(SamplingParams())
    events = writing(state, "word " * 50)
    assert turns_of_another_task(RequestBatch(Playback(events), [state])) >= len(events)


def test_other_tasks_run_while_the_logprobs_of_a_prompt_are_built(monkeypatch):
    monkeypatch.setattr(output_processor, "TIME_SLICE", -1)
    state = start(SamplingParams(prompt_logprobs=1))
    [event] = writing(state, "")
    event = evolve(event, prompt_scores=[Score(7, -2.0, [(8, -1.0)])] * 100)

    assert turns_of_another_task(RequestBatch(Playback([event]), [state])) >= 100
    assert len(state.output.prompt_logprobs) == 101
