"""Requests choose a LoRA adapter by the name of their model."""

import json

import pytest

from support.adapters import base_model, train
from support.servers import in_thread
from xllm import LLM

HELLO = [{"role": "user", "content": "Hello"}]
BODIES = {
    "/v1/completions": {"prompt": "Hello", "max_tokens": 8},
    "/v1/chat/completions": {"messages": HELLO, "max_tokens": 8},
    "/v1/messages": {"messages": HELLO, "max_tokens": 8},
    "/v1/responses": {"input": "Hello", "max_output_tokens": 16},
}


@pytest.fixture(scope="module")
def adapter(tiny, tmp_path_factory):
    folder = tmp_path_factory.mktemp("adapter")
    train(base_model(tiny), folder)
    return folder


@pytest.fixture(scope="module")
def client(tiny, adapter):
    settings = {"device": "reference", "max_cache_size": 2**22, "lora_modules": {"mine": adapter}}
    with LLM(tiny, **settings) as llm, in_thread(llm) as client:
        yield client


def text_of(reply):
    [part] = reply.get("choices") or reply.get("content") or reply["output"][-1]["content"]
    return part.get("message", {}).get("content") or part["text"]


@pytest.mark.parametrize("path", BODIES)
def test_each_protocol_answers_with_the_adapter_that_is_named(client, path):
    base, adapted = (
        client.post(path, json={**BODIES[path], "model": name, "temperature": 0}).json()
        for name in ("tiny", "mine")
    )
    assert base["model"] == "tiny"
    assert adapted["model"] == "mine"
    assert text_of(adapted) != text_of(base)


def test_adapters_are_listed_with_their_parent(client):
    cards = client.get("/v1/models").json()["data"]
    assert [(card["id"], card.get("parent")) for card in cards] == [
        ("tiny", None),
        ("mine", "tiny"),
    ]
    assert client.get("/v1/models/mine").json() == cards[1]


def test_a_misspelt_adapter_is_not_answered_by_the_base_model(client):
    response = client.post("/v1/completions", json={"model": "mien", "prompt": "Hello"})
    assert response.status_code == 404
    assert "'tiny', 'mine'" in response.json()["error"]["message"]


def test_a_batch_is_not_resumed_with_other_adapters(tiny, adapter, tmp_path, xllm):
    body = {"model": "mine", **BODIES["/v1/completions"]}
    line = {"custom_id": "1", "method": "POST", "url": "/v1/completions", "body": body}
    (tmp_path / "in").write_text(json.dumps(line))
    command = ["batch", str(tiny), "--device=reference", f"-i={tmp_path}/in", f"-o={tmp_path}/out"]
    assert xllm(*command, "--lora-modules", f"mine={adapter}", f"too={adapter}").status == 0
    assert json.loads((tmp_path / "out").read_text())["response"]["body"]["model"] == "mine"

    train(base_model(tiny), tmp_path / "newer", seed=1)
    outcome = xllm(*command, "--lora-modules", f"mine={tmp_path}/newer", f"too={adapter}")
    assert outcome.status == 1
    assert "another model" in outcome.errors
