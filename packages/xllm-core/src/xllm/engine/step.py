"""From the scheduler's chunks to a step, and to the plan of what is sampled from it."""

from array import array
from collections.abc import Iterator
from typing import cast

import numpy as np
from attrs import Factory, define, evolve
from numpy.typing import NDArray

from xllm.backend.graphs import ADAPTER_SLOTS, IMAGE_FEATURES, IMAGE_MASK, MROPE_POSITIONS
from xllm.backend.state_plan import STATE_PLAN
from xllm.engine.cache.cross import reading_layout
from xllm.engine.cache.tables import StateTables, page_tables, state_tables
from xllm.engine.commands import BeamRows, NamedRows, Sample, Sampling, Step
from xllm.engine.messages import CrossPages, Request
from xllm.engine.sampling import SampleRow, sample_batch
from xllm.engine.scheduler import Chunk
from xllm.engine.sequence import DraftToken, Sequence

LOGIT_ROWS = 256
"""The most rows of logits that exist at one time."""

_BEAM_ROWS = 32  # that are ranked at one time, which takes several copies of their logits
_MROPE_AXES = 3
_LEAST_UNREAD_ROWS = 32  # that are worth a separate pass over the last layer


def build_step(chunks: list[Chunk], page_size: int, *, draft: bool = False) -> Step:
    """The flat batch of these chunks, for the model or for a draft model with its own cache."""
    tokens = array("i")
    rows = 0
    query_starts = [0]
    ends = []
    carried_rows = []
    carried_indices = []
    with_images = []

    for chunk in chunks:
        sequence, start, end = chunk
        if sequence.request.images:
            with_images.append((rows, chunk))
        tokens += sequence.tokens[start:end]
        rows += end - start
        query_starts.append(rows)
        ends.append(end)
        if sequence.in_flight is not None and end == len(sequence.tokens):
            carried_rows.append(rows - 1)
            carried_indices.append(sequence.in_flight)

    sequences = [chunk.sequence for chunk in chunks]
    tables = page_tables(sequences, page_size, draft=draft)
    layouts = [group.layout(query_starts, ends) for group in tables]

    positions = layouts[0].positions
    last_keys = None if draft else _last_keys(with_images, positions)
    if last_keys is not None:
        layouts = [evolve(layout, last_keys=last_keys) for layout in layouts]
    if sequences[0].request.cross_pages:
        sources = [cast(CrossPages, sequence.request.cross_pages) for sequence in sequences]
        layouts.append(reading_layout(sources, query_starts, page_size))

    named = image_inputs(with_images)
    mrope_positions = _mrope_positions(with_images, positions)
    if mrope_positions is not None:
        positions = mrope_positions[0]  # outside images, the axes agree
        if named:
            named[MROPE_POSITIONS] = NamedRows(np.arange(rows), mrope_positions.T)
    named |= state_inputs(state_tables(sequences, draft=draft), query_starts, ends)
    if not draft:
        named |= adapter_inputs([sequence.adapter_slot for sequence in sequences], query_starts)

    carried = np.array([carried_rows, carried_indices], np.int32)
    read_rows = _read_rows(chunks, rows)
    return Step(np.frombuffer(tokens, np.int32), positions, layouts, carried, named, read_rows)


def _read_rows(chunks: list[Chunk], rows: int) -> NDArray[np.int32] | None:
    """All that `build_sample_plan` may ask for, or `None` if that leaves few others."""
    if rows - len(chunks) < _LEAST_UNREAD_ROWS:
        return None

    read: list[int] = []
    end_row = 0
    for sequence, start, end in chunks:
        end_row += end - start
        first = max(sequence.first_needed - len(sequence.drafts), start)
        read += range(end_row - (end - first), end_row)
    return np.array(read, np.int32) if rows - len(read) >= _LEAST_UNREAD_ROWS else None


def state_inputs(
    states: StateTables | None, query_starts: list[int], ends: list[int]
) -> dict[str, NamedRows]:
    """The named input that a recurrent model needs in every step."""
    if states is None:
        return {}
    plan = states.plan(query_starts, ends)
    return {STATE_PLAN: NamedRows(np.arange(len(plan)), plan)}


def adapter_inputs(slots: list[int], query_starts: list[int]) -> dict[str, NamedRows]:
    """The named input with each row's adapter, unless all these sequences have the base model."""
    if not any(slots):
        return {}
    of_rows = np.repeat(np.array(slots, np.int32), np.diff(query_starts))
    return {ADAPTER_SLOTS: NamedRows(np.arange(len(of_rows)), of_rows[:, None])}


def group_by_adapter(chunks: list[Chunk]) -> None:
    """Reorder a step so that a kernel reads each adapter once. Prompts come after decoding."""
    chunks.sort(key=lambda chunk: (chunk.end - chunk.start > 1, chunk.sequence.adapter_slot))


def image_inputs(chunks: list[tuple[int, Chunk]]) -> dict[str, NamedRows]:
    """For the image tokens, if any, in these chunks. Each comes with its first row."""
    rows = []
    features = []
    for first_row, (sequence, start, end) in chunks:
        for image in sequence.request.images:
            part = image.within(start, end)
            if part.start < part.stop:
                rows.append(image.rows[part] + (first_row - start))
                features.append(image.features[part])
    if not rows:
        return {}

    image_rows = np.concatenate(rows)
    count = len(image_rows)
    return {
        IMAGE_MASK: NamedRows(image_rows, np.ones((count, 1), np.int32)),
        IMAGE_FEATURES: NamedRows(image_rows, np.concatenate(features).reshape(count, -1)),
    }


