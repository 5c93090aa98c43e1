import random
from typing import Any, NamedTuple

import numpy as np
import pytest
from attrs import frozen
from numpy.typing import NDArray

from xllm.codec import Codec, DamagedMessageError


class Part(NamedTuple):
    rows: NDArray[np.int32]
    mask: NDArray[np.intp] | None


@frozen(kw_only=True)
class Whole:
    name: str
    parts: list[Part]
    named: dict[str, NDArray[Any]]


class Stop(NamedTuple):
    pass


CODEC = Codec(Whole, Stop)
ROWS = np.arange(12, dtype=np.int32).reshape(3, 4).T


def whole(rows=ROWS):
    named = {"empty": np.zeros((0, 3), np.float16), "scalar": np.array(True)}
    return Whole(name="é", parts=[Part(rows, None), Part(rows, np.arange(2))], named=named)


def test_a_message_comes_back_as_it_went():
    back = CODEC.decode(CODEC.encode(whole()))

    assert back.name == "é"
    np.testing.assert_array_equal(back.parts[0].rows, ROWS, strict=True)
    assert back.parts[0].rows.flags.writeable
    assert back.parts[0].mask is None
    assert back.named["empty"].shape == (0, 3)
    assert back.named["scalar"].shape == ()
    assert type(CODEC.decode(CODEC.encode(Stop()))) is Stop


@pytest.mark.parametrize("dtype", [np.float32, object])
def test_an_array_must_have_its_annotations_dtype(dtype):
    with pytest.raises(DamagedMessageError, match="wrong dtype"):
        CODEC.decode(CODEC.encode(whole(ROWS.astype(dtype))))


def test_a_live_object_is_refused():
    with pytest.raises(TypeError, match="not plain data"):
        CODEC.encode(Whole(name=print, parts=[], named={}))


def test_damage_raises_one_kind_of_error():
    choices = random.Random(0)
    refused = 0
    for _ in range(3000):
        data = bytearray(CODEC.encode(whole()))
        data[choices.randrange(len(data))] = choices.randrange(256)
        try:
            CODEC.decode(data)
        except DamagedMessageError:
            refused += 1
    assert refused > 1000
