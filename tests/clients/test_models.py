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


def answer(model, log, content, **options):
    with as_process(log, model) as (_, http):
        completions = openai.OpenAI(base_url=f"{http.base_url}/v1", api_key="none").chat.completions
        request = {
            "model": model,
            "messages": [{"role": "user", "content": content}],
            "temperature": 0,
            "max_tokens": 40,
        }
        return completions.create(**request, **options).choices[0].message


def test_a_mixture_of_experts_calls_a_tool_of_its_own_accord(tmp_path):
    city = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
    weather = {
        "name": "get_weather",
        "description": "Get the current weather in a city",
        "parameters": city,
    }
    tools = [{"type": "function", "function": weather}]
    [call] = answer(MOE, tmp_path / "log", "What is the weather in Paris?", tools=tools).tool_calls
    assert (call.function.name, json.loads(call.function.arguments)) == (
        "get_weather",
        {"city": "Paris"},
    )


def test_a_mixture_of_experts_on_two_processes_matches_transformers():
    with reading_about_half(), LLM(MOE, device="cpu", dtype="float32", tp_size=2, ep_size=2) as llm:
        assert max(logprob_errors(llm, MOE, PROSE[5000:5400], new_tokens=6)) < 0.001
    judge.cache_clear()


def test_an_image(tmp_path):
    Image.new("RGB", (400, 100), "red").save(file := io.BytesIO(), "PNG")
    url = f"data:image/png;base64,{base64.b64encode(file.getvalue()).decode()}"
    content = [
        {"type": "image_url", "image_url": {"url": url}},
        {"type": "text", "text": "What colour is this?"},
    ]
    assert (
        "red"
        in answer("HuggingFaceTB/SmolVLM-256M-Instruct", tmp_path / "log", content).content.lower()
    )
