"""Rank 0's commands as bytes: named arrays in safetensors' form, which can carry no code."""

from typing import Any, NamedTuple

import numpy as np
from attrs import asdict
from numpy.typing import NDArray
from safetensors import SafetensorError
from safetensors.numpy import load, save

from xllm.backend import BatchLayout, SampleBatch
from xllm.engine.step import Sampling, Step, StepImages
from xllm.errors import RankError, describe


class Forward(NamedTuple):
    """The command to run a step on one of the worker's runners."""

    runner: int
    step: Step


class Sample(NamedTuple):
    """The command to sample from a runner's latest step."""

    runner: int
    samplings: list[Sampling]


Command = Forward | Sample | None
"""`None` is the command to stop."""

_Arrays = dict[str, NDArray[Any]]


def encode(command: Command) -> bytes:
    arrays: _Arrays = {}
    if command is not None:
        arrays["runner"] = np.array([command.runner], np.int32)
    if isinstance(command, Forward):
        arrays |= _step_arrays(command.step)
    elif isinstance(command, Sample):
        for index, (rows, batch) in enumerate(command.samplings):
            own = {"rows": rows, **asdict(batch)}
            arrays |= {f"{index}.{name}": array for name, array in own.items()}
    return save({name: np.ascontiguousarray(array) for name, array in arrays.items()})


def decode(data: bytes) -> Command:
    """Raises `RankError` unless the arrays are just those of a command, in shapes that agree."""
    try:
        reader = _Reader(load(data))
    except (SafetensorError, KeyError, ValueError) as error:  # the latter for types and shapes
        raise damaged(describe(error)) from None
    if not reader.arrays:
        return None

    runner = int(reader.take("runner", 1)[0])
    command: Command
    if "tokens" in reader.arrays:
        command = Forward(runner, _read_step(reader))
    else:
        count = sum(name.endswith(".rows") for name in reader.arrays)
        command = Sample(runner, [_read_sampling(reader, f"{i}.") for i in range(count)])
    if reader.arrays:
        raise damaged("it has arrays that belong to no command")
    return command


def damaged(problem: str) -> RankError:
    return RankError(f"a command from rank 0 is damaged: {problem}")


class _Reader:
    """Takes arrays out of a message, checking the type and shape of each."""

    def __init__(self, arrays: _Arrays) -> None:
        self.arrays = arrays

    def take(self, name: str, *shape: int | None, dtype: type = np.int32) -> NDArray[Any]:
        """`None` in the shape is any size."""
        array = self.arrays.pop(name, None)
        if array is None:
            raise damaged(f"it lacks {name}")
        fits = array.ndim == len(shape) and all(
            wanted in (None, size) for wanted, size in zip(shape, array.shape, strict=True)
        )
        if array.dtype != dtype or not fits:
            raise damaged(f"{name} is {array.dtype} of shape {array.shape}")
        return array

    def take_starts(self, name: str, parts: int, total: int) -> NDArray[np.int32]:
        """Offsets that cut `total` items into so many parts."""
        starts = self.take(name, parts + 1)
        if starts[0] != 0 or starts[-1] != total or (starts[1:] < starts[:-1]).any():
            raise damaged(f"{name} does not rise from 0 to {total}")
        return starts


def _step_arrays(step: Step) -> _Arrays:
    arrays = {"tokens": step.tokens, "carried": step.carried, "rope": step.positions}
    images = step.images._asdict() if step.images else {}
    for group, layout in enumerate(step.layouts):
        arrays |= {f"{group}.{name}": array for name, array in asdict(layout).items()}
    return arrays | images


def _read_layout(reader: _Reader, prefix: str, rows: int) -> BatchLayout:
    pages = reader.take(f"{prefix}pages", None)
    context_lengths = reader.take(f"{prefix}context_lengths", None)
    return BatchLayout(
        query_starts=reader.take_starts(f"{prefix}query_starts", len(context_lengths), rows),
        context_lengths=context_lengths,
        page_starts=reader.take_starts(f"{prefix}page_starts", len(context_lengths), len(pages)),
        pages=pages,
        positions=reader.take(f"{prefix}positions", rows),
        slots=reader.take(f"{prefix}slots", rows),
    )


def _read_step(reader: _Reader) -> Step:
    tokens = reader.take("tokens", None)
    groups = sum(name.endswith(".slots") for name in reader.arrays)
    layouts = [_read_layout(reader, f"{group}.", len(tokens)) for group in range(groups)]

    images = None
    if "features" in reader.arrays:
        rows = reader.take("rows", None, dtype=np.intp)
        images = StepImages(rows, reader.take("features", len(rows), None, None, dtype=np.float32))
    carried = reader.take("carried", 2, None)
    return Step(tokens, layouts, carried, reader.take("rope", None, len(tokens)), images)


def _read_sampling(reader: _Reader, prefix: str) -> Sampling:
    rows = reader.take(f"{prefix}rows", None)
    edit_tokens = reader.take(f"{prefix}edit_tokens", None)

    def column(name: str, length: int, dtype: type) -> NDArray[Any]:
        return reader.take(prefix + name, length, dtype=dtype)

    batch = SampleBatch(
        forced=column("forced", len(rows), np.int32),
        temperature=column("temperature", len(rows), np.float32),
        top_k=column("top_k", len(rows), np.int32),
        top_p=column("top_p", len(rows), np.float32),
        min_p=column("min_p", len(rows), np.float32),
        key=reader.take(f"{prefix}key", len(rows), 2),
        logprobs=column("logprobs", len(rows), np.int32),
        edit_starts=reader.take_starts(f"{prefix}edit_starts", len(rows), len(edit_tokens)),
        edit_tokens=edit_tokens,
        edit_scales=column("edit_scales", len(edit_tokens), np.float32),
        edit_shifts=column("edit_shifts", len(edit_tokens), np.float32),
        mask_rows=column("mask_rows", len(rows), np.int32),
        masks=reader.take(f"{prefix}masks", None, None),
    )
    return Sampling(rows, batch)