def _last_keys(
    chunks: list[tuple[int, Chunk]], positions: NDArray[np.int32]
) -> NDArray[np.int32] | None:
    """The last key that each row sees, if any of these chunks holds a bidirectional image."""
    last_keys = None
    for first_row, (sequence, start, end) in chunks:
        for image in sequence.request.images:
            rows = image.rows[image.within(start, end)] + (first_row - start)
            if image.bidirectional and len(rows):
                last_keys = positions.copy() if last_keys is None else last_keys
                last_keys[rows] = image.rows[-1]
    return last_keys


def _mrope_positions(
    chunks: list[tuple[int, Chunk]], plain: NDArray[np.int32]
) -> NDArray[np.int32] | None:
    """`[axes, rows]`, if any of these chunks has positions of its own."""
    positions = None
    for first_row, (sequence, start, end) in chunks:
        if sequence.request.positions is None:
            continue
        if positions is None:
            positions = np.tile(plain, (_MROPE_AXES, 1))
        positions[:, first_row : first_row + end - start] = sequence.positions(start, end)
    return positions


@define
class SamplePlan:
    """What is read from a step, and for whom."""

    rows: list[int] = Factory(list)
    """The step's rows that are sampled. `samples` and `sampled_for` have an entry for each."""
    samples: list[SampleRow] = Factory(list)
    sampled_for: list[Sequence] = Factory(list)
    drafts: dict[int, DraftToken] = Factory(dict)
    """By the index of the sample that verifies it. The next sample counts if it is accepted."""
    beams: dict[int, int] = Factory(dict)
    """By the index of a beam's sample: how many candidates it wants."""
    pooled_rows: list[int] = Factory(list)
    pooled_for: list[tuple[Sequence, int]] = Factory(list)
    """With how many of the pooled rows are each one's."""

    def command(self) -> Sample:
        samplings = []
        for first in range(0, len(self.rows), LOGIT_ROWS):
            part = slice(first, first + LOGIT_ROWS)
            rows = np.array(self.rows[part], np.int32)
            beams = tuple(self._beam_rows(first)) if self.beams else ()
            samplings.append(Sampling(rows, sample_batch(self.samples[part]), beams))
        return Sample(samplings, self.pooled_rows)

    def _beam_rows(self, first: int) -> Iterator[BeamRows]:
        """Those of the `Sampling` that starts with this sample."""
        indices = [index for index in self.beams if first <= index < first + LOGIT_ROWS]
        for start in range(0, len(indices), _BEAM_ROWS):
            group = indices[start : start + _BEAM_ROWS]
            samples = [evolve(self.samples[index], logprobs=self.beams[index]) for index in group]
            yield BeamRows(np.array(group, np.int32) - first, sample_batch(samples))

    def add(self, sequence: Sequence, row: int, sample: SampleRow) -> None:
        self.rows.append(row)
        self.samples.append(sample)
        self.sampled_for.append(sequence)


def build_sample_plan(chunks: list[Chunk]) -> SamplePlan:
    """A sequence that gets a token is given a placeholder for it, and its draft tokens go."""
    plan = SamplePlan()
    rows = 0
    for sequence, start, end in chunks:
        rows += end - start
        if sequence.finished:
            continue
        if sequence.request.pooling:
            _plan_pooling(plan, sequence, end, rows)
            continue
        if sequence.prompt_scores is not None:
            _plan_prompt_scores(plan, sequence, end, rows)
        if end < len(sequence.tokens):
            continue

        sequence.in_flight = len(plan.rows)
        plan.add(sequence, rows - 1 - len(sequence.drafts), sequence.sampling.row())
        if sequence.drafts:
            _plan_verification(plan, sequence)
        elif sequence.is_beam:
            _plan_beam(plan, sequence.request)
        sequence.tokens.append(0)
    return plan


def _plan_verification(plan: SamplePlan, sequence: Sequence) -> None:
    """Each draft token is verified by the sample before it, and has a sample of its own."""
    for draft in sequence.take_drafts():
        plan.drafts[len(plan.rows) - 1] = draft
        plan.add(sequence, plan.rows[-1] + 1, draft.state_after.row())


def _plan_beam(plan: SamplePlan, request: Request) -> None:
    """Of so many candidates, enough are no stop tokens to fill the next round."""
    plan.beams[len(plan.rows) - 1] = request.params.num_sequences + len(request.stop_tokens)
    plan.samples[-1].temperature = 0  # nobody reads the token, and this is the cheapest


def _plan_pooling(plan: SamplePlan, sequence: Sequence, end: int, end_row: int) -> None:
    count = end - sequence.first_needed
    if count > 0:
        plan.pooled_rows.extend(range(end_row - count, end_row))
        plan.pooled_for.append((sequence, count))


def _plan_prompt_scores(plan: SamplePlan, sequence: Sequence, end: int, end_row: int) -> None:
    """A prompt token is scored in the row of the token before it."""
    top = sequence.request.params.prompt_logprobs or 0
    for position in range(sequence.first_needed, min(end, len(sequence.tokens) - 1)):
        sample = SampleRow(forced=sequence.tokens[position + 1], logprobs=top)
        plan.add(sequence, end_row - (end - position), sample)
