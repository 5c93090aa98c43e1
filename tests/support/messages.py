"""Commands between ranks, for their tests and their fuzzer."""

import io

import numpy as np
from attrs import evolve

from xllm.distributed.serialization import Forward, Sample
from xllm.engine.cache.tables import batch_layout
from xllm.engine.sampling import SampleRow, sample_batch
from xllm.engine.step import Sampling, Step, StepImages


def example_commands():
    layout = batch_layout([0, 2, 3], [2, 5], [0, 1, 3], np.array([1, 2, 3], np.int32), 4)
    carried = np.array([[2], [0]], np.int32)
    step = Step(np.array([5, 6, 7], np.int32), [layout], carried, layout.positions[None], None)
    images = StepImages(np.array([1]), np.ones((1, 2, 4), np.float32))
    rows = [SampleRow(-1, 2, 0.7, mask=b"\xff" * 8), SampleRow(9, 0)]
    sampling = Sampling(np.array([1, 2], np.int32), sample_batch(rows))
    return [
        Forward(0, step),
        Forward(1, evolve(step, images=images)),
        Sample(0, [sampling, sampling]),
        None,
    ]


def receiving(data):
    """A link on which these bytes arrive. Waiting for more raises `EOFError`."""
    stream = io.BytesIO(data)

    def receive(size):
        frame = stream.read(size)
        if len(frame) < size:
            raise EOFError
        return frame

    return receive
