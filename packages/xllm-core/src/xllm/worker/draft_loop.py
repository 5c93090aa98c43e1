"""The draft loop: a draft model's rounds of one forward pass and one sampling."""

from array import array

import numpy as np

from xllm.backend.graphs import DRAFT_STATES
from xllm.engine.commands import NO_ROWS, Draft, DraftSequence, DraftTokens, Sampling, Step
from xllm.engine.sampling import look_ahead
from xllm.engine.speculation.lookup import find_repeat
from xllm.engine.speculation.proposers import MAX_HINTS
from xllm.engine.step import adapter_inputs, state_inputs
from xllm.worker.runner import Runner

_LONG_REPEAT = 3  # after a shorter one, a second hint is too seldom right to pay for its row


class _Continuation:
    """One sequence's tokens as the loop extends them."""

    def __init__(self, sequence: DraftSequence) -> None:
        self.sequence = sequence
        self.tokens = array("i", sequence.tokens.tobytes())
        """Those given, then the draft tokens. One that has not been read yet is a placeholder."""
        self.pending = sequence.pending
        self.margins: list[float] = []
        """Of the draft tokens that have been read."""
        self.has_stopped = False

    @property
    def drafted(self) -> int:
        return len(self.tokens) - len(self.sequence.tokens)

    @property
    def is_done(self) -> bool:
        return self.has_stopped or self.drafted >= self.sequence.wanted

    def add_hints(self) -> None:
        """Append what prompt lookup expects next, for the draft model to verify."""
        room = self.sequence.wanted - self.drafted - 1
        repeat = find_repeat(self.tokens) if room > 0 else None
        if repeat:
            count = min(room, MAX_HINTS if repeat.length >= _LONG_REPEAT else 1)
            for index in range(repeat.end, repeat.end + count):
                self.tokens.append(self.tokens[index])
            self.pending += count

    def fill(self, indices: range, sampled: list[int], margins: list[float]) -> None:
        """Put a round's tokens in the places of its hints and its placeholder."""
        self.margins += margins
        for index, token in zip(indices, sampled, strict=True):
            is_wrong_hint = index != indices[-1] and token != self.tokens[index]
            self.tokens[index] = token
            if token < 0 or token in self.sequence.stop_tokens:
                self.has_stopped = True
            if is_wrong_hint:
                del self.tokens[index + 1 :]
                del self.margins[self.drafted :]
                return


class DraftLoop:
    """Runs one `Draft` command.

    A round takes its token from the round before on the device, and its noise is known beforehand,
    so the host waits only once, in `collect`. On a synchronous device each round is read at once,
    which lets the loop end at a stop token or in doubt, and a lone sequence skip rounds on hints.
    """

    def __init__(self, runner: Runner, command: Draft) -> None:
        self._runner = runner
        self._command = command
        self._states = command.states
        self._is_head = command.state_rows is not None
        self._state_rows = command.state_rows
        self._continuations = [_Continuation(sequence) for sequence in command.sequences]
        self._unread: list[tuple[_Continuation, range]] = []
        """The indices of tokens that have been sampled and not read, in the order of sampling."""

    def run(self) -> None:
        early_stop = self._command.early_stop
        active = list(self._continuations)
        for _ in range(self._command.rounds):
            self._round(active)
            if self._command.synchronous:
                self._read()

            # Only from the end, so that each keeps its index in the page tables and the batch.
            while active and active[-1].is_done:
                active.pop()
            if not active:
                break
            if early_stop and early_stop.applies([each.margins for each in active]):
                break

    def collect(self) -> list[DraftTokens]:
        """Each sequence's draft tokens. The engine has yet to check them against its grammar."""
        if self._unread:
            self._read()
        return [
            DraftTokens(each.tokens[len(each.sequence.tokens) :].tolist(), each.margins)
            for each in self._continuations
        ]

    def _round(self, active: list[_Continuation]) -> None:
        firsts = [len(each.tokens) for each in active]
        if self._command.synchronous and len(self._continuations) == 1 and not self._is_head:
            active[0].add_hints()  # a lone sequence leaves the device arithmetic to spare

        step = self._step(active)
        self._runner.forward(step)

        rows: list[int] = []
        owners: list[int] = []
        distances: list[int] = []
        end_rows = step.layouts[0].query_starts[1:].tolist()
        for owner, continuation in enumerate(active):
            continuation.tokens.append(0)
            continuation.pending = 1
            indices = range(firsts[owner], len(continuation.tokens))
            self._unread.append((continuation, indices))

            count = len(indices)
            rows += range(end_rows[owner] - count, end_rows[owner])
            owners += [owner] * count
            distances += range(continuation.drafted - count, continuation.drafted)

        batch = look_ahead(self._command.batch, owners, distances)
        self._runner.sample([Sampling(np.array(rows, np.int32), batch)], [])

    def _step(self, active: list[_Continuation]) -> Step:
        tokens = array("i")
        query_starts = [0]
        ends = []
        rope_shifts = []
        lag = 1 if self._is_head else 0  # a head's row has the token of the next position
        for continuation in active:
            tokens += continuation.tokens[-continuation.pending :]
            query_starts.append(len(tokens))
            ends.append(continuation.sequence.length + continuation.drafted - lag)
            rope_shifts += [continuation.sequence.rope_shift] * continuation.pending
        layouts = [group.layout(query_starts, ends) for group in self._command.tables]
        named = state_inputs(self._states, query_starts, ends)
        named |= adapter_inputs([each.sequence.adapter_slot for each in active], query_starts)
        self._states = self._states and self._states.afterwards()

        state_rows = self._state_rows
        if state_rows is not None:
            named[DRAFT_STATES] = NO_ROWS
            state_rows = state_rows[: len(active)]
            self._state_rows = np.arange(len(active), dtype=np.int32)

        # After a round that is unread, row `i` takes the token that it sampled for sequence `i`.
        carried_rows = list(range(len(active))) if self._unread else []
        return Step(
            tokens=np.maximum(np.frombuffer(tokens, np.int32), 0),
            positions=layouts[0].positions + np.array(rope_shifts, np.int32),
            layouts=layouts,
            carried=np.array([carried_rows, carried_rows], np.int32),
            named=named,
            state_rows=state_rows,
        )

    def _read(self) -> None:
        results = self._runner.collect()
        first = 0
        for continuation, indices in self._unread:
            own = slice(first, first + len(indices))
            continuation.fill(indices, results.tokens[own], results.margins[own])
            first = own.stop
        self._unread.clear()
