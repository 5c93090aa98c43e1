"""Real weights of other kinds, served with no flag."""

import base64
import io

import openai
import pytest
from PIL import Image

from support.servers import as_process

pytestmark = pytest.mark.real


def answer(model, log, content):
    with as_process(log, model) as (_, http):
        client, messages = (
            openai.OpenAI(base_url=f"{http.base_url}/v1", api_key="none"),
            [{"role": "user", "content": content}],
        )
        return (
            client.chat.completions.create(model=model, messages=messages, temperature=0, max_tokens=20)
            .choices[0]
            .message.content
        )


def test_a_mixture_of_experts(tmp_path):
    assert "Paris" in answer(
        "ibm-granite/granite-3.1-1b-a400m-instruct", tmp_path / "log", "What is the capital of France?"
    )


def test_an_image(tmp_path):
    Image.new("RGB", (400, 100), "red").save(file := io.BytesIO(), "PNG")
    image = {
        "type": "image_url",
        "image_url": {"url": f"data:image/png;base64,{base64.b64encode(file.getvalue()).decode()}"},
    }
    question = {"type": "text", "text": "What colour is this?"}
    assert "red" in answer("HuggingFaceTB/SmolVLM-256M-Instruct", tmp_path / "log", [image, question]).lower()
