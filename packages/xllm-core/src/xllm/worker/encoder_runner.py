"""Runs an encoder's pieces on a device's stream."""

from collections.abc import Generator
from typing import TypeVar

from torch import Tensor

from xllm.worker.stream import CheckedStream

Result = TypeVar("Result")


def run_pieces(
    stream: CheckedStream, pieces: Generator[Tensor, None, Result]
) -> Generator[None, None, Result]:
    """An `EncoderJob`'s pieces, from model code that yields the latest tensor of each.

    Each piece is waited for, or an asynchronous device would have them all queued before a step.
    """
    while True:
        with stream.scope():
            try:
                stream.wait(next(pieces))
            except StopIteration as end:
                result: Result = end.value
                return result
        yield
