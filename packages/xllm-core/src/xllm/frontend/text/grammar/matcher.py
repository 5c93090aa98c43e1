"""A compiled grammar, and its state in one sequence."""

import copy
import time

from llguidance import LLMatcher, LLParserLimits, LLTokenizer

from xllm.errors import GenerationError
from xllm.frontend.text.grammar.lexer import Lexer, MaskCost, touched_bytes
from xllm.frontend.text.json_schema.sets import GuardedParser

MAX_MASK_SECONDS = 0.4
"""CPU time for one token's mask, during which the engine serves nobody."""

_PARSER_LIMITS = LLParserLimits(
    max_items_in_row=50_000,  # an object needs about four for each optional property
    verbose_errors=False,  # or they would quote the output
)


def new_parser(tokenizer: LLTokenizer, lark: str) -> LLMatcher:
    """Compile a grammar, without the GIL. One that is invalid gives a parser in an error state."""
    return LLMatcher(tokenizer, lark, log_level=0, limits=_PARSER_LIMITS)


def parser_error(parser: LLMatcher | GuardedParser) -> str:
    return parser.get_error().replace("<non-verbose/>", "").strip()


class Matcher:
    """A compiled grammar in some state: the engine's `Constraint`."""

    def __init__(self, parser: LLMatcher | GuardedParser, field: str, lexer: Lexer) -> None:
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
        touched = touched_bytes()
        self._parser.consume_token(token)
        self.mask = self._parser.compute_bitmask()
        cost = MaskCost(time.thread_time() - started, touched_bytes() - touched)

        if problem := self._problem(cost):
            self.lexer.retire()
            raise GenerationError(f"the grammar cannot go on: {problem}", self._field)

    def _problem(self, cost: MaskCost) -> str | None:
        if self._parser.is_error():
            return " ".join(parser_error(self._parser).split())
        if cost.seconds > MAX_MASK_SECONDS:
            return f"it is too ambiguous: a token took more than {MAX_MASK_SECONDS} s"
        if not self.lexer.charge(cost):
            return "it has outgrown the memory that the grammars in use may take"
        return None
