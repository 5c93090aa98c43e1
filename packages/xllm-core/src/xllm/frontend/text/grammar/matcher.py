"""A compiled grammar, and its state in one sequence."""

import copy
import time

from attrs import define
from llguidance import LLMatcher, LLParserLimits, LLTokenizer

from xllm.errors import GenerationError

MAX_MASK_SECONDS = 0.4
"""CPU time for one token's mask, during which the engine serves nobody."""

_PARSER_LIMITS = LLParserLimits(
    max_items_in_row=50_000,  # an object needs about four for each optional property
    max_lexer_states=100_000,
    verbose_errors=False,  # or they would quote the output
)


def new_parser(tokenizer: LLTokenizer, lark: str) -> LLMatcher:
    """Compile a grammar, without the GIL. One that is invalid gives a parser in an error state."""
    return LLMatcher(tokenizer, lark, log_level=0, limits=_PARSER_LIMITS)


def parser_error(parser: LLMatcher) -> str:
    return parser.get_error().replace("<non-verbose/>", "").strip()


@define(eq=False)
class Lexer:
    """What is known of the lexer that all forks of a matcher share, and that grows as they use it."""

    bytes: int
    """Its size after the trial."""
    mask_seconds: float = 0.0
    failed: bool = False


class Matcher:
    """A compiled grammar in some state: the engine's `Constraint`."""

    def __init__(self, parser: LLMatcher, field: str, lexer: Lexer) -> None:
        self.lexer = lexer
        self._parser = parser
        self._field = field
        self.mask = parser.compute_bitmask()

    def fork(self) -> "Matcher":
        other = copy.copy(self)
        other._parser = self._parser.deep_copy()
        return other

    def advance(self, token: int) -> None:
        started = time.thread_time()
        self._parser.consume_token(token)
        self.mask = self._parser.compute_bitmask()
        seconds = time.thread_time() - started
        self.lexer.mask_seconds += seconds

        if self._parser.is_error():
            self.lexer.failed = True
            reason = " ".join(parser_error(self._parser).split())
            raise GenerationError(f"the grammar cannot go on: {reason}", self._field)
        if seconds > MAX_MASK_SECONDS:
            reason = f"one token took more than the limit of {MAX_MASK_SECONDS} s"
            raise GenerationError(f"the grammar is too ambiguous: {reason}", self._field)
