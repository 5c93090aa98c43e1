"""Structured output, through llguidance."""

import copy
import json
from collections.abc import Collection, Mapping, Sequence
from typing import Any, NamedTuple

from llguidance import LLMatcher, LLParserLimits, LLTokenizer, grammar_from, regex_to_lark

from xllm.errors import GenerationError, RequestError, describe
from xllm.frontend.text.tokenizer import Tokenizer
from xllm.params import GRAMMARS, SamplingParams

MAX_GRAMMAR_LENGTH = 1_000_000

# Free whitespace lets a model write blanks until its tokens run out.
_LAYOUT = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}


class Grammar(NamedTuple):
    field: str
    """Which part of the request to blame if it does not compile."""
    lark: str


class Thought(NamedTuple):
    """The tokens around a model's reasoning, which no grammar applies to."""

    opener: int
    closer: int
    open: bool
    """Whether the prompt has opened it."""


def requested_grammar(params: SamplingParams) -> Grammar | None:
    field = next((name for name in GRAMMARS if getattr(params, name) is not None), None)
    if field is None:
        return None
    try:
        if params.json_schema is not None:
            return Grammar(field, f"start: {_json_rule(params.json_schema)}")
        if params.choice is not None:
            return Grammar(field, "start: " + " | ".join(json.dumps(text) for text in params.choice))
        if params.regex is not None:
            return Grammar(field, f"start: /{regex_to_lark(params.regex, 'd')}/")  # with \d as 0 to 9 only
        return Grammar(field, grammar_from("grammar", str(params.grammar)))
    except (TypeError, ValueError, RecursionError) as error:
        raise RequestError(field, f"does not compile: {describe(error)}") from error


def tool_grammar(
    functions: Sequence[Mapping[str, Any]], several: bool, answer: Mapping[str, Any] | str | None
) -> Grammar:
    """Calls as bare JSON objects, one to a line; or else, if there is one, an answer with this schema."""
    rules = [
        "start: call" + (' ("\\n" call)*' if several else "") + (" | answer" if answer is not None else ""),
        "call: " + " | ".join(f"call_{i}" for i in range(len(functions))),
    ]
    try:
        for i, function in enumerate(functions):
            # Cut where JSON's lexemes end: the lexer takes the longest, which would rule the answer out.
            pieces = ["{", '"name"', ": ", json.dumps(function["name"]), ", ", '"arguments"', ": "]
            head = " ".join(map(json.dumps, pieces))
            rules += [f'call_{i}: {head} arguments_{i} "}}"', f"arguments_{i}: {_json_rule(_arguments(function))}"]
        if answer is not None:
            rules.append(f"answer: {_json_rule(answer)}")
    except (TypeError, ValueError) as error:
        raise RequestError("tools", f"does not compile: {describe(error)}") from error
    return Grammar("tools", "\n".join(rules))


def _arguments(function: Mapping[str, Any]) -> Mapping[str, Any]:
    """The schema of the arguments. Where it simply lists them, the model may not invent more."""
    schema = {"type": "object", **(function.get("parameters") or {"properties": {}})}
    plain = not schema.keys() & {"allOf", "anyOf", "oneOf", "$ref"} and "properties" in schema
    if plain and set(schema.get("required") or ()) <= set(schema["properties"]):
        schema.setdefault("additionalProperties", False)
    return schema


def _json_rule(schema: Mapping[str, Any] | str) -> str:
    parsed = json.loads(schema) if isinstance(schema, str) else schema
    return "%json " + json.dumps({**parsed, "x-guidance": _LAYOUT}, allow_nan=False)


class GrammarCompiler:
    """Making one holds the GIL for up to a second. Compiling releases it."""

    def __init__(self, tokenizer: Tokenizer, vocab_size: int, eos_tokens: Collection[int]) -> None:
        self._eos = sorted(eos_tokens)
        self._tokenizer = LLTokenizer(tokenizer.serialized(), max(vocab_size, tokenizer.size), self._eos or None)

    def compile(self, grammar: Grammar, thought: Thought | None = None) -> "Matcher":
        if not self._eos:
            raise RequestError(grammar.field, "needs an end-of-sequence token, and this model has none")
        if len(grammar.lark) > MAX_GRAMMAR_LENGTH:
            raise RequestError(grammar.field, f"has {len(grammar.lark)} characters; the limit is {MAX_GRAMMAR_LENGTH}")
        try:
            limits = LLParserLimits(verbose_errors=False)
            return Matcher(LLMatcher(self._tokenizer, grammar.lark, log_level=0, limits=limits), thought, self._eos)
        except (GenerationError, UnicodeError) as error:
            raise RequestError(grammar.field, f"does not compile: {describe(error)[:500]}") from error


class Matcher:
    """The engine's `Constraint`. The model may reason first, but not end there."""

    def __init__(self, matcher: LLMatcher, thought: Thought | None, eos_tokens: Collection[int]) -> None:
        self._matcher, self._thought, self._eos = matcher, thought, eos_tokens
        self._thinking = False
        self.mask = self._grammar_mask()
        if thought and thought.open:
            self._start_thinking()
        elif thought:
            self.mask = _with_bits(self.mask, [thought.opener], True)

    def fork(self) -> "Matcher":
        other = copy.copy(self)
        other._matcher = self._matcher.deep_copy()
        return other

    def advance(self, token: int) -> None:
        if self._thought is None or not (self._thinking or token == self._thought.opener):
            self._thought = None
            self._matcher.consume_token(token)
        elif self._thinking and token == self._thought.closer:
            self._thought, self._thinking = None, False
        elif not self._thinking:
            self._start_thinking()
        if not self._thinking:
            self.mask = self._grammar_mask()

    def _start_thinking(self) -> None:
        self._thinking, self.mask = True, _with_bits(b"\xff" * len(self.mask), self._eos, False)

    def _grammar_mask(self) -> bytes:
        mask = self._matcher.compute_bitmask()
        if self._matcher.is_error():
            raise GenerationError(f"grammar error: {' '.join(self._matcher.get_error().split())}")
        return mask


def _with_bits(mask: bytes, tokens: Collection[int], allowed: bool) -> bytes:
    bits, chosen = int.from_bytes(mask, "little"), sum(1 << token for token in tokens)
    return (bits | chosen if allowed else bits & ~chosen).to_bytes(len(mask), "little")
