"""The proposer for a draft head: a multi-token prediction layer, or EAGLE-3."""

from array import array
from typing import NamedTuple
from weakref import WeakKeyDictionary

import numpy as np
from attrs import evolve, field, frozen

from xllm.backend.graphs import MROPE_POSITIONS, TARGET_STATES
from xllm.engine.commands import NO_ROWS, Draft, Forward, Step
from xllm.engine.scheduler import Chunk
from xllm.engine.sequence import Sequence
from xllm.engine.speculation.proposers import DraftModel
from xllm.engine.step import image_inputs


class _States(NamedTuple):
    """Where the head's latest step has left the states of one sequence."""

    first_row: int
    lengths: range
    """For each of its rows, the length of the sequence at which a draft goes on from that row."""


@frozen(kw_only=True)
class HeadProposer(DraftModel):
    """A draft model that reads the model's hidden states, each with the token that comes next.

    Those states last for one step only, so the head follows every step and stores its keys. They
    lie under the model's page numbers, and so are cached, shared and freed with the model's.
    """

    takes_images: bool
    _states: WeakKeyDictionary[Sequence, _States] = field(init=False, factory=WeakKeyDictionary)

    def follow(self, step: Step, chunks: list[Chunk], sampled_rows: list[int]) -> None:
        """Queue the head's step, once the model's has been queued with its sampling.

        A sampled row takes its token on the device. That is right for a rejected draft token too.
        """
        self._states.clear()
        tokens = array("i")
        with_images = []
        for sequence, start, end in chunks:
            first_row = len(tokens)
            self._states[sequence] = _States(first_row, range(start + 2, end + 2))
            known = sequence.tokens[start + 1 : end + 1]
            tokens += known
            tokens.extend([0] * (end - start - len(known)))
            if sequence.request.images:
                with_images.append((first_row, Chunk(sequence, start + 1, end + 1)))

        named = {TARGET_STATES: NO_ROWS}
        if self.takes_images:
            named |= image_inputs(with_images)
            if MROPE_POSITIONS in step.named:
                named[MROPE_POSITIONS] = step.named[MROPE_POSITIONS]

        own_step = Step(
            tokens=np.frombuffer(tokens, np.int32),
            positions=step.positions,
            layouts=[evolve(step.layouts[0], last_keys=None)],
            carried=np.array([sampled_rows, range(len(sampled_rows))], np.int32),
            named=named,
            state_rows=np.arange(len(tokens), dtype=np.int32),
        )
        self.executor.submit(Forward(own_step))

    def _can_draft_for(self, sequence: Sequence) -> bool:
        states = self._states.get(sequence)
        return states is not None and len(sequence.tokens) in states.lengths

    def _catch_up(self, sequence: Sequence, most: int) -> int:
        return 1

    def _command(
        self,
        sequences: list[Sequence],
        pending: dict[Sequence, int],
        wanted: dict[Sequence, int],
        rounds: int,
    ) -> Draft:
        rows = []
        for index, sequence in enumerate(sequences):
            length = len(sequence.tokens)
            first_row, lengths = self._states[sequence]
            rows.append(first_row + lengths.index(length))
            # A command of a single round may be followed by another.
            self._states[sequence] = _States(index, range(length + 1, length + 2))

        command = super()._command(sequences, pending, wanted, rounds)
        return command._replace(state_rows=np.array(rows, np.int32))
