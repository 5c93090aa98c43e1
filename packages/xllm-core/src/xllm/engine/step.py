"""A step as plain data: all that a runner needs, with no reference to a sequence."""

from collections.abc import Callable
from typing import NamedTuple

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
    samples: list[tuple[NDArray[np.int32], SampleBatch]]
    """Rows of the batch in rising order, and what to do with their logits."""


class StepResult(NamedTuple):
    """An entry for each sampled row."""

    tokens: list[int]
    scores: list[Score | None]


Executor = Callable[[Step], StepResult]


def build_step(chunks: list[Chunk], page_size: int) -> tuple[Step, list[Sequence]]:
    """The step, and the sequence of each sampled row."""
    rows: list[int] = []
    samples: list[SampleRow] = []
    owners: list[Sequence] = []
    query_starts, page_starts, ends = [0], [0], []
    for sequence, count in chunks:
        end, tokens = sequence.computed + count, sequence.tokens
        for position in range(sequence.first_needed, end):
            if position + 1 < len(tokens):
                samples.append(SampleRow(tokens[position + 1], sequence.request.params.prompt_logprobs or 0))
            else:
                samples.append(sequence.sampling.row())
            rows.append(query_starts[-1] + position - sequence.computed)
            owners.append(sequence)
        query_starts.append(query_starts[-1] + count)
        page_starts.append(page_starts[-1] + len(sequence.pages))
        ends.append(end)

    batches = [
        (np.array(rows[i : i + LOGIT_ROWS], np.int32), sample_batch(samples[i : i + LOGIT_ROWS]))
        for i in range(0, len(rows), LOGIT_ROWS)
    ]
    new_tokens = bytearray().join([s.tokens[s.computed : s.computed + count] for s, count in chunks])
    pages = np.frombuffer(bytearray().join([sequence.pages for sequence, _ in chunks]), np.int32)
    layout = batch_layout(query_starts, ends, page_starts, pages, page_size)
    return Step(np.frombuffer(new_tokens, np.int32), layout, batches), owners


def batch_layout(
    query_starts: list[int], ends: list[int], page_starts: list[int], pages: NDArray[np.int32], page_size: int
) -> BatchLayout:
    queries, contexts, tables = (np.array(each, np.int32) for each in (query_starts, ends, page_starts))
    counts = queries[1:] - queries[:-1]
    positions = np.arange(queries[-1], dtype=np.int32) + (contexts - queries[1:]).repeat(counts)
    slots = pages[tables[:-1].repeat(counts) + positions // page_size] * page_size + positions % page_size
    return BatchLayout(queries, contexts, tables, pages, positions, slots)
