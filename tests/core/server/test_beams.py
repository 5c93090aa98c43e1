"""Beam search on both kinds of completion."""

import pytest

from support.servers import events
from xllm import BeamSearchParams

MESSAGES = [{"role": "user", "content": "Hello"}]


def complete(client, **fields):
    return client.post("/v1/completions", json={"prompt": "Hello", "max_tokens": 4, **fields})


@pytest.mark.parametrize(
    ("fields", "count"),
    [
        ({"beam_width": 3}, 1),
        ({"beam_width": 3, "num_return_sequences": 2}, 2),
        ({"use_beam_search": True, "n": 3}, 3),
        ({"use_beam_search": True, "n": 2, "best_of": 3}, 2),
    ],
)
def test_each_spelling_gives_the_best_beams(client, llm, fields, count):
    [output] = llm.beam_search("Hello", BeamSearchParams(3, 4, length_penalty=0.5))
    choices = complete(client, length_penalty=0.5, **fields).json()["choices"]
    assert [each["text"] for each in choices] == [beam.text for beam in output.outputs[:count]]


def test_a_chat_finds_no_more_items_than_there_are(client):
    body = {"messages": MESSAGES, "beam_width": 4, "n": 4, "choice": ["yes", "no"]}
    choices = client.post("/v1/chat/completions", json=body).json()["choices"]
    assert sorted(each["message"]["content"] for each in choices) == ["no", "yes"]


def test_a_stream_has_the_same_beams(client):
    whole = complete(client, beam_width=2, n=2).json()["choices"]
    texts = ["", ""]
    for chunk in events(complete(client, beam_width=2, n=2, stream=True)):
        texts[chunk["choices"][0]["index"]] += chunk["choices"][0]["text"]
    assert texts == [each["text"] for each in whole]


@pytest.mark.parametrize(
    ("fields", "blamed"),
    [
        ({"beam_width": 2, "num_return_sequences": 3}, "num_return_sequences"),
        ({"beam_width": 4, "num_return_sequences": 3, "n": 2}, "num_return_sequences"),
        ({"beam_width": 4, "best_of": 3}, "best_of"),
        ({"beam_width": -1}, "beam_width"),
        ({"use_beam_search": True, "n": 200}, "n"),
    ],
)
def test_a_refusal_names_the_field_that_was_sent(client, fields, blamed):
    assert complete(client, **fields).json()["error"]["param"] == blamed
