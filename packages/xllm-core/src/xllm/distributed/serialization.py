"""Rank 0's orders to the others, as named arrays in safetensors' form: plain data, which can carry no code."""

from datetime import timedelta
from typing import Any

import numpy as np
import torch
from attrs import asdict, fields
from numpy.typing import NDArray
from safetensors.numpy import load, save

from xllm.backend import BatchLayout, SampleBatch
from xllm.engine.step import Sampling, Step, StepImages

Order = dict[str, NDArray[Any]]
"""An empty one is the order to stop."""

_FIRST_FRAME = 8192  # bytes, with the length; most orders need no second
_FOR_EVER = timedelta(days=3650)
_TAG = 1


def send(group: Any, order: Order) -> None:
    data = save({name: np.ascontiguousarray(array) for name, array in order.items()})
    data = (len(data) + 8).to_bytes(8, "little") + data
    whole = torch.frombuffer(bytearray(data.ljust(_FIRST_FRAME)), dtype=torch.uint8)
    for frame in whole[:_FIRST_FRAME], whole[_FIRST_FRAME:]:
        for work in [
            group.send([frame], rank, _TAG) for rank in range(1, group.size()) if len(frame)
        ]:
            work.wait()


def receive(group: Any) -> Order:
    def frame(size: int) -> bytes:
        group.recv([buffer := torch.empty(size, dtype=torch.uint8)], 0, _TAG).wait(_FOR_EVER)
        return buffer.numpy().tobytes()

    data = frame(_FIRST_FRAME)
    length = int.from_bytes(data[:8], "little")
    return load((data + frame(length - _FIRST_FRAME) if length > _FIRST_FRAME else data)[8:length])


def from_step(step: Step) -> Order:
    order = {
        "tokens": step.tokens,
        "carried": step.carried,
        "rope": step.positions,
        **asdict(step.layout),
    }
    return order | step.images._asdict() if step.images else order


def to_step(order: Order) -> Step:
    layout = BatchLayout(*(order[field.name] for field in fields(BatchLayout)))
    images = StepImages(order["rows"], order["features"]) if "features" in order else None
    return Step(order["tokens"], layout, order["carried"], order["rope"], images)


def from_samplings(samplings: list[Sampling]) -> Order:
    each = ({"rows": rows, **asdict(batch)} for rows, batch in samplings)
    return {f"{i}.{name}": array for i, arrays in enumerate(each) for name, array in arrays.items()}


def to_samplings(order: Order) -> list[Sampling]:
    return [
        Sampling(
            order[f"{i}.rows"],
            SampleBatch(
                **{field.name: order[f"{i}.{field.name}"] for field in fields(SampleBatch)}
            ),
        )
        for i in range(sum(name.endswith(".rows") for name in order))
    ]
