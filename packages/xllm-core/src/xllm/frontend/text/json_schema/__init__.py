"""JSON schemas as rules of llguidance's Lark grammars, whose every output is valid.

`keywords` reads a schema into unions of `shapes`, which `algebra` combines. `writer` turns those
into `rules` and `lexemes`. What no grammar can say, that items differ, is left to `sets`.
Writing a rule is plain Python within a budget: it never calls llguidance, and never backtracks.
"""

import json
from collections.abc import Mapping
from typing import Any

from xllm.frontend.text.json_schema.document import pointed_at
from xllm.frontend.text.json_schema.keywords import Reader
from xllm.frontend.text.json_schema.limits import Budget, SchemaError
from xllm.frontend.text.json_schema.writer import Writer

__all__ = ["SchemaError", "json_rule", "pointed_at"]


def json_rule(schema: Mapping[str, Any] | str) -> str:
    """The body of a Lark rule for the values of a schema. Raises `SchemaError`."""
    budget = Budget()
    try:
        parsed = json.loads(schema) if isinstance(schema, str) else schema
        if not isinstance(parsed, Mapping):
            raise SchemaError("#", "must be an object")
        return Writer(Reader(parsed, budget), budget).write()
    except json.JSONDecodeError as error:
        raise SchemaError("#", f"is not JSON: {error}") from None
    except RecursionError:
        raise SchemaError(str(budget.place), "is nested too deeply") from None
