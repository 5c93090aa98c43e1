"""From a grammar's text to a matcher: try it in a sandbox, compile it once, and cache it."""

import math
import threading
import weakref
from collections.abc import Collection
from functools import cached_property, partial
from typing import TYPE_CHECKING, Any

from cachetools import LRUCache, cachedmethod
from llguidance import LLTokenizer

from xllm.errors import RequestError
from xllm.frontend.text.grammar.catalogue import Catalogue
from xllm.frontend.text.grammar.lexer import MAX_TOTAL_BYTES, Ledger, Lexer
from xllm.frontend.text.grammar.matcher import Matcher, new_parser
from xllm.frontend.text.grammar.sandbox import Sandbox
from xllm.frontend.text.grammar.source import Grammar, check_length
from xllm.frontend.text.grammar.trial import Verdict
from xllm.frontend.text.json_schema.sets import SetGuard

if TYPE_CHECKING:  # the sandbox imports this package, and must start without Transformers
    from xllm.frontend.text.tokenizer import Tokenizer

MAX_COMPILE_SECONDS = 4.0

_QUICK_SECONDS = 0.2
_CACHE_BYTES = 64 * 2**20
_LEAST_CACHED_BYTES = 2 * 2**20  # which also bounds how many are cached
_CACHED_VERDICTS = 64
_CACHED_CATALOGUES = 4


class GrammarCompiler:
    """Compiles grammars for one tokenizer. Thread-safe, and may be slow."""

    def __init__(
        self, tokenizer: "Tokenizer", vocab_size: int, eos_tokens: Collection[int]
    ) -> None:
        self._own_tokenizer = tokenizer
        self._eos_tokens = sorted(eos_tokens)
        self._setup = partial(_setup, tokenizer, vocab_size, self._eos_tokens)

        # Two queues, so that an ordinary grammar never waits for a costly one.
        self._quick = Sandbox(self._setup, _QUICK_SECONDS, stays=True)
        self._patient = Sandbox(self._setup, MAX_COMPILE_SECONDS, stays=False)
        for sandbox in (self._quick, self._patient):
            weakref.finalize(self, sandbox.close)

        self._guard = threading.Condition()
        self._verdicts: LRUCache[Grammar, Verdict] = LRUCache(_CACHED_VERDICTS)
        self._matchers: LRUCache[Grammar, Matcher] = LRUCache(_CACHE_BYTES, _cached_bytes)
        self._catalogues: LRUCache[object, Catalogue] = LRUCache(_CACHED_CATALOGUES)
        self._ledger = Ledger()

    def compile(self, grammar: Grammar) -> Matcher:
        """The matcher in its first state. Requests share it, so it must be forked before use."""
        self._check_can_end(grammar.field)
        check_length(grammar.field, len(grammar.lark))
        return self._matcher(grammar)

    @cachedmethod(lambda self: self._catalogues, condition=lambda self: self._guard)
    def catalogue(self, items: tuple[str, ...]) -> Catalogue:
        """As `compile`, for the `choice` of a beam search."""
        self._check_can_end("choice")
        mask_size = 4 * math.ceil(self._tokenizer.vocab_size / 32)
        return Catalogue(map(self._spell, items), self._eos_tokens, mask_size)

    def forget(self, grammar: Grammar) -> None:
        """Drop a grammar from the cache. Its memory goes with the last request that uses it."""
        with self._guard:
            self._matchers.pop(grammar, None)

    def warm_up(self) -> None:
        """Build llguidance's tokenizer now, since that holds the GIL for up to a second."""
        _ = self._tokenizer

    def close(self) -> None:
        self._quick.close()
        self._patient.close()
        with self._guard:
            self._matchers.clear()
            self._catalogues.clear()
        self.__dict__.pop("_tokenizer", None)
        self.__dict__.pop("_set_guard", None)

    def _check_can_end(self, field: str) -> None:
        if not self._eos_tokens:
            raise RequestError(field, "needs an end-of-sequence token, and this model has none")

    def _spell(self, text: str) -> tuple[int, ...]:
        """Its usual tokens, unless one of them is special or they spell another text."""
        own = self._own_tokenizer
        tokens = self._tokenizer.tokenize_str(text)
        is_exact = b"".join(map(own.token_bytes, tokens)) == text.encode()
        if is_exact and own.special_tokens.isdisjoint(tokens):
            return tuple(tokens)
        return tuple(self._tokenizer.greedy_tokenize(text))

    @cached_property
    def _tokenizer(self) -> LLTokenizer:
        setup = self._setup()
        return LLTokenizer(setup["tokenizer"], setup["vocab_size"], setup["eos_tokens"] or None)

    @cached_property
    def _set_guard(self) -> SetGuard:
        return SetGuard(self._tokenizer, new_parser)

    @cachedmethod(
        lambda self: self._matchers, lambda _, key: key, condition=lambda self: self._guard
    )
    def _matcher(self, grammar: Grammar) -> Matcher:
        verdict = self._verdict(grammar)
        if verdict.problem:
            problem = " ".join(verdict.problem.split())
            raise RequestError(grammar.field, f"does not compile: {problem}")

        lexer = self._reserve(grammar.field, verdict.bytes)
        lexer.on_retired = partial(_forget, weakref.ref(self), grammar)
        lark = verdict.lark or grammar.lark
        parser = self._set_guard.wrap(new_parser(self._tokenizer, lark), lark)
        return Matcher(parser, grammar.field, lexer)

    @cachedmethod(lambda self: self._verdicts, lambda _, key: key, lock=lambda self: self._guard)
    def _verdict(self, grammar: Grammar) -> Verdict:
        verdict = self._quick.try_grammar(grammar)
        return self._patient.try_grammar(grammar) if verdict.timed_out else verdict

    def _reserve(self, field: str, size: int) -> Lexer:
        """Count a new grammar's memory until its last fork is gone. Cached ones make way for it."""
        with self._guard:
            while self._ledger.free_bytes < size:
                if not self._matchers:
                    limit = f"{MAX_TOTAL_BYTES // 2**20} MiB"
                    raise RequestError(field, f"the grammars in use fill {limit}; try again")
                self._matchers.popitem()
            return Lexer(self._ledger, size)


def _cached_bytes(matcher: Matcher) -> int:
    """One that is larger than the cache takes all of it, since many prompts may share it."""
    return min(max(matcher.lexer.bytes, _LEAST_CACHED_BYTES), _CACHE_BYTES)


def _forget(reference: "weakref.ref[GrammarCompiler]", grammar: Grammar) -> None:
    if compiler := reference():
        compiler.forget(grammar)


def _setup(tokenizer: "Tokenizer", vocab_size: int, eos_tokens: list[int]) -> dict[str, Any]:
    """What llguidance must know of a model, as JSON."""
    return {
        "tokenizer": tokenizer.serialized(),
        "vocab_size": max(vocab_size, tokenizer.size),
        "eos_tokens": eos_tokens,
    }
