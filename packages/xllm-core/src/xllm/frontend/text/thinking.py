"""The constraint on a reply that may start with reasoning."""

import copy
from collections.abc import Collection
from typing import NamedTuple

from xllm.engine.messages import Constraint


class Thought(NamedTuple):
    """The tokens around a model's reasoning, which no grammar applies to."""

    opener: int
    closer: int
    open: bool
    """Whether the prompt has opened it."""


class ThinkingConstraint:
    """A constraint that applies to the answer only. The model may reason first, but not end there."""

    def __init__(self, answer: Constraint, thought: Thought, eos_tokens: Collection[int]) -> None:
        self._answer = answer
        self._thought: Thought | None = thought
        self._eos = eos_tokens
        self._thinking = False
        self.mask = _with_bits(answer.mask, [thought.opener], True)
        if thought.open:
            self._start_thinking()

    def fork(self) -> "ThinkingConstraint":
        other = copy.copy(self)
        other._answer = self._answer.fork()
        return other

    def advance(self, token: int) -> None:
        if self._thought is None or not (self._thinking or token == self._thought.opener):
            self._thought = None
            self._answer.advance(token)
        elif self._thinking and token == self._thought.closer:
            self._thought = None
            self._thinking = False
        elif not self._thinking:
            self._start_thinking()
        if not self._thinking:
            self.mask = self._answer.mask

    def _start_thinking(self) -> None:
        self._thinking = True
        self.mask = _with_bits(b"\xff" * len(self.mask), self._eos, False)


def _with_bits(mask: bytes, tokens: Collection[int], allowed: bool) -> bytes:
    bits, chosen = int.from_bytes(mask, "little"), sum(1 << token for token in tokens)
    return (bits | chosen if allowed else bits & ~chosen).to_bytes(len(mask), "little")
