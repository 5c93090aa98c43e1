"""The state plan: which recurrent state each sequence of a step reads, and where it stores it.

A *slot* holds one sequence's state. It is *settled* up to some token, and has a *log* of the draft
tokens after that. The next step replays those that were accepted, so rolling back copies nothing.

A sequence's *run* in a step is its replayed tokens and then its rows. Slot 0 is none: it reads as
the state before the first token, and nothing that is stored there is kept. So a row of zeros, as in
padding, is a sequence of one token that touches no state.
"""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

STATE_PLAN = "state_plan"
"""The name of the plan in `StepInputs.named`. It is int32, with these columns for each row."""

EARLIER = 0
"""How many rows of its sequence come before it in the step."""
LATER = 1
"""How many come after it."""
SNAPSHOT = 2
"""The slot that gets a copy of the state after this row."""

# The others are the same in all rows of a sequence.
SOURCE = 3
"""The slot to start from. Several sequences may read one that none writes."""
REPLAYED = 4
"""How many leading tokens of the source's log start the run."""
TARGET = 5
"""The slot to store the result in, which may be the source."""
SETTLED = 6
"""How many tokens of the run the target's state covers. The others go to its log.

It is at least `REPLAYED`, or else it is 0 and the target is the source.
"""
REPLAY_SNAPSHOT = 7
"""The slot that gets a copy of the state after some of the replayed tokens."""
REPLAY_SNAPSHOT_AFTER = 8
"""After how many."""
COLUMNS = 9


class Run(NamedTuple):
    """One sequence's part of a step."""

    rows: int
    source: int
    replayed: int
    target: int
    settled: int


class Snapshot(NamedTuple):
    """A copy of a state that a step makes on its way."""

    run: int
    """The index of the sequence."""
    after: int
    """So many tokens of its run, and no more than are settled."""
    slot: int


def state_plan(runs: Sequence[Run], snapshots: Iterable[Snapshot] = ()) -> NDArray[np.int32]:
    """The plan of a step. A run may have one snapshot among its replayed tokens."""
    columns = np.array(runs, np.int32)
    counts = columns[:, 0]
    ends = counts.cumsum()

    plan = np.zeros((ends[-1], COLUMNS), np.int32)
    plan[:, LATER] = ends.repeat(counts) - np.arange(1, len(plan) + 1)
    plan[:, EARLIER] = counts.repeat(counts) - 1 - plan[:, LATER]
    plan[:, SOURCE : SETTLED + 1] = columns[:, 1:].repeat(counts, axis=0)

    for index, after, slot in snapshots:
        run = runs[index]
        rows = plan[ends[index] - run.rows : ends[index]]
        if after > run.replayed:
            rows[after - run.replayed - 1, SNAPSHOT] = slot
        else:
            rows[:, REPLAY_SNAPSHOT] = slot
            rows[:, REPLAY_SNAPSHOT_AFTER] = after
    return plan


def stateless_plan(counts: Iterable[int]) -> NDArray[np.int32]:
    """For a made-up step: sequences with so many rows, which start afresh and store nothing."""
    return state_plan([Run(rows, source=0, replayed=0, target=0, settled=rows) for rows in counts])
