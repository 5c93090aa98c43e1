"""What the engine tells an executor, as plain data with no reference to a sequence."""

from typing import Any, NamedTuple, Protocol

import numpy as np
from attrs import Factory, define, evolve, frozen
from numpy.typing import NDArray

from xllm.backend import BatchLayout, SampleBatch
from xllm.backend.state_plan import STATE_PLAN
from xllm.engine.cache.tables import PageTables, StateTables
from xllm.engine.messages import Candidate, Score
from xllm.engine.speculation.confidence import EarlyStop


class NamedRows(NamedTuple):
    """Some rows of a named input of the model. Its other rows are zero."""

    rows: NDArray[np.intp]
    values: NDArray[Any]
    """`[len(rows), width]`."""


NO_ROWS = NamedRows(np.zeros(0, np.intp), np.zeros((0, 1), np.float32))
"""For a named input of any width, of which the host gives nothing."""


@frozen(eq=False)
class Step:
    """One forward pass: a flat batch with a row for each token."""

    tokens: NDArray[np.int32]
    positions: NDArray[np.int32]
    """For RoPE."""
    layouts: list[BatchLayout]
    """One for each cache group. They have the same `query_starts`."""
    carried: NDArray[np.int32]
    """`[2, count]`: rows whose token is still on the device, and its index in the latest sample."""
    named: dict[str, NamedRows] = Factory(dict)
    """Inputs that only some steps have, such as image features."""
    read_rows: NDArray[np.int32] | None = None
    """If many rows need only their keys and values: the others, whose hidden states may be read."""
    state_rows: NDArray[np.int32] | None = None
    """For a draft head, whose states stay on the device: each row's, in the step that made them."""

    def rehearsal(self) -> "Step":
        """A step of the same shape that touches no recurrent state, and so may run again."""
        if STATE_PLAN not in self.named:
            return self
        rows, plan = self.named[STATE_PLAN]
        return evolve(self, named=self.named | {STATE_PLAN: NamedRows(rows[:0], plan[:0])})


class BeamRows(NamedTuple):
    """Rows of a `Sampling` that are also asked for their likeliest tokens that are allowed."""

    indices: NDArray[np.int32]
    batch: SampleBatch
    """For these rows alone. Its `logprobs` are how many tokens each wants."""


class Sampling(NamedTuple):
    """Rows of a step whose logits are computed and sampled together."""

    rows: NDArray[np.int32]
    """In rising order."""
    batch: SampleBatch
    beams: tuple[BeamRows, ...] = ()


class Forward(NamedTuple):
    """The command to run a step."""

    step: Step


class Sample(NamedTuple):
    """The command to read from the latest step: tokens, and hidden states to pool."""

    samplings: list[Sampling]
    pooled_rows: list[int]


class DraftSequence(NamedTuple):
    """A sequence that a draft model continues."""

    tokens: NDArray[np.int32]
    """Its last tokens, as many as `pending` or more."""
    length: int
    pending: int
    """How many of the last tokens the draft model has yet to compute."""
    wanted: int
    """The most draft tokens to make."""
    stop_tokens: list[int]
    rope_shift: int
    """What to add to a token's position for RoPE. Images move it under M-RoPE."""
    adapter_slot: int = 0
    """Only for a quantized copy, which shares the model's adapters."""


class DraftTokens(NamedTuple):
    """What a `Draft` has made for one sequence."""

    tokens: list[int]
    margins: list[float]
    """As in `Results`."""


class Draft(NamedTuple):
    """The command to make draft tokens, in rounds of one forward pass and one sampling."""

    sequences: list[DraftSequence]
    """Those that want the most come first."""
    tables: list[PageTables]
    batch: SampleBatch
    """How to sample each sequence's first draft token."""
    rounds: int
    """At most."""
    synchronous: bool
    """Whether the device's ops are complete when they return, so that reading costs no wait."""
    states: StateTables | None = None
    """For the first round, if the draft model is recurrent."""
    early_stop: EarlyStop | None = None
    state_rows: NDArray[np.int32] | None = None
    """For a draft head: the row of its latest step that each sequence goes on from."""


class Build(NamedTuple):
    """The command to build the next matrix of a model that is still loading."""


class InstallAdapter(NamedTuple):
    """The command to read a LoRA adapter into a slot that no unfinished request has."""

    slot: int
    path: str


Command = Forward | Sample | Draft | Build | InstallAdapter


@define
class Results:
    """What a `Sample` or a `Draft` has produced."""

    tokens: list[int] = Factory(list)
    """For each sampled row. -1 where the logits have no finite maximum."""
    scores: list[Score | None] = Factory(list)
    candidates: dict[int, list[Candidate]] = Factory(dict)
    """For the rows of beams, by their index in `tokens`. The best come first."""
    margins: list[float] = Factory(list)
    """As in `Sampled`. Empty if the sampler gives none."""
    hidden: NDArray[np.float32] | None = None
    """Of the rows that are pooled."""
    drafts: list[DraftTokens] = Factory(list)
    """For each sequence of a `Draft`."""


class Executor(Protocol):
    """Runs commands on one model.

    They run in order, so a page may be given away while a step that reads it is queued.
    """

    def submit(self, command: Command, /) -> None:
        """On an asynchronous device this returns before the work is done."""

    def collect(self) -> Results:
        """Wait for the latest `Sample` or `Draft`, and not for a `Forward` submitted since."""
