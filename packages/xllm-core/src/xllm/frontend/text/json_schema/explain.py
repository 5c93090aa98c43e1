"""The path in a schema of what only llguidance can refuse: a string too intricate for its lexer."""

import json
import re
from collections.abc import Callable

from xllm.frontend.text.json_schema.lexemes import ORIGIN

_ORIGINS = re.compile(f"^{ORIGIN} (T[0-9]+) (.*)$", re.MULTILINE)
_TERMINALS = re.compile("^T[0-9]+: .*$", re.MULTILINE)


def explain(lark: str, compiles: Callable[[str], bool]) -> str | None:
    """Why a grammar made with `json_rule` does not compile, if one string is the cause."""
    for schema in lark.split("%lark {\n")[1:]:
        terminals = "\n".join(_TERMINALS.findall(schema))
        for name, path in _ORIGINS.findall(schema):
            if not compiles(f"start: {name}\n{terminals}"):
                return (
                    f"{json.loads(path)}: its pattern, format and length are too complex together"
                )
    return None
