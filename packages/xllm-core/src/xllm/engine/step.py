"""A step as plain data: all that an executor needs, with no reference to a sequence."""

from typing import NamedTuple, Protocol

import numpy as np
from attrs import frozen
from numpy.typing import NDArray

from xllm.backend import BatchLayout, SampleBatch
from xllm.engine.cache.tables import page_tables
from xllm.engine.messages import Score
from xllm.engine.sampling import SampleRow, sample_batch
from xllm.engine.scheduler import Chunk
from xllm.engine.sequence import DraftToken, Sequence

LOGIT_ROWS = 256
"""The most rows of logits that exist at one time."""


class StepImages(NamedTuple):
    rows: NDArray[np.intp]
    features: NDArray[np.float32]


@frozen(eq=False)
class Step:
    tokens: NDArray[np.int32]
    layouts: list[BatchLayout]
    """One for each cache group. They have the same `query_starts`."""
    carried: NDArray[np.int32]
    """`[2, count]`: rows whose token is still on the device, and its place among those last sampled."""
    positions: NDArray[np.int32]
    """For RoPE: `[1, rows]`, or `[3, rows]` if a sequence has positions of its own."""
    images: StepImages | None


class Sampling(NamedTuple):
    rows: NDArray[np.int32]
    """Of the step, in rising order."""
    batch: SampleBatch


class Results(NamedTuple):
    """An entry for each sampled row."""

    tokens: list[int]
    scores: list[Score | None]
    hidden: NDArray[np.float32] | None = None
    """Of the rows that are pooled."""


class Executor(Protocol):
    """Work runs in the order of these calls, so a page may be given away while a step that reads it is queued."""

    def forward(self, step: Step) -> None: ...

    def sample(self, samplings: list[Sampling], pooled_rows: list[int]) -> None:
        """From the latest forward pass."""

    def collect(self) -> Results:
        """Wait for the latest sampling, and not for a forward pass queued since."""


def build_step(chunks: list[Chunk], page_size: int, *, draft: bool = False) -> Step:
    query_starts, ends, carried = [0], [], []
    for sequence, start, end in chunks:
        query_starts.append(query_starts[-1] + end - start)
        ends.append(end)
        if sequence.in_flight is not None and end == len(sequence.tokens):
            carried.append((query_starts[-1] - 1, sequence.in_flight))
    tokens = np.frombuffer(
        bytearray().join([each.tokens[start:end] for each, start, end in chunks]), np.int32
    )
    tables = page_tables([chunk.sequence for chunk in chunks], page_size, draft=draft)
    layouts = [group.layout(query_starts, ends) for group in tables]
    visual = [
        (first_row, chunk)
        for first_row, chunk in zip(query_starts, chunks, strict=False)
        if chunk.sequence.request.images
    ]
    return Step(
        tokens,
        layouts,
        np.array(carried, np.int32).reshape(-1, 2).T.copy(),
        *_visuals(visual, layouts[0]),
    )


def _visuals(
    chunks: list[tuple[int, Chunk]], layout: BatchLayout
) -> tuple[NDArray[np.int32], StepImages | None]:
    positions, rows, features = layout.positions[None], [], []
    for first_row, (sequence, start, end) in chunks:
        if sequence.request.positions is not None:
            positions = positions if len(positions) == 3 else positions.repeat(3, axis=0)
            positions[:, first_row : first_row + end - start] = sequence.positions(start, end)
        for image in sequence.request.images:
            if len(own := image.rows[part := image.within(start, end)]):
                rows.append(own + (first_row - start))
                features.append(image.features[part])
    return positions, StepImages(np.concatenate(rows), np.concatenate(features)) if rows else None


class SamplePlan(NamedTuple):
    """What is read from a step, and for whom."""

    samplings: list[Sampling]
    sampled_for: list[tuple[Sequence, DraftToken | None]]
    """With the guess that must stand for the sample to count."""
    pooled_rows: list[int]
    pooled_for: list[tuple[Sequence, int]]
    """With how many of the rows are each one's."""


def build_sample_plan(chunks: list[Chunk]) -> SamplePlan:
    """Sequences that get a new token are given a placeholder for it, in the place of their guesses."""
    rows: list[int] = []
    samples: list[SampleRow] = []
    sample_plan, first_row = SamplePlan([], [], [], []), 0
    for sequence, start, end in chunks:
        tokens, known, guessed = sequence.tokens, end - len(sequence.draft_states), None
        if known < end:
            guessed = zip(
                map(DraftToken, range(known, end), tokens[known:]),
                sequence.draft_states[:],
                strict=True,
            )
            sequence.truncate(known)
        needed = range(known if sequence.finished else sequence.first_needed, known)
        if sequence.request.pooling and needed:
            sample_plan.pooled_rows.extend(first_row + position - start for position in needed)
            sample_plan.pooled_for.append((sequence, len(needed)))
            needed = range(0)
        for position in needed:
            if position + 1 < len(tokens):
                samples.append(
                    SampleRow(tokens[position + 1], sequence.request.params.prompt_logprobs or 0)
                )
            else:
                samples.append(sequence.sampling.row())
                sequence.in_flight = len(rows)
                tokens.append(0)
            rows.append(first_row + position - start)
            sample_plan.sampled_for.append((sequence, None))
        for guess, state in guessed or ():
            samples.append(state.row())
            rows.append(first_row + guess.position - start)
            sample_plan.sampled_for.append((sequence, guess))
        first_row += end - start
    parts = (slice(i, i + LOGIT_ROWS) for i in range(0, len(rows), LOGIT_ROWS))
    sample_plan.samplings.extend(
        Sampling(np.array(rows[part], np.int32), sample_batch(samples[part])) for part in parts
    )
    return sample_plan
