"""Commands between ranks, for their tests and their fuzzer."""

import io

import numpy as np
from attrs import evolve

from support.rig import PAGE, Rig
from xllm.distributed.serialization import Message
from xllm.engine.cache.tables import page_tables
from xllm.engine.commands import Draft, DraftSequence, Forward, NamedRows, Sample, Sampling
from xllm.engine.sampling import SampleRow, sample_batch
from xllm.engine.speculation.confidence import EarlyStop
from xllm.engine.step import build_step


def example_messages():
    """One of each kind. The last is the message to stop."""
    rig = Rig()
    rig.add_together([[5, 6], [7, 8, 9, 10, 11]])
    chunks = rig.scheduler.schedule()
    step = build_step(chunks, PAGE)
    named = {"features": NamedRows(np.array([1]), np.ones((1, 4), np.float32))}

    batch = sample_batch([SampleRow(-1, 2, 0.7, mask=b"\xff" * 8), SampleRow(9, 0)])
    sampling = Sampling(np.array([1, 2], np.int32), batch)

    sequence = DraftSequence(
        step.tokens[:2], length=2, pending=1, wanted=2, stop_tokens=[3], rope_shift=0
    )
    early_stop = EarlyStop([0.5] * 7, 0.7)
    tables = page_tables([chunk.sequence for chunk in chunks], PAGE)
    return [
        Message(0, Forward(step)),
        Message(0, Forward(evolve(step, named=named))),
        Message(0, Sample([sampling, sampling], [0])),
        Message(1, Draft([sequence, sequence], tables, batch, rounds=2, synchronous=False)),
        Message(1, Draft([sequence, sequence], tables, batch, 2, True, early_stop=early_stop)),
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
