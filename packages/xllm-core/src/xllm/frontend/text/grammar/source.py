"""The text of the grammar that a request asks for."""

import json
import weakref
from typing import NamedTuple

from llguidance import regex_to_lark

from xllm.errors import RequestError, describe
from xllm.frontend.text.json_schema import SchemaError, json_rule
from xllm.params import GRAMMARS, SamplingParams

MAX_GRAMMAR_LENGTH = 1_000_000
"""In characters."""


class Grammar(NamedTuple):
    """A grammar that is not compiled yet."""

    field: str
    """Which part of the request to blame if it does not compile."""
    lark: str
    may_be_gbnf: bool = False
    """Whether the text is a user's own, which may have to be converted to Lark."""


_by_params_id: dict[int, Grammar] = {}


def requested_grammar(params: SamplingParams) -> Grammar | None:
    """The grammar of these parameters, written once however many prompts share them."""
    field = next((name for name in GRAMMARS if getattr(params, name) is not None), None)
    if field is None:
        return None

    key = id(params)
    if key not in _by_params_id:
        _by_params_id[key] = _write(field, params)
        weakref.finalize(params, _by_params_id.pop, key, None)
    return _by_params_id[key]


def check_length(field: str, length: int) -> None:
    if length > MAX_GRAMMAR_LENGTH:
        raise RequestError(field, f"has {length} characters; the limit is {MAX_GRAMMAR_LENGTH}")


def _write(field: str, params: SamplingParams) -> Grammar:
    if params.choice is not None:
        check_length(field, sum(map(len, params.choice)) + len(params.choice))
        # As one terminal: the lexer takes any number of alternatives, and the parser does not.
        alternatives = " | ".join(map(json.dumps, params.choice))
        return Grammar(field, f"start: CHOICE\nCHOICE: {alternatives}")

    given = getattr(params, field)
    if isinstance(given, str):
        check_length(field, len(given))
    if field == "grammar":
        return Grammar(field, given, may_be_gbnf=True)

    try:
        if field == "regex":
            return Grammar(field, f"start: /{regex_to_lark(given, 'd')}/")  # \d is 0 to 9 only
        return Grammar(field, f"start: {json_rule(given)}")
    except SchemaError as error:
        raise RequestError(field, f"cannot be enforced: {error}") from error
    except (TypeError, ValueError, RecursionError) as error:
        raise RequestError(field, f"does not compile: {describe(error)}") from error
