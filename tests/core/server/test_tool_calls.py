"""A dictated reply with reasoning, text and calls, as the official clients read it."""

import anthropic
import openai
import pytest

REPLY = (
    '<think>\nHm, ok.\n</think>\n\nLet me see.[TOOL_CALLS]find{"q": "é🙂"}[TOOL_CALLS]find{"q": ""}'
)
ARGUMENTS = ['{"q": "é🙂"}', '{"q": ""}']
FIND = {"name": "find", "parameters": {"type": "object", "properties": {"q": {"type": "string"}}}}
HELLO = [{"role": "user", "content": "Hello"}]
CUT = 42  # tokens, which ends within the first call's arguments


def sdk(client, module=openai.OpenAI):
    base = client.base_url.join("/v1") if module is openai.OpenAI else client.base_url
    return module(
        base_url=str(base), api_key="none", max_retries=0, _strict_response_validation=True
    )


def chat(client, stream, **options):
    completions, request = (
        sdk(client).chat.completions,
        {"model": "m", "messages": HELLO, **options},
    )
    if not stream:
        return completions.create(**request).choices[0]
    with completions.stream(**request) as events:
        return events.until_done().current_completion_snapshot.choices[0]


def respond(client, stream, **options):
    responses, request = sdk(client).responses, {"model": "m", "input": "Hello", **options}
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
        reply = choice.message
        assert (reply.reasoning_content, reply.content, choice.finish_reason) == (
            "Hm, ok.",
            "Let me see.",
            "tool_calls",
        )
        assert [(call.function.name, call.function.arguments) for call in reply.tool_calls] == [
            ("find", a) for a in ARGUMENTS
        ]
        cut = chat(scripted(REPLY), stream, tools=tools, max_tokens=CUT)
        assert cut.finish_reason == "length"
        assert ARGUMENTS[0].startswith(cut.message.tool_calls[0].function.arguments)
        assert not chat(scripted(REPLY), stream, tools=tools, tool_choice="none").message.tool_calls

    def test_chat_with_the_older_functions(self, scripted, stream):
        choice = chat(scripted(REPLY), stream, functions=[FIND])
        assert (choice.message.function_call.arguments, choice.finish_reason) == (
            ARGUMENTS[0],
            "function_call",
        )

    def test_responses(self, scripted, stream):
        tools = [{"type": "function", **FIND}]
        response = respond(scripted(REPLY), stream, tools=tools)
        thought, _, *calls = response.output
        assert (thought.content[0].text, response.output_text, response.status) == (
            "Hm, ok.",
            "Let me see.",
            "completed",
        )
        assert [call.arguments for call in calls] == ARGUMENTS
        assert response.usage.output_tokens_details.reasoning_tokens > 0
        cut = respond(scripted(REPLY), stream, tools=tools, max_output_tokens=CUT)
        assert (cut.status, cut.output[-1].type, cut.output[-1].status) == (
            "incomplete",
            "function_call",
            "incomplete",
        )
        result = {"type": "function_call_output", "call_id": calls[0].call_id, "output": "42"}
        history = [*HELLO, *(item.model_dump() for item in response.output), result]
        assert (
            respond(scripted("It is 42."), stream, input=history, tools=tools).output_text
            == "It is 42."
        )

    def test_messages(self, scripted, stream):
        tools = [{"name": "find", "input_schema": FIND["parameters"]}]
        reply = message(scripted(REPLY), stream, tools=tools)
        thought, text, *calls = reply.content
        assert (thought.thinking, text.text, reply.stop_reason) == (
            "Hm, ok.",
            "Let me see.",
            "tool_use",
        )
        assert [call.input for call in calls] == [{"q": "é🙂"}, {"q": ""}]
        cut = message(scripted(REPLY), stream, tools=tools, max_tokens=CUT)
        assert (cut.stop_reason, cut.content[-1].input) == ("max_tokens", {})
        result = {
            "role": "user",
            "content": [{"type": "tool_result", "tool_use_id": calls[0].id, "content": "42"}],
        }
        history = [*HELLO, {"role": "assistant", "content": reply.content}, result]
        last = message(
            scripted("It is 42. Bye"), stream, messages=history, tools=tools, stop_sequences=[". B"]
        )
        assert (last.content[0].text, last.stop_reason, last.stop_sequence) == (
            "It is 42",
            "stop_sequence",
            ". B",
        )
