"""Recurrent state: each running sequence's slot, and the snapshots that give prefix hits.

A state cannot be cut back to a shorter prefix as a page table can. So a hit needs a snapshot at
its very end, and those are taken where later prompts are likely to branch off.
"""

from collections.abc import Collection
from typing import NamedTuple

import numpy as np
from attrs import Factory, define, field

from xllm.engine.cache.pages import PagePool
from xllm.engine.sequence import Sequence

_TOKENS_BEFORE_PROMPT_END = (8, 256, 2048, 16384)
"""The first is before a template's generation prompt, which the next turn may spell otherwise.

The others are for another question about the same text.
"""
_LEAST_PAGES_SAVED = 2  # for a snapshot at a branch, or a wait for one, to be worth it
_MOST_SPARE_SLOTS = 64  # that a growing pool takes for snapshots, which even short prompts leave


class StateMove(NamedTuple):
    """How a step carries one sequence's state on."""

    source: int
    position: int
    """The tokens that the source's state covers."""
    target: int
    settled: int
    """The tokens that the target's state is to cover."""
    snapshots: list[tuple[int, int]]
    """The position and the slot of each copy to make on the way."""


@define
class SequenceState:
    """Where one sequence's state is, once the steps built so far have run."""

    store: "StateStore"
    wanted: list[int]
    """The positions in its prompt that deserve a snapshot."""
    branch: int = 0
    """Another such position: where it parts from the prompts that came before it."""
    live: int = 0
    """Its own slot, from its admission on."""
    source: int = 0
    """The slot that its next step reads: none at first, a snapshot after a hit, then its own."""
    position: int = 0
    """The tokens that the source's state covers. Accepted draft tokens may follow in its log."""
    borrowed: int = 0
    """The snapshot that it holds until a step has read it."""
    unpublished: list[tuple[int, int]] = Factory(list)
    """The snapshots that its latest step takes, as in `StateMove`."""
    reply_snapshot: bytes | None = None
    """The hash of the latest snapshot in its reply, which the next one replaces."""

    @property
    def held(self) -> list[int]:
        slots = [self.live, self.borrowed, *(slot for _, slot in self.unpublished)]
        return [slot for slot in slots if slot]


