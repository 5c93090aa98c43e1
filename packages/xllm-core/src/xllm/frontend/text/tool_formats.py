"""How each family of models frames its tool calls, and how its chat template shows that."""

import json
import re
from collections.abc import Callable
from functools import partial

from attrs import evolve, frozen

from xllm.console import log
from xllm.errors import ConfigError
from xllm.frontend.text import harmony, tool_syntax
from xllm.frontend.text.escaping import unmark
from xllm.frontend.text.literals import GEMMA_QUOTE
from xllm.frontend.text.tool_syntax import (
    DEEPSEEK_BEGIN,
    DEEPSEEK_END,
    DEEPSEEK_SEPARATOR,
    DSML,
    KIMI_BEGIN,
    KIMI_END,
    KIMI_SEPARATOR,
    CallReader,
    deepseek_marker,
)

_JSON_CALL = '{{"name": "{name}", "arguments": {arguments}}}'
_NAME_KEY = r'"name\\?"\s*:'  # in a Jinja string, the quotes may be escaped
_DEEPSEEK_OPENER = deepseek_marker("calls begin")
_DEEPSEEK_CLOSER = deepseek_marker("calls end")


@frozen(kw_only=True)
class ToolFormat:
    """One family's way to write tool calls."""

    openers: tuple[str, ...] = ()
    """What announces one or more calls."""
    closers: tuple[str, ...] = ()
    """What may follow the last of them."""
    inner_markers: tuple[str, ...] = ()
    """The special tokens within a call."""
    bare: bool = False
    """Whether a reply may start with JSON calls that nothing announces."""
    read_call: CallReader = tool_syntax.read_json_call
    call: str
    """A format string that writes a call which `read_call` reads, for templates that cannot."""
    spell_arguments: Callable[[str], str] = str
    """From the arguments as JSON to what `call` holds."""
    call_id: str | None = None
    """A format string for the ids of past calls, if the model expects its own kind."""
    signs: tuple[str, ...] = ()
    """Regular expressions that are all found in the family's chat templates."""

    @property
    def markers(self) -> tuple[str, ...]:
        """Every string of the format that may be a special token."""
        return self.openers + self.closers + self.inner_markers

    def write(self, name: str, arguments: str) -> str:
        """A call, given its arguments as JSON."""
        return self.call.format(name=name, arguments=self.spell_arguments(arguments))


def to_json(value: object) -> str:
    return json.dumps(value, ensure_ascii=False)


def _as_keywords(arguments: str) -> str:
    """Python's keyword arguments. What is no JSON object stays as it is, less its braces."""
    try:
        members = json.loads(arguments).items()
    except (ValueError, RecursionError, AttributeError):
        return arguments.strip("{}")

    keywords = []
    for key, value in members:
        is_word = re.fullmatch(r"\w+", unmark(key))
        keywords.append(f"{key if is_word else to_json(key)}={to_json(value)}")
    return ", ".join(keywords)


HERMES = ToolFormat(
    openers=("<tool_call>",),
    closers=("</tool_call>",),
    call=f"<tool_call>\n{_JSON_CALL}\n</tool_call>",
    signs=(f"(?s)<tool_call>.{{0,200}}{_NAME_KEY}",),
)
BARE = ToolFormat(bare=True, call=_JSON_CALL)
"""What a grammar makes any model write."""
_PYTHON = ToolFormat(
    read_call=tool_syntax.read_python_call,
    call="[{name}({arguments})]",
    spell_arguments=_as_keywords,
)

