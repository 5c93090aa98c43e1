"""A step as plain data: all that an executor needs, with no reference to a sequence."""

from typing import NamedTuple, Protocol

import numpy as np
from attrs import frozen
from numpy.typing import NDArray

from xllm.backend import BatchLayout, SampleBatch
from xllm.engine.request import Score
from xllm.engine.sampling import SampleRow, sample_batch
from xllm.engine.scheduler import Chunk
from xllm.engine.sequence import Sequence

LOGIT_ROWS = 256
"""The most rows of logits that exist at one time."""


@frozen(eq=False)
class Step:
    tokens: NDArray[np.int32]
    layout: BatchLayout
    carried: NDArray[np.int32]
    """`[2, count]`: rows whose token is still on the device, and its place among those last sampled."""


class Sampling(NamedTuple):
    rows: NDArray[np.int32]
    """Of the step, in rising order."""
    batch: SampleBatch


class Results(NamedTuple):
    """An entry for each sampled row."""

    tokens: list[int]
    scores: list[Score | None]


class Executor(Protocol):
    """Work runs in the order of these calls, so a page may be given away while a step that reads it is queued."""

    def forward(self, step: Step) -> None: ...

    def sample(self, samplings: list[Sampling]) -> None:
        """From the latest forward pass."""

    def collect(self) -> Results:
        """Wait for the latest sampling, and not for a forward pass queued since."""


def build_step(chunks: list[Chunk], page_size: int) -> Step:
    query_starts, page_starts, ends, carried = [0], [0], [], []
    for sequence, start, end in chunks:
        query_starts.append(query_starts[-1] + end - start)
        page_starts.append(page_starts[-1] + len(sequence.pages))
        ends.append(end)
        if sequence.in_flight is not None and end == len(sequence.tokens):
            carried.append((query_starts[-1] - 1, sequence.in_flight))
    tokens = np.frombuffer(bytearray().join([each.tokens[start:end] for each, start, end in chunks]), np.int32)
    pages = np.frombuffer(bytearray().join([chunk.sequence.pages for chunk in chunks]), np.int32)
    layout = batch_layout(query_starts, ends, page_starts, pages, page_size)
    return Step(tokens, layout, np.array(carried, np.int32).reshape(-1, 2).T.copy())


def build_sampling(chunks: list[Chunk]) -> tuple[list[Sampling], list[Sequence]]:
    """Also the sequence of each sampled row. Those that get a new token are given a placeholder for it."""
    rows: list[int] = []
    samples: list[SampleRow] = []
    owners: list[Sequence] = []
    first_row = 0
    for sequence, start, end in chunks:
        tokens = sequence.tokens
        for position in () if sequence.finished else range(sequence.first_needed, end):
            if position + 1 < len(tokens):
                samples.append(SampleRow(tokens[position + 1], sequence.request.params.prompt_logprobs or 0))
            else:
                samples.append(sequence.sampling.row())
                sequence.in_flight = len(rows)
                tokens.append(0)
            rows.append(first_row + position - start)
            owners.append(sequence)
        first_row += end - start
    parts = (slice(i, i + LOGIT_ROWS) for i in range(0, len(rows), LOGIT_ROWS))
    return [Sampling(np.array(rows[part], np.int32), sample_batch(samples[part])) for part in parts], owners


def batch_layout(
    query_starts: list[int], ends: list[int], page_starts: list[int], pages: NDArray[np.int32], page_size: int
) -> BatchLayout:
    queries, contexts, tables = (np.array(each, np.int32) for each in (query_starts, ends, page_starts))
    counts = queries[1:] - queries[:-1]
    positions = np.arange(queries[-1], dtype=np.int32) + (contexts - queries[1:]).repeat(counts)
    slots = pages[tables[:-1].repeat(counts) + positions // page_size] * page_size + positions % page_size
    return BatchLayout(queries, contexts, tables, pages, positions, slots)
