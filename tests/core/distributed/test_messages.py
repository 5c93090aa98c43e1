"""The commands that rank 0 sends, whole and damaged."""

import msgspec
import numpy as np
import pytest

from support.messages import example_messages, receiving
from xllm.distributed import framing
from xllm.distributed.framing import FIRST_FRAME, read_message, to_frames
from xllm.distributed.serialization import decode, encode
from xllm.errors import RankError

MESSAGES = example_messages()


@pytest.mark.parametrize("command", MESSAGES)
def test_a_command_arrives_as_it_was_sent(command):
    message = encode(command)
    arrived = decode(read_message(receiving(b"".join(to_frames(message)))))
    assert (arrived is None) == (command is None)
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
    message = encode(MESSAGES[0])
    [frame] = to_frames(message)
    for position in range(16 + len(message)):
        damaged = frame.copy()
        damaged[position] ^= 0x40
        with pytest.raises(RankError, match="checksum"):
            read_message(receiving(damaged))


def arrays_in(value):
    """Each array of an unpacked command, as the list of its dtype, shape and bytes."""
    if isinstance(value, dict):
        value = list(value.values())
    if not isinstance(value, list):
        return []
    if len(value) == 3 and isinstance(value[2], bytes):
        return [value]
    return [array for part in value for array in arrays_in(part)]


def with_array_changed(message, index, change):
    data = encode(message)
    command = msgspec.msgpack.decode(data[1:])
    array = arrays_in(command)[index]
    array[:] = change(*array)
    return data[:1] + msgspec.msgpack.encode(command)


@pytest.mark.parametrize("message", MESSAGES[:-1])
@pytest.mark.parametrize(
    "change",
    [
        lambda dtype, shape, data: [],
        lambda dtype, shape, data: ["|O", shape, data],
        lambda dtype, shape, data: [dtype, [1, *shape], data],
        lambda dtype, shape, data: [dtype, shape, data + b"more"],
    ],
    ids=["missing", "objects", "rank", "size"],
)
def test_an_array_that_is_missing_or_of_another_type_or_shape_is_refused(message, change):
    count = len(arrays_in(msgspec.msgpack.decode(encode(message)[1:])))
    assert count >= 9
    for index in range(count):
        with pytest.raises(RankError, match="damaged"):
            decode(with_array_changed(message, index, change))


@pytest.mark.parametrize(
    ("dtype", "shape"),
    [
        ("<f8", [0]),
        ("bfloat16", [0]),
        ("<i4", [0, 2**62, 2]),
        ("<i4", [0, 2**63]),
        ("<i4", [0] * 70),
        ("<i4", [2**40]),
    ],
)
def test_wrong_types_and_shapes_that_numpy_lacks_are_refused(dtype, shape):
    with pytest.raises(RankError, match="damaged"):
        decode(with_array_changed(MESSAGES[0], 0, lambda *array: [dtype, shape, b""]))
