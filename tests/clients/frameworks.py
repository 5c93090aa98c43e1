"""Agent frameworks at their defaults: each is given a base URL, a key and at most a model's name.

They have an environment of their own, in which `test_frameworks.py` runs this file with pytest.
"""

import json

import agents
import anthropic
import instructor
import litellm
import openai
import pydantic
import pydantic_ai
import pytest
from langchain.agents import create_agent
from langchain_anthropic import ChatAnthropic
from langchain_core.exceptions import ContextOverflowError
from langchain_openai import ChatOpenAI

QUESTION = "What is the weather in Paris?"
FACT = "Give the name and the age of this person: Alice is 31 years old."
TOO_LONG = "word " * 5000

cities = []
"""Those that the tool was called for."""


class Person(pydantic.BaseModel):
    name: str
    age: int


def get_weather(city: str) -> str:
    """Get the current weather in a city."""
    cities.append(city)
    return "Sunny, 23 degrees"


def user(text):
    return [{"role": "user", "content": text}]


def check_loop(answer):
    """The tool was called, and its result reached the answer."""
    assert cities
    assert "Paris" in cities[0]
    assert "23" in answer


@pytest.fixture(autouse=True)
def _forget_calls():
    cities.clear()


def test_agents_sdk_tool_loop():
    agent = agents.Agent(name="Forecaster", tools=[agents.function_tool(get_weather)])
    check_loop(agents.Runner.run_sync(agent, QUESTION).final_output)


def test_agents_sdk_typed_answer():
    agent = agents.Agent(name="Reader", output_type=Person)
    assert agents.Runner.run_sync(agent, FACT).final_output == Person(name="Alice", age=31)


def test_anthropic_tool_runner():
    runner = anthropic.Anthropic().beta.messages.tool_runner(
        model="claude",
        max_tokens=16_000,
        tools=[anthropic.beta_tool(get_weather)],
        messages=user(QUESTION),
    )
    check_loop(runner.until_done().content[0].text)


@pytest.mark.parametrize("model", ["openai:local", "openai-chat:local", "anthropic:claude"])
def test_pydantic_ai_tool_loop(model):
    agent = pydantic_ai.Agent(model, tools=[get_weather])
    check_loop(agent.run_sync(QUESTION).output)


def test_pydantic_ai_typed_answer():
    agent = pydantic_ai.Agent("openai:local", output_type=Person)
    assert agent.run_sync(FACT).output == Person(name="Alice", age=31)


@pytest.mark.parametrize("model", ["openai/local", "anthropic/local"])
def test_litellm_tool_loop(model):
    city = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
    function = {"name": "get_weather", "description": get_weather.__doc__, "parameters": city}
    tools = [{"type": "function", "function": function}]

    messages = user(QUESTION)
    reply = litellm.completion(model, messages, tools=tools).choices[0].message
    messages.append(reply)
    for call in reply.tool_calls or ():
        result = get_weather(**json.loads(call.function.arguments))
        messages.append({"role": "tool", "tool_call_id": call.id, "content": result})
    check_loop(litellm.completion(model, messages, tools=tools).choices[0].message.content)


@pytest.mark.parametrize("model", ["openai:local", "anthropic:local"])
def test_langchain_tool_loop(model):
    state = create_agent(model, tools=[get_weather]).invoke({"messages": user(QUESTION)})
    check_loop(state["messages"][-1].text)


def test_langchain_typed_answer():
    reader = ChatOpenAI().with_structured_output(Person)
    assert reader.invoke(FACT) == Person(name="Alice", age=31)


def test_instructor_typed_answer():
    client = instructor.from_openai(openai.OpenAI())
    person = client.create(model="local", response_model=Person, messages=user(FACT))
    assert person.model_dump() == {"name": "Alice", "age": 31}


@pytest.mark.parametrize("model", ["openai/local", "openai/responses/local", "anthropic/local"])
def test_litellm_knows_an_overflow(model):
    with pytest.raises(litellm.ContextWindowExceededError):
        litellm.completion(model, user(TOO_LONG))


def test_litellm_knows_an_overflow_of_a_text_completion():
    with pytest.raises(litellm.ContextWindowExceededError):
        litellm.text_completion(TOO_LONG, "text-completion-openai/local")


@pytest.mark.parametrize(
    ("kind", "options"),
    [(ChatOpenAI, {}), (ChatOpenAI, {"use_responses_api": True}), (ChatAnthropic, {})],
)
def test_langchain_knows_an_overflow(kind, options):
    with pytest.raises(ContextOverflowError):
        kind(model="local", **options).invoke(TOO_LONG)
