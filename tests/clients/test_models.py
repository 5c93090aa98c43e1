"""Real weights of other kinds."""

import base64
import io
import json

import openai
import pytest
from PIL import Image

from support.checkpoints import PROSE, judge, logprob_errors
from support.ranks import reading_about_half
from support.servers import as_process
from xllm import LLM

pytestmark = pytest.mark.real
MOE = "ibm-granite/granite-3.1-1b-a400m-instruct"


def answer(url, content, **options):
    completions = openai.OpenAI(base_url=f"{url}/v1", api_key="key").chat.completions
    messages = [{"role": "user", "content": content}]
    reply = completions.create(
        model="m", messages=messages, temperature=0, max_tokens=40, **options
    )
    return reply.choices[0].message


def test_a_mixture_of_experts_calls_a_tool_of_its_own_accord(tool_caller_url):
    city = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
    weather = {
        "name": "get_weather",
        "description": "Get the current weather in a city",
        "parameters": city,
    }
    tools = [{"type": "function", "function": weather}]
    [call] = answer(tool_caller_url, "What is the weather in Paris?", tools=tools).tool_calls
    assert call.function.name == "get_weather"
    assert json.loads(call.function.arguments) == {"city": "Paris"}


def test_a_mixture_of_experts_on_two_processes_matches_transformers():
    with reading_about_half(), LLM(MOE, device="cpu", dtype="float32", tp_size=2, ep_size=2) as llm:
        assert max(logprob_errors(llm, MOE, PROSE[5000:5400], new_tokens=6)) < 0.001
    judge.cache_clear()


def test_an_image(tmp_path):
    file = io.BytesIO()
    Image.new("RGB", (400, 100), "red").save(file, "PNG")
    url = f"data:image/png;base64,{base64.b64encode(file.getvalue()).decode()}"
    content = [
        {"type": "image_url", "image_url": {"url": url}},
        {"type": "text", "text": "What colour is this?"},
    ]
    with as_process(tmp_path / "log", "HuggingFaceTB/SmolVLM-256M-Instruct") as (_, http):
        assert "red" in answer(http.base_url, content).content.lower()
