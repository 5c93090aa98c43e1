"""Rank 0's commands as bytes. The codec checks their types, and this module their shapes."""

from typing import Any, NamedTuple, get_args

from numpy.typing import NDArray

from xllm.backend import BatchLayout, SampleBatch
from xllm.codec import Codec, DamagedMessageError
from xllm.engine.commands import Command, Draft, Forward, Sample, Step
from xllm.engine.sampling import ROW_COLUMNS
from xllm.errors import RankError

_CODEC = Codec[Command](*get_args(Command))


class Message(NamedTuple):
    """A command for one of a worker's models."""

    model: int
    """The index of its runner."""
    command: Command


def encode(message: Message | None) -> bytes:
    """`None` tells the ranks to stop."""
    if message is None:
        return b""
    return bytes([message.model]) + _CODEC.encode(message.command)


def decode(data: bytes) -> Message | None:
    """Raises `RankError` unless it is a command whose arrays have shapes that agree."""
    if not data:
        return None
    try:
        command = _CODEC.decode(memoryview(data)[1:])
    except DamagedMessageError as error:
        raise damaged(str(error)) from None

    match command:
        case Forward(step):
            _check_step(step)
        case Sample(samplings):
            for rows, batch, beams in samplings:
                _check_shape("rows", rows, None)
                _check_batch(batch, len(rows))
                for indices, of_beams in beams:
                    _check_shape("the rows of beams", indices, None)
                    _check_batch(of_beams, len(indices))
        case Draft():
            _check_draft(command)
    return Message(data[0], command)


def damaged(problem: str) -> RankError:
    return RankError(f"a command from rank 0 is damaged: {problem}")


def _check_step(step: Step) -> None:
    _check_shape("tokens", step.tokens, None)
    _check_shape("positions", step.positions, len(step.tokens))
    _check_shape("carried", step.carried, 2, None)
    if step.state_rows is not None:
        _check_shape("state_rows", step.state_rows, len(step.tokens))
    for layout in step.layouts:
        _check_layout(layout, len(step.tokens))
    for rows, values in step.named.values():
        _check_shape("a named input's rows", rows, None)
        _check_shape("a named input", values, len(rows), None)


def _check_layout(layout: BatchLayout, rows: int) -> None:
    _check_shape("context_lengths", layout.context_lengths, None)
    _check_shape("pages", layout.pages, None)
    _check_shape("positions", layout.positions, rows)
    _check_shape("slots", layout.slots, rows)
    if layout.last_keys is not None:
        _check_shape("last_keys", layout.last_keys, rows)
    _check_starts("query_starts", layout.query_starts, layout.sequences, rows)
    _check_starts("page_starts", layout.page_starts, layout.sequences, len(layout.pages))


def _check_batch(batch: SampleBatch, rows: int) -> None:
    for name in ROW_COLUMNS:
        _check_shape(name, getattr(batch, name), rows)
    _check_shape("key", batch.key, rows, 2)
    _check_shape("masks", batch.masks, None, None)

    _check_shape("edit_tokens", batch.edit_tokens, None)
    edits = len(batch.edit_tokens)
    _check_shape("edit_scales", batch.edit_scales, edits)
    _check_shape("edit_shifts", batch.edit_shifts, edits)
    _check_starts("edit_starts", batch.edit_starts, rows, edits)


def _check_draft(draft: Draft) -> None:
    sequences = len(draft.sequences)
    _check_batch(draft.batch, sequences)
    if draft.state_rows is not None:
        _check_shape("state_rows", draft.state_rows, sequences)
    for tables in draft.tables:
        _check_shape("pages", tables.pages, None)
        _check_starts("a page table's starts", tables.starts, sequences, len(tables.pages))
    for sequence in draft.sequences:
        _check_shape("tokens", sequence.tokens, None)
        if not 0 < sequence.pending <= len(sequence.tokens) <= sequence.length:
            raise damaged("a sequence to draft for has lengths that disagree")


def _check_shape(name: str, array: NDArray[Any], *shape: int | None) -> None:
    """`None` is any size."""
    fits = array.ndim == len(shape) and all(
        wanted in (None, size) for wanted, size in zip(shape, array.shape, strict=True)
    )
    if not fits:
        raise damaged(f"{name} has the shape {array.shape}")


def _check_starts(name: str, starts: NDArray[Any], parts: int, total: int) -> None:
    """Offsets must cut `total` items into so many parts."""
    _check_shape(name, starts, parts + 1)
    if starts[0] != 0 or starts[-1] != total or (starts[1:] < starts[:-1]).any():
        raise damaged(f"{name} does not rise from 0 to {total}")
