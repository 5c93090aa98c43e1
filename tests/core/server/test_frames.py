"""The frames of a stream, which are mostly filled in from templates and written in bursts."""

import pytest

from xllm.outputs import Delta
from xllm.server.protocols.base import Served
from xllm.server.protocols.chat import ChatBody
from xllm.server.protocols.completions import CompletionBody

CHAT = {"messages": [{"role": "user", "content": "a"}], "n": 2, "stream": True}
TEXTS = ["a", '"\\\n', "\0", "", "é🙂"]


@pytest.mark.parametrize(
    ("kind", "body"),
    [
        (ChatBody, CHAT),
        (ChatBody, CHAT | {"include_reasoning": False, "stream_options": {"include_usage": True}}),
        (CompletionBody, {"prompt": "\0", "n": 2, "echo": True, "stream": True}),
    ],
)
def test_a_filled_in_frame_equals_a_built_one(llm, kind, body):
    served = Served(llm.input_processor, "\0")
    filled, built = (kind(**body).start(served, "id") for _ in range(2))
    built.created = filled.created

    deltas = [Delta(index, "", [5], reasoning=text) for text in TEXTS for index in (0, 1)]
    deltas += [Delta(index, text, [5]) for text in TEXTS for index in (1, 0)]
    deltas += [Delta(0, "b", [5], reasoning="c"), Delta(0, "d", [5], finish_reason="length")]
    for delta in deltas:
        assert filled.delta_frames(0, delta) == built.frames(built.events(0, delta))
