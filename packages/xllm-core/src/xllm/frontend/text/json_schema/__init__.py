"""JSON schemas as rules of llguidance's Lark grammars."""

import json
from collections.abc import Mapping
from typing import Any

# Free whitespace lets a model write blanks until its tokens run out.
_LAYOUT = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}


def json_rule(schema: Mapping[str, Any] | str) -> str:
    parsed = json.loads(schema) if isinstance(schema, str) else schema
    return "%json " + json.dumps({**parsed, "x-guidance": _LAYOUT}, allow_nan=False)
