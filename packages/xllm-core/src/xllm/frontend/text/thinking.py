"""The constraint on a reply that may start with reasoning: a budget, a grammar, or both."""

import copy
from collections.abc import Collection
from enum import Enum, auto

from xllm.backend import ceil_div
from xllm.engine.messages import Constraint
from xllm.errors import GenerationError, RequestError
from xllm.frontend.text.reasoning import ReasoningFormat
from xllm.frontend.text.stops import partial_start
from xllm.frontend.text.tokenizer import Tokenizer


class ThinkingTokens:
    """The tokens and masks with which one model's reasoning is opened and closed."""

    def __init__(
        self,
        form: ReasoningFormat,
        tokenizer: Tokenizer,
        vocab_size: int,
        eos_tokens: Collection[int],
    ) -> None:
        self.form = form
        self.text = tokenizer.token_text
        self._token_id = tokenizer.token_id
        self._mask_size = 4 * ceil_div(max(vocab_size, tokenizer.size), 32)

        self.opener = self._spell(form.opener)
        self._closer = self._spell(form.closer)
        first = self._closer[0]
        is_special = first in tokenizer.special_tokens
        self.decisive = self.text(first) if is_special else form.closer[:-1]
        """So much of the closer can be nothing else."""

        mask = bytearray(b"\xff" * self._mask_size)
        for token in eos_tokens:
            mask[token // 8] &= ~(1 << (token % 8))
        self.all_but_eos = bytes(mask)

    def closer(self, written: str) -> tuple[int, ...]:
        """The tokens that close the reasoning, when it ends with this much of the closer."""
        if len(self._closer) == 1:
            return self._closer
        return self._spell(self.form.closer.removeprefix(written))

    def allowing(self, token: int, others: bytes | None = None) -> bytes:
        """The mask of this token, and of those in another mask."""
        mask = bytearray(others or self._mask_size)
        mask[token // 8] |= 1 << (token % 8)
        return bytes(mask)

    def can_open_before(self, answer: Constraint) -> bool:
        """Whether the first token tells reasoning from an answer that follows this grammar."""
        return len(self.opener) == 1 or self.allowing(self.opener[0], answer.mask) != answer.mask

    def _spell(self, text: str) -> tuple[int, ...]:
        """The longest tokens that spell a text. Encoding it might put a space in front."""
        if not text:
            return ()
        for end in range(len(text), 0, -1):
            token = self._token_id(text[:end])
            if token is not None:
                return token, *self._spell(text[end:])
        raise RequestError("model", f"has no token for {text[0]!r}, which marks its reasoning")


class _Phase(Enum):
    START = auto()
    THINKING = auto()
    ANSWER = auto()


class ThinkingConstraint:
    """A constraint that closes the reasoning at its budget, and then holds the answer to a grammar.

    It follows the tokens' text, as `ReasoningParser` does, so a marker may be any number of tokens.
    """

    def __init__(
        self,
        tokens: ThinkingTokens,
        *,
        already_open: bool,
        budget: int | None,
        answer: Constraint | None,
    ) -> None:
        self._tokens = tokens
        self._budget = budget
        self._answer = answer
        self._phase = _Phase.START
        self._num_thinking_tokens = 0
        self._partial = ""
        """As much of the next marker as has been written."""
        self._forced: tuple[int, ...] = ()
        """The tokens that must come next."""
        if already_open:
            self._think("")

    @property
    def mask(self) -> bytes | None:
        if self._forced:
            return self._tokens.allowing(self._forced[0])
        if self._answer is None:
            return None
        if self._phase is _Phase.START:
            return self._tokens.allowing(self._tokens.opener[0], self._answer.mask)
        if self._phase is _Phase.THINKING:
            return self._tokens.all_but_eos  # the grammar promises an answer
        return self._answer.mask

    def fork(self) -> "ThinkingConstraint":
        other = copy.copy(self)
        if self._answer:
            other._answer = self._answer.fork()
        return other

    def advance(self, token: int) -> None:
        self._forced = self._forced[1:]
        if self._phase is _Phase.START:
            self._start(token)
        elif self._phase is _Phase.THINKING:
            self._num_thinking_tokens += 1
            self._think(self._partial + self._tokens.text(token))
        elif self._answer:
            self._answer.advance(token)

    def _start(self, token: int) -> None:
        if self._answer and not self._partial:
            if token != self._tokens.opener[0]:
                self._phase = _Phase.ANSWER
                self._answer.advance(token)
                return
            self._forced = self._tokens.opener[1:]

        opener = self._tokens.form.opener
        text = (self._partial + self._tokens.text(token)).lstrip()
        if text.startswith(opener):
            self._think(text.removeprefix(opener))
        elif opener.startswith(text):
            self._partial = text
        else:
            self._phase = _Phase.ANSWER

    def _think(self, text: str) -> None:
        """Take in the latest text of the reasoning."""
        closer = self._tokens.form.closer
        _, closed, beyond = text.partition(closer)
        if closed:
            if self._answer and beyond.strip():
                raise GenerationError("the token that ended the reasoning began the answer too")
            self._phase = _Phase.ANSWER
            self._forced = ()
            return

        self._phase = _Phase.THINKING
        self._partial = text[partial_start(text, closer) :]
        spent = self._budget is not None and self._num_thinking_tokens >= self._budget
        # Left free, the closer might run on into the answer, as `>{` does, or open another channel.
        nearly_closed = self._answer is not None and self._partial == self._tokens.decisive
        if (spent or nearly_closed) and not self._forced:
            self._forced = self._tokens.closer(self._partial)