@define(eq=False, kw_only=True)
class StateStore:
    """The slots of a recurrent model. Its pool's pages are slots, and its cached ones snapshots."""

    pool: PagePool
    page_size: int
    log_rows: int
    """The most draft tokens that a slot can log."""
    takes_snapshots: bool = True
    turn_ends: Collection[int] = ()
    """The tokens that end a message, and so a system prompt."""
    serves_draft_model: bool = False
    """Whether a draft model keeps states of its own, under the model's slot numbers."""

    _unsettled: list[Sequence] = field(init=False, factory=list)
    """Those with slots to give back once the step that is being built is under way."""
    _promised: set[tuple[int, bytes]] = field(init=False, factory=set)
    """The position and hash of each snapshot that the prompts of this step are heading for."""

    def begin(self, sequence: Sequence) -> None:
        wanted = self._likely_branches(sequence) if self.takes_snapshots else []
        sequence.state = SequenceState(self, wanted)

    def start_step(self) -> None:
        """Publish the last step's snapshots. Unlike a page, none can be read in its own step."""
        self._promised.clear()
        for sequence in self._unsettled:
            if sequence.state:
                self._settle(sequence, sequence.state)
        self._unsettled.clear()

    def last_snapshot(self, hashes: list[bytes], start: int, end: int) -> int:
        """The most pages, from `start` to `end`, after which there is a snapshot."""
        while end > start and not self.pool.is_cached(hashes[end - 1]):
            end -= 1
        return end

    def resume(self, state: SequenceState, hashes: list[bytes], hit: int, known: int) -> None:
        """Go on from the snapshot after `hit` pages. Other prompts have had `known` of them."""
        if known - hit >= _LEAST_PAGES_SAVED:
            state.branch = known * self.page_size
        if hit * self.page_size > state.position:
            earlier = state.borrowed
            state.borrowed = state.source = self.pool.share(hashes[hit - 1])
            state.position = hit * self.page_size
            self.pool.release([earlier] if earlier else [])

    def is_promised_more(self, sequence: Sequence) -> bool:
        """Whether a prompt of this step is heading for a snapshot that this one could start at."""
        least = sequence.computed + _LEAST_PAGES_SAVED * self.page_size
        return any(
            least <= position <= sequence.first_needed
            and self._hash_at(sequence, position) == digest
            for position, digest in self._promised
        )

    def limit(self, sequence: Sequence, state: SequenceState, count: int) -> int:
        """How many of so many prompt tokens or draft tokens it may add to this step."""
        if sequence.computed >= len(sequence.tokens):
            return min(count, self.log_rows)
        if self.is_promised_more(sequence):
            return 0
        for position in (*state.wanted, state.branch):
            if state.position < position <= sequence.committed:
                self._promised.add((position, self._hash_at(sequence, position)))
        return count

    def advance(self, sequence: Sequence, state: SequenceState, settled: int) -> StateMove:
        """The move up to so many tokens. The step that is built from it must run."""
        snapshots = []
        if self.takes_snapshots and settled // self.page_size > state.position // self.page_size:
            for position in self._snapshot_positions(sequence, state, settled):
                if self._has_free_slot():
                    snapshots.append((position, self.pool.allocate()))
        if snapshots or state.borrowed:
            state.unpublished += snapshots
            self._unsettled.append(sequence)

        move = StateMove(state.source, state.position, state.live, settled, snapshots)
        state.source = state.live
        state.position = settled
        return move

    def free(self, sequence: Sequence, state: SequenceState) -> None:
        self._settle(sequence, state)
        self.pool.release([state.live] if state.live else [])
        sequence.state = None

    def _likely_branches(self, sequence: Sequence) -> list[int]:
        size = self.page_size
        length = len(sequence.request.prompt)
        positions = [length - distance for distance in _TOKENS_BEFORE_PROMPT_END]

        after_first_page = np.frombuffer(sequence.tokens[size:length], np.int32)
        turn_ends = np.flatnonzero(np.isin(after_first_page, list(self.turn_ends)))
        if len(turn_ends):
            positions.append(size + int(turn_ends[0]) + 1)
        return [position // size * size for position in positions if position >= size]

    def _snapshot_positions(self, sequence: Sequence, state: SequenceState, end: int) -> list[int]:
        """Those up to `end` that have no snapshot. In a reply it is the end of the latest page."""
        if state.position >= len(sequence.request.prompt):
            return [end // self.page_size * self.page_size]
        return [
            position
            for position in sorted({*state.wanted, state.branch})
            if state.position < position <= end
            and not self.pool.is_cached(self._hash_at(sequence, position))
        ]

    def _has_free_slot(self) -> bool:
        if self.pool.free < _MOST_SPARE_SLOTS and self.pool.should_grow(1):
            self.pool.grow(1, unwritten=0)
        return self.pool.free > 0

    def _settle(self, sequence: Sequence, state: SequenceState) -> None:
        slots = [state.borrowed] if state.borrowed else []
        state.borrowed = 0
        self.pool.release(slots)

        for position, slot in state.unpublished:
            if position <= sequence.committed:
                self._publish(sequence, state, position, slot)
            self.pool.release([slot])
        state.unpublished.clear()

    def _publish(self, sequence: Sequence, state: SequenceState, position: int, slot: int) -> None:
        digest = self._hash_at(sequence, position)
        self.pool.publish(slot, digest)
        if position > len(sequence.request.prompt):
            if state.reply_snapshot:
                self.pool.forget(state.reply_snapshot)
            state.reply_snapshot = digest

    def _hash_at(self, sequence: Sequence, position: int) -> bytes:
        pages = position // self.page_size
        return sequence.page_hashes(pages, self.page_size)[pages - 1]
