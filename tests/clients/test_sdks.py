"""The openai and anthropic packages, which check each reply against their own types."""

from typing import Literal

import anthropic
import openai
import pydantic
import pytest

pytestmark = pytest.mark.real

QUESTION = [{"role": "user", "content": "What is the capital of France?"}]
ASK = {"model": "gpt-4o", "messages": QUESTION, "temperature": 0, "max_tokens": 40}


class Capital(pydantic.BaseModel):
    city: Literal["Rome", "Paris"]
    country: str = pydantic.Field(max_length=12)


@pytest.fixture
def client(url):
    return openai.OpenAI(base_url=f"{url}/v1", api_key="key", _strict_response_validation=True)


@pytest.fixture
def messages(url):
    client = anthropic.Anthropic(base_url=url, api_key="key", _strict_response_validation=True)
    return client.messages


def test_chat(client):
    completions = client.chat.completions
    text = completions.create(**ASK, logprobs=True, top_logprobs=2).choices[0].message.content
    *chunks, last = completions.create(**ASK, stream=True, stream_options={"include_usage": True})
    assert "Paris" in text
    assert "".join(chunk.choices[0].delta.content or "" for chunk in chunks) == text
    assert last.usage.prompt_tokens_details.cached_tokens > 0


def test_completions(client):
    [model] = client.models.list()
    reply = client.completions.create(
        model=model.id, prompt="1, 2, 3, 4,", temperature=0, stop=", 7"
    )
    assert reply.choices[0].text == " 5, 6"
    assert reply.choices[0].finish_reason == "stop"


def test_parsed_output(client, messages):
    completion = client.chat.completions.parse(**ASK, response_format=Capital)
    assert completion.choices[0].message.parsed.city == "Paris"

    response = client.responses.parse(model="m", input=QUESTION, temperature=0, text_format=Capital)
    assert response.output_parsed.city == "Paris"

    reply = messages.parse(
        model="m",
        messages=QUESTION,
        max_tokens=60,
        output_format=Capital,
        extra_body={"temperature": 0},
    )
    assert reply.parsed_output.city == "Paris"


def test_a_tool_is_called_and_its_result_read(client):
    tools = [openai.pydantic_function_tool(Capital)]
    with client.chat.completions.stream(
        **ASK, tools=tools, tool_choice="required", parallel_tool_calls=False
    ) as stream:
        reply = stream.get_final_completion().choices[0].message
    [call] = reply.tool_calls
    assert call.function.parsed_arguments.city == "Paris"
    history = [*QUESTION, reply, {"role": "tool", "tool_call_id": call.id, "content": "Correct."}]
    assert client.chat.completions.create(**ASK | {"messages": history}).choices[0].message.content


def test_responses(client):
    ask = {
        "model": "m",
        "input": QUESTION,
        "instructions": "Be brief.",
        "temperature": 0,
        "max_output_tokens": 40,
    }
    with client.responses.stream(**ask) as stream:
        text = stream.get_final_response().output_text
    assert "Paris" in text
    assert client.responses.create(**ask).output_text == text


def test_messages(messages):
    ask = {
        "model": "claude",
        "messages": QUESTION,
        "system": [{"type": "text", "text": "Be brief."}],
    }
    generate = {**ask, "max_tokens": 40, "extra_body": {"temperature": 0}}
    reply = messages.create(**generate)
    with messages.stream(**generate) as stream:
        assert "".join(stream.text_stream) == reply.content[0].text
    assert "Paris" in reply.content[0].text

    prompt_tokens = reply.usage.input_tokens + reply.usage.cache_read_input_tokens
    assert messages.count_tokens(**ask).input_tokens == prompt_tokens

    begun = [*QUESTION, {"role": "assistant", "content": "The capital of France is"}]
    assert messages.create(**generate | {"messages": begun}).content[0].text.startswith(" Paris")

    tool = {"name": "answer", "input_schema": Capital.model_json_schema()}
    [call] = messages.create(
        **generate, tools=[tool], tool_choice={"type": "tool", "name": "answer"}
    ).content
    assert Capital(**call.input).city == "Paris"


def test_errors_are_the_clients_own(client, messages):
    with pytest.raises(openai.AuthenticationError):
        client.with_options(api_key="wrong").models.list()
    with pytest.raises(openai.BadRequestError, match="8192"):
        client.completions.create(model="m", prompt=[5] * 9000)
    with pytest.raises(anthropic.BadRequestError, match="prompt is too long"):
        messages.create(
            model="m", messages=[{"role": "user", "content": "a " * 9000}], max_tokens=9
        )
