"""The commands that rank 0 sends, whole and damaged."""

import json

import numpy as np
import pytest
from safetensors.numpy import load, save

from support.messages import example_commands, receiving
from xllm.distributed import framing
from xllm.distributed.framing import FIRST_FRAME, read_message, to_frames
from xllm.distributed.serialization import decode, encode
from xllm.errors import RankError

COMMANDS = example_commands()


@pytest.mark.parametrize("command", COMMANDS)
def test_a_command_arrives_as_it_was_sent(command):
    message = encode(command)
    arrived = decode(read_message(receiving(b"".join(to_frames(message)))))
    assert type(arrived) is type(command)
    assert encode(arrived) == message


@pytest.mark.parametrize("length", [0, FIRST_FRAME - 16, FIRST_FRAME - 15, FIRST_FRAME + 84, 9000])
def test_the_receiver_asks_for_just_the_frames_that_were_sent(monkeypatch, length):
    monkeypatch.setattr(framing, "LATER_FRAME", 100)
    message = np.random.default_rng(0).bytes(length)
    frames = to_frames(message)

    def receive(size):
        assert size == len(frames[0])
        return frames.pop(0)

    assert read_message(receive) == message
    assert not frames


def test_any_damaged_byte_is_noticed_before_more_is_waited_for():
    message = encode(COMMANDS[0])
    [frame] = to_frames(message)
    for position in range(16 + len(message)):
        damaged = frame.copy()
        damaged[position] ^= 0x40
        with pytest.raises(RankError, match="checksum"):
            read_message(receiving(damaged))


@pytest.mark.parametrize("command", COMMANDS[:-1])
def test_an_array_that_is_missing_or_of_another_type_or_rank_is_refused(command):
    arrays = load(encode(command))
    for name, array in arrays.items():
        others = {other: value for other, value in arrays.items() if other != name}
        for wrong in ({}, {name: array.astype(np.float64)}, {name: array[None]}):
            with pytest.raises(RankError, match="damaged"):
                decode(save(others | wrong))


@pytest.mark.parametrize(
    "entry",
    [
        {"dtype": "BF16", "shape": [0]},
        {"dtype": "F8_E4M3", "shape": [0]},
        {"dtype": "I32", "shape": [0, 2**62, 2]},
        {"dtype": "I32", "shape": [0, 2**63]},
        {"dtype": "I32", "shape": [0] * 70},
        {"dtype": "I32", "shape": [2**40]},
    ],
)
def test_types_and_shapes_that_numpy_lacks_are_refused(entry):
    header = json.dumps({"runner": entry | {"data_offsets": [0, 0]}}).encode()
    with pytest.raises(RankError, match="damaged"):
        decode(len(header).to_bytes(8, "little") + header)
