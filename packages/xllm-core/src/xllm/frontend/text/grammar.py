"""Structured output, through llguidance."""

import copy
import json
from collections.abc import Collection
from functools import cached_property
from typing import NamedTuple

from llguidance import LLMatcher, LLParserLimits, LLTokenizer, grammar_from, regex_to_lark

from xllm.errors import GenerationError, RequestError, describe
from xllm.frontend.text.json_schema import json_rule
from xllm.frontend.text.tokenizer import Tokenizer
from xllm.params import GRAMMARS, SamplingParams

MAX_GRAMMAR_LENGTH = 1_000_000


class Grammar(NamedTuple):
    field: str
    """Which part of the request to blame if it does not compile."""
    lark: str


def requested_grammar(params: SamplingParams) -> Grammar | None:
    field = next((name for name in GRAMMARS if getattr(params, name) is not None), None)
    if field is None:
        return None
    try:
        if params.json_schema is not None:
            return Grammar(field, f"start: {json_rule(params.json_schema)}")
        if params.choice is not None:
            return Grammar(
                field, "start: " + " | ".join(json.dumps(text) for text in params.choice)
            )
        if params.regex is not None:
            return Grammar(
                field, f"start: /{regex_to_lark(params.regex, 'd')}/"
            )  # with \d as 0 to 9 only
        return Grammar(field, grammar_from("grammar", str(params.grammar)))
    except (TypeError, ValueError, RecursionError) as error:
        raise RequestError(field, f"does not compile: {describe(error)}") from error


class GrammarCompiler:
    """Making one holds the GIL for up to a second. Compiling releases it."""

    def __init__(self, tokenizer: Tokenizer, vocab_size: int, eos_tokens: Collection[int]) -> None:
        self._eos = sorted(eos_tokens)
        self._source, self._vocab_size = tokenizer, max(vocab_size, tokenizer.size)

    @cached_property
    def _tokenizer(self) -> LLTokenizer:
        return LLTokenizer(self._source.serialized(), self._vocab_size, self._eos or None)

    def warm_up(self) -> None:
        """Do now what the first grammar would have to wait for."""
        _ = self._tokenizer

    def close(self) -> None:
        """Free what the compiler holds."""
        self.__dict__.pop("_tokenizer", None)

    def compile(self, grammar: Grammar) -> "Matcher":
        if not self._eos:
            raise RequestError(
                grammar.field, "needs an end-of-sequence token, and this model has none"
            )
        if len(grammar.lark) > MAX_GRAMMAR_LENGTH:
            raise RequestError(
                grammar.field,
                f"has {len(grammar.lark)} characters; the limit is {MAX_GRAMMAR_LENGTH}",
            )
        try:
            limits = LLParserLimits(verbose_errors=False)
            return Matcher(LLMatcher(self._tokenizer, grammar.lark, log_level=0, limits=limits))
        except (GenerationError, UnicodeError) as error:
            raise RequestError(
                grammar.field, f"does not compile: {describe(error)[:500]}"
            ) from error


class Matcher:
    """A compiled grammar in some state: the engine's `Constraint`."""

    def __init__(self, matcher: LLMatcher) -> None:
        self._matcher = matcher
        self.mask = self._compute_mask()

    def fork(self) -> "Matcher":
        other = copy.copy(self)
        other._matcher = self._matcher.deep_copy()
        return other

    def advance(self, token: int) -> None:
        self._matcher.consume_token(token)
        self.mask = self._compute_mask()

    def _compute_mask(self) -> bytes:
        mask = self._matcher.compute_bitmask()
        if self._matcher.is_error():
            raise GenerationError(f"grammar error: {' '.join(self._matcher.get_error().split())}")
        return mask