FORMATS = {  # for `auto`, the first whose signs are found
    "qwen3_coder": evolve(
        HERMES,
        openers=("<tool_call>", "<function="),  # the model often leaves the first out
        read_call=tool_syntax.read_qwen3_coder_call,
        signs=("<tool_call>", "<function=", "<parameter="),
    ),
    "glm45": evolve(
        HERMES,
        inner_markers=("<arg_key>", "</arg_key>", "<arg_value>", "</arg_value>"),
        read_call=tool_syntax.read_glm_call,
        signs=("<tool_call>", "<arg_key>"),
    ),
    "llama3": evolve(
        BARE,
        openers=("<|python_tag|>",),
        signs=(re.escape("<|start_header_id|>"), "ipython", _NAME_KEY),
    ),
    "hermes": HERMES,
    "mistral": ToolFormat(
        openers=("[TOOL_CALLS]",),
        inner_markers=("[ARGS]", "[CALL_ID]"),
        read_call=tool_syntax.read_mistral_call,
        call=f"[TOOL_CALLS][{_JSON_CALL}]",
        signs=(re.escape("[TOOL_CALLS]"),),
    ),
    "deepseek": ToolFormat(
        openers=(_DEEPSEEK_OPENER,),
        closers=(_DEEPSEEK_CLOSER,),
        inner_markers=(DEEPSEEK_BEGIN, DEEPSEEK_SEPARATOR, DEEPSEEK_END),
        read_call=tool_syntax.read_deepseek_call,
        call=(
            f"{_DEEPSEEK_OPENER}{DEEPSEEK_BEGIN}function{DEEPSEEK_SEPARATOR}{{name}}\n"
            f"```json\n{{arguments}}\n```{DEEPSEEK_END}{_DEEPSEEK_CLOSER}"
        ),
        signs=(_DEEPSEEK_OPENER,),
    ),
    "phi4_mini_json": ToolFormat(
        openers=("<|tool_call|>", "functools"),
        closers=("<|/tool_call|>",),
        call=f"<|tool_call|>[{_JSON_CALL}]<|/tool_call|>",
        signs=(re.escape("<|/tool|>"),),
    ),
    "granite": ToolFormat(
        openers=("<|tool_call|>", "<tool_call>"),
        closers=("</tool_call>",),
        call=f"<|tool_call|>[{_JSON_CALL}]",
        signs=(re.escape("<|tool_call|>"),),
    ),
    "harmony": ToolFormat(
        openers=(harmony.CALL_OPENER,),
        inner_markers=(harmony.CHANNEL, harmony.MESSAGE),
        read_call=tool_syntax.read_harmony_call,
        call=f"{harmony.CALL_OPENER}functions.{{name}}{harmony.MESSAGE}{{arguments}}",
        signs=(re.escape(f"{harmony.CHANNEL}commentary"),),
    ),
    "gemma4": ToolFormat(
        openers=("<|tool_call>",),
        closers=("<tool_call|>",),
        inner_markers=(GEMMA_QUOTE,),
        read_call=tool_syntax.read_gemma_call,
        call="<|tool_call>call:{name}{arguments}<tool_call|>",
        signs=(re.escape("<|tool_call>call:"),),
    ),
    "kimi_k2": ToolFormat(
        openers=("<|tool_calls_section_begin|>",),
        closers=("<|tool_calls_section_end|>",),
        inner_markers=(KIMI_BEGIN, KIMI_SEPARATOR, KIMI_END),
        read_call=tool_syntax.read_kimi_call,
        call=(
            f"<|tool_calls_section_begin|>{KIMI_BEGIN}functions.{{name}}:0{KIMI_SEPARATOR}"
            f"{{arguments}}{KIMI_END}<|tool_calls_section_end|>"
        ),
        call_id="functions.{name}:{number}",
        signs=(re.escape(KIMI_SEPARATOR),),
    ),
    "minimax_m2": ToolFormat(
        openers=("<minimax:tool_call>",),
        closers=("</minimax:tool_call>",),
        read_call=tool_syntax.read_invoke,
        call=f"<minimax:tool_call>\n{_JSON_CALL}\n</minimax:tool_call>",
        signs=("<minimax:tool_call>",),
    ),
    "deepseek_v32": ToolFormat(
        openers=(f"<{DSML}function_calls>", f"<{DSML}tool_calls>"),
        closers=(f"</{DSML}function_calls>", f"</{DSML}tool_calls>"),
        inner_markers=(DSML,),
        read_call=partial(tool_syntax.read_invoke, prefix=DSML),
        call=f"<{DSML}function_calls>\n{_JSON_CALL}\n</{DSML}function_calls>",
        signs=(DSML,),
    ),
    "nemotron": ToolFormat(
        openers=("<TOOLCALL>",),
        closers=("</TOOLCALL>",),
        call=f"<TOOLCALL>[{_JSON_CALL}]</TOOLCALL>",
        signs=("<TOOLCALL>",),
    ),
    "lfm2": evolve(
        _PYTHON,
        openers=("<|tool_call_start|>",),
        closers=("<|tool_call_end|>",),
        call="<|tool_call_start|>[{name}({arguments})]<|tool_call_end|>",
        signs=("List of tools: ", re.escape("<|im_start|>")),
    ),
    "olmo3": evolve(
        _PYTHON,
        openers=("<function_calls>",),
        closers=("</function_calls>",),
        call="<function_calls>{name}({arguments})</function_calls>",
        signs=("<function_calls>", "<functions>"),
    ),
    "llama4": evolve(
        _PYTHON,
        bare=True,
        openers=("<|python_start|><|python_end|>", "<|python_start|>"),
        closers=("<|python_end|>",),
        signs=(re.escape("<|header_start|>"), "ipython"),
    ),
}
_ALIASES = {
    **dict.fromkeys(["qwen2", "qwen25", "qwen3"], "hermes"),
    **dict.fromkeys(["deepseekv3", "deepseek_v3", "deepseek_v31"], "deepseek"),
    **dict.fromkeys(["llama4_json", "llama4_pythonic", "pythonic"], "llama4"),
    **dict.fromkeys(["gpt_oss", "openai"], "harmony"),
    "glm47": "glm45",
    "llama3_json": "llama3",
    "qwen3_xml": "qwen3_coder",
}


def tool_format(name: str, template: str) -> ToolFormat | None:
    """The format that the `tool_call_parser` setting names, or for `auto` the template's."""
    if name in ("auto", ""):
        return _detect(template)

    form = FORMATS.get(_ALIASES.get(name, name))
    if form is None:
        known = ", ".join(FORMATS)
        raise ConfigError(f"tool_call_parser must be auto or one of {known}, not {name!r}")
    return form


def _detect(template: str) -> ToolFormat | None:
    for form in FORMATS.values():
        if all(re.search(sign, template) for sign in form.signs):
            return form

    if "tool_call" in template:
        log.warning(
            "no parser reads the tool calls that this chat template shows; the model will be asked "
            "for the Hermes format, unless tool_call_parser names another"
        )
    return None
