"""A dictated reply with reasoning, text and calls, as the official clients read it."""

import anthropic
import openai
import pytest

from support.checkpoints import make_tokenizer

START = '<think>\nHm, ok.\n</think>\n\nLet me see.[TOOL_CALLS]find{"q": "é'
REPLY = START + '\n🙂"}[TOOL_CALLS]find{"q": ""}'
ARGUMENTS = ['{"q": "é\\n🙂"}', '{"q": ""}']
FIND = {"name": "find", "parameters": {"type": "object", "properties": {"q": {"type": "string"}}}}
HELLO = [{"role": "user", "content": "Hello"}]
CUT = len(make_tokenizer().encode(START, add_special_tokens=False))
CUT_TEXT = 'Let me see.[TOOL_CALLS]find{"q": "é'


def sdk(client, module=openai.OpenAI):
    base = client.base_url.join("/v1") if module is openai.OpenAI else client.base_url
    return module(
        base_url=str(base), api_key="none", max_retries=0, _strict_response_validation=True
    )


def chat(client, stream, **options):
    completions = sdk(client).chat.completions
    request = {"model": "m", "messages": HELLO, **options}
    if not stream:
        return completions.create(**request).choices[0]
    with completions.stream(**request) as events:
        return events.until_done().current_completion_snapshot.choices[0]


def respond(client, stream, **options):
    responses = sdk(client).responses
    request = {"model": "m", "input": "Hello", **options}
    if not stream:
        return responses.create(**request)

    with responses.stream(**request) as source:
        events = list(source)
    assert [event.sequence_number for event in events] == list(range(len(events)))
    texts = [event.delta for event in events if event.type == "response.output_text.delta"]
    assert "".join(texts) == events[-1].response.output_text
    return events[-1].response


def message(client, stream, max_tokens=200, **options):
    messages = sdk(client, anthropic.Anthropic).messages
    request = {"model": "m", "messages": HELLO, "max_tokens": max_tokens, **options}
    if not stream:
        return messages.create(**request)
    with messages.stream(**request) as events:
        return events.get_final_message()


@pytest.mark.parametrize("stream", [False, True])
class TestProtocols:
    def test_chat(self, scripted, stream):
        tools = [{"type": "function", "function": FIND}]
        choice = chat(scripted(REPLY), stream, tools=tools)
        calls = [call.function for call in choice.message.tool_calls]
        assert choice.message.reasoning_content == "Hm, ok."
        assert choice.message.content == "Let me see."
        assert choice.finish_reason == "tool_calls"
        assert [call.name for call in calls] == ["find", "find"]
        assert [call.arguments for call in calls] == ARGUMENTS

        cut = chat(scripted(REPLY), stream, tools=tools, max_tokens=CUT)
        assert cut.finish_reason == "length"
        assert cut.message.content == CUT_TEXT
        assert not cut.message.tool_calls

        ended = chat(scripted(START), stream, tools=tools)
        assert ended.finish_reason == "stop"
        assert ended.message.content == CUT_TEXT
        assert not ended.message.tool_calls

        without_tools = chat(scripted(REPLY), stream, tools=tools, tool_choice="none")
        assert not without_tools.message.tool_calls

    def test_chat_with_the_older_functions(self, scripted, stream):
        choice = chat(scripted(REPLY), stream, functions=[FIND])
        assert choice.message.function_call.arguments == ARGUMENTS[0]
        assert choice.finish_reason == "function_call"

    def test_responses(self, scripted, stream):
        tools = [{"type": "function", **FIND}]
        response = respond(scripted(REPLY), stream, tools=tools)
        thought, _, *calls = response.output
        assert thought.content[0].text == "Hm, ok."
        assert response.output_text == "Let me see."
        assert response.status == "completed"
        assert [call.arguments for call in calls] == ARGUMENTS
        assert response.usage.output_tokens_details.reasoning_tokens > 0

        cut = respond(scripted(REPLY), stream, tools=tools, max_output_tokens=CUT)
        assert cut.status == "incomplete"
        assert [item.type for item in cut.output] == ["reasoning", "message"]
        assert cut.output_text == CUT_TEXT

        result = {"type": "function_call_output", "call_id": calls[0].call_id, "output": "42"}
        history = [*HELLO, *(item.model_dump() for item in response.output), result]
        last = respond(scripted("It is 42."), stream, input=history, tools=tools)
        assert last.output_text == "It is 42."

    def test_messages(self, scripted, stream):
        tools = [{"name": "find", "input_schema": FIND["parameters"]}]
        reply = message(scripted(REPLY), stream, tools=tools)
        thought, text, *calls = reply.content
        assert thought.thinking == "Hm, ok."
        assert text.text == "Let me see."
        assert reply.stop_reason == "tool_use"
        assert [call.input for call in calls] == [{"q": "é\n🙂"}, {"q": ""}]

        cut = message(scripted(REPLY), stream, tools=tools, max_tokens=CUT)
        assert cut.stop_reason == "max_tokens"
        assert [block.type for block in cut.content] == ["thinking", "text"]
        assert cut.content[-1].text == CUT_TEXT

        result = {"type": "tool_result", "tool_use_id": calls[0].id, "content": "42"}
        history = [
            *HELLO,
            {"role": "assistant", "content": reply.content},
            {"role": "user", "content": [result]},
        ]
        last = message(
            scripted("It is 42. Bye"), stream, messages=history, tools=tools, stop_sequences=[". B"]
        )
        assert last.content[0].text == "It is 42"
        assert last.stop_reason == "stop_sequence"
        assert last.stop_sequence == ". B"
