"""How each family of models writes a tool call."""

import re

from attrs import frozen

from xllm.errors import ConfigError

_JSON_HEAD = (
    r'\{\s*(?:"type"\s*:\s*"function"\s*,\s*)?'
    r'"name"\s*:\s*"([^"\\]{1,128})"\s*,\s*"(?:arguments|parameters)"\s*:\s*(?=\{)'
)
_JSON_CALL = '{{"name": "{name}", "arguments": {arguments}}}'


@frozen(kw_only=True)
class ToolFormat:
    openers: tuple[str, ...] = ()
    """What announces calls; templates show the first. Without any, they can only stand at the start of a reply."""
    markers: tuple[str, ...] = ()
    """The other strings that frame calls."""
    head: re.Pattern[str] = re.compile(_JSON_HEAD)
    """A call up to its arguments. The last group that matches is its name."""
    call: str
    """Writes one, for templates that cannot."""
    text_arguments: bool = False
    """Whether the family's templates take past arguments as JSON text, not as a mapping."""


def _deepseek(name: str) -> str:
    bar = "\N{FULLWIDTH VERTICAL LINE}"
    return f"<{bar}tool {name}{bar}>".replace(" ", "\N{LOWER ONE EIGHTH BLOCK}")


_CALLS, _CALLS_END, _CALL, _CALL_END, _SEP = map(
    _deepseek, ["calls begin", "calls end", "call begin", "call end", "sep"]
)

HERMES = ToolFormat(
    openers=("<tool_call>",),
    markers=("</tool_call>",),
    call=f"<tool_call>\n{_JSON_CALL}\n</tool_call>",
)
BARE = ToolFormat(markers=("<|python_tag|>",), call=_JSON_CALL)
"""Llama 3's, and what a grammar makes any model write."""
FORMATS = {
    "hermes": HERMES,
    "llama3": BARE,
    "mistral": ToolFormat(
        openers=("[TOOL_CALLS]",),
        markers=("[ARGS]", "[CALL_ID]"),
        head=re.compile(
            _JSON_HEAD + r"|\[TOOL_CALLS\]\s*([\w.-]{1,128})(?:\[CALL_ID\]\w+)?(?:\[ARGS\])?(?=\{)"
        ),
        call=f"[TOOL_CALLS][{_JSON_CALL}]",
    ),
    "deepseek": ToolFormat(
        openers=(_CALLS,),
        markers=(_CALLS_END, _CALL, _CALL_END, _SEP),
        head=re.compile(rf"{_CALL}(?:function{_SEP}([\w.-]+)\s*```json|([\w.-]+){_SEP})\s*(?=\{{)"),
        call=f"{_CALLS}{_CALL}function{_SEP}{{name}}\n```json\n{{arguments}}\n```{_CALL_END}{_CALLS_END}",
        text_arguments=True,
    ),
    "granite": ToolFormat(
        openers=("<|tool_call|>", "<tool_call>"), call=f"<|tool_call|>[{_JSON_CALL}]"
    ),
}
_ALIASES = {
    **dict.fromkeys(["qwen2", "qwen25", "qwen3"], "hermes"),
    **dict.fromkeys(["deepseekv3", "deepseek_v3", "deepseek_v31"], "deepseek"),
    "llama3_json": "llama3",
}


def tool_format(name: str, template: str) -> ToolFormat | None:
    """The named format, or for `auto` the one that the chat template shows, if any."""
    if name not in ("auto", ""):
        if _ALIASES.get(name, name) not in FORMATS:
            raise ConfigError(
                f"tool_call_parser must be auto or one of {', '.join(FORMATS)}, not {name!r}"
            )
        return FORMATS[_ALIASES.get(name, name)]
    if "<|start_header_id|>" in template and "ipython" in template:
        return BARE
    return next(
        (each for each in FORMATS.values() if each.openers and each.openers[0] in template), None
    )
