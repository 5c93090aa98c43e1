"""Readers of one tool call, for each way that models write one.

Each returns a whole call, or raises `ValueError` and leaves the scanner where the call went wrong.
"""

import re
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from xllm.frontend.text import harmony
from xllm.frontend.text.literals import read_members
from xllm.frontend.text.scanner import Reading, Scanner, require
from xllm.frontend.text.tool_arguments import Parameters, load_json


class Call(NamedTuple):
    """A call as the model wrote it."""

    name: str
    arguments: dict[str, Any]


Tools = Mapping[str, object]
"""The schema of each tool's parameters, by its name."""
CallReader = Callable[[Scanner, Tools], Reading[Call]]

_NAME = re.compile(r"[\w.-]{1,128}", re.ASCII)
_NAME_RUN = re.compile(r"[\w.-]*", re.ASCII)
_SPACE_RUN = re.compile(r"\s*")
_STRING_RUN = re.compile(r'[^"\\]*')
_SCALAR_RUN = re.compile(r"[\s\w,:.+-]*", re.ASCII)
_PARAMETER_TAG = re.compile(r"(?P<before>\A|</parameter>\s*|\n)<parameter=(?P<key>[^<>\n]+)>")


def deepseek_marker(name: str) -> str:
    bar = "\N{FULLWIDTH VERTICAL LINE}"
    return f"<{bar}tool {name}{bar}>".replace(" ", "\N{LOWER ONE EIGHTH BLOCK}")


DEEPSEEK_BEGIN = deepseek_marker("call begin")
DEEPSEEK_SEPARATOR = deepseek_marker("sep")
DEEPSEEK_END = deepseek_marker("call end")
DSML = "\N{FULLWIDTH VERTICAL LINE}DSML\N{FULLWIDTH VERTICAL LINE}"
KIMI_BEGIN = "<|tool_call_begin|>"
KIMI_SEPARATOR = "<|tool_call_argument_begin|>"
KIMI_END = "<|tool_call_end|>"


def read_json_call(scanner: Scanner, tools: Tools) -> Reading[Call]:
    """`{"name": ..., "arguments": {...}}`, with its keys in any order."""
    fields = yield from _read_object(scanner)
    name = fields.pop("name", None)
    require(isinstance(name, str) and _NAME.fullmatch(name))

    arguments = fields.pop("arguments" if "arguments" in fields else "parameters", None)
    require(fields.keys() <= {"id", "type"})  # any other key may be a misplaced argument
    if isinstance(arguments, str):
        arguments = load_json(arguments or "{}")
    require(isinstance(arguments, dict | None))
    return Call(name, arguments or {})


def read_mistral_call(scanner: Scanner, tools: Tools) -> Reading[Call]:
    """JSON, or `NAME[CALL_ID]ID[ARGS]{...}`, of which both markers are optional."""
    if (yield from scanner.peek("{")):
        return (yield from read_json_call(scanner, tools))

    name = yield from _read_name(scanner)
    if (yield from scanner.accept("[CALL_ID]")):
        yield from _read_name(scanner)
    yield from scanner.accept("[ARGS]")
    arguments = yield from _read_object(scanner)
    return Call(name, arguments)


def read_deepseek_call(scanner: Scanner, tools: Tools) -> Reading[Call]:
    """V3 writes `function`, a separator, the name and fenced JSON; V3.1 the name and plain JSON."""
    yield from scanner.expect(DEEPSEEK_BEGIN)
    name = yield from _read_name(scanner)
    yield from scanner.expect(DEEPSEEK_SEPARATOR)

    yield from scanner.skip_space()
    if name == "function" and not (yield from scanner.peek("{")):
        name = yield from _read_name(scanner)
        yield from scanner.accept_word("```json")

    arguments = yield from _read_object(scanner)
    yield from scanner.accept_word("```")
    yield from scanner.accept_word(DEEPSEEK_END)
    return Call(name, arguments)


def read_qwen3_coder_call(scanner: Scanner, tools: Tools) -> Reading[Call]:
    """JSON, or `<function=NAME><parameter=KEY>VALUE</parameter>...</function>`."""
    if (yield from scanner.peek("{")):
        return (yield from read_json_call(scanner, tools))

    yield from scanner.accept("<function=")  # unless it was read as the opener
    name = yield from _read_name(scanner)
    yield from scanner.expect(">")
    yield from scanner.skip_space()
    if (yield from scanner.accept("</function>")):
        return Call(name, {})

    require((yield from scanner.peek("<parameter=")))
    body = yield from _read_function_body(scanner)
    return Call(name, _split_parameters(body, Parameters(tools.get(name))))


def read_glm_call(scanner: Scanner, tools: Tools) -> Reading[Call]:
    """JSON, or `NAME<arg_key>KEY</arg_key><arg_value>VALUE</arg_value>...`."""
    if (yield from scanner.peek("{")):
        return (yield from read_json_call(scanner, tools))

    name = yield from _read_name(scanner)
    parameters = Parameters(tools.get(name))
    arguments = {}
    while (yield from scanner.accept_word("<arg_key>")):
        key = yield from scanner.read_through("</arg_key>")
        yield from scanner.expect("<arg_value>")
        text = yield from scanner.read_through("</arg_value>")
        require("<arg_value>" not in key + text)  # a tag was left open, and two arguments merged
        require(key not in arguments)
        arguments[key] = parameters.convert(key, text)

    require((yield from scanner.peek("</tool_call>")))  # only this shows that none is missing
    return Call(name, arguments)


def read_python_call(scanner: Scanner, tools: Tools) -> Reading[Call]:
    """JSON, or `NAME(KEY=VALUE, ...)`."""
    if (yield from scanner.peek("{")):
        return (yield from read_json_call(scanner, tools))

    name = yield from _read_name(scanner)
    require((yield from scanner.accept("(")))
    arguments = yield from read_members(scanner, "=", ")")
    return Call(name, arguments)


def read_gemma_call(scanner: Scanner, tools: Tools) -> Reading[Call]:
    """`call:NAME{KEY:VALUE,...}`, which may be JSON too."""
    yield from scanner.expect("call:")
    name = yield from _read_name(scanner)
    yield from scanner.expect("{")
    arguments = yield from read_members(scanner, ":", "}")
    return Call(name, arguments)


def read_kimi_call(scanner: Scanner, tools: Tools) -> Reading[Call]:
    """`functions.NAME:NUMBER`, a separator and JSON, between two markers."""
    yield from scanner.expect(KIMI_BEGIN)
    yield from scanner.accept_word("functions.")
    name = yield from _read_name(scanner)
    if (yield from scanner.accept(":")):
        yield from _read_name(scanner)

    yield from scanner.expect(KIMI_SEPARATOR)
    arguments = yield from _read_object(scanner)
    yield from scanner.accept_word(KIMI_END)
    return Call(name, arguments)


def read_harmony_call(scanner: Scanner, tools: Tools) -> Reading[Call]:
    """`functions.NAME`, the rest of the header, and JSON."""
    yield from scanner.accept("functions.")
    name = yield from _read_name(scanner)
    yield from scanner.read_through(harmony.MESSAGE)
    arguments = yield from _read_object(scanner)
    return Call(name, arguments)


def read_invoke(scanner: Scanner, tools: Tools, prefix: str = "") -> Reading[Call]:
    """JSON, or `<invoke name="NAME"><parameter name="KEY">VALUE</parameter>...</invoke>`.

    DeepSeek puts a prefix into each tag, and says of each value whether it is a string.
    """
    if (yield from scanner.peek("{")):
        return (yield from read_json_call(scanner, tools))

    yield from scanner.expect(f'<{prefix}invoke name="')
    name = yield from _read_name(scanner)
    yield from scanner.expect('">')

    parameters = Parameters(tools.get(name))
    arguments = {}
    while not (yield from scanner.accept_word(f"</{prefix}invoke>")):
        yield from scanner.expect(f'<{prefix}parameter name="')
        key = yield from scanner.read_through('"')
        require(key not in arguments)
        kind = yield from scanner.accept_word('string="true"', 'string="false"')
        yield from scanner.expect(">")

        text = yield from _read_parameter_text(scanner, prefix)
        if not kind:
            arguments[key] = parameters.convert(key, text)
        else:
            arguments[key] = text if "true" in kind else load_json(text)
    return Call(name, arguments)


def _read_parameter_text(scanner: Scanner, prefix: str) -> Reading[str]:
    """The text before `</parameter>`. A value may hold that tag too, so what follows decides."""
    closer = f"</{prefix}parameter>"
    pieces = []
    while True:
        pieces.append((yield from scanner.read_through(closer)))
        space = yield from scanner.read_run(_SPACE_RUN)
        if (yield from scanner.peek(f'<{prefix}parameter name="', f"</{prefix}invoke>")):
            return "".join(pieces)
        pieces += [closer, space]


def _read_function_body(scanner: Scanner) -> Reading[str]:
    """The text before `</function>`. A value may hold that tag too, so its neighbours decide."""
    pieces = []
    while True:
        piece = yield from scanner.read_through("</function>")
        pieces.append(piece)
        if piece.rstrip().endswith("</parameter>"):
            return "".join(pieces).rstrip().removesuffix("</parameter>")
        if (yield from scanner.peek("\n</tool_call>")):
            return "".join(pieces)
        pieces.append("</function>")


def _split_parameters(body: str, parameters: Parameters) -> dict[str, Any]:
    """Models sometimes leave out `</parameter>`: a line that opens a known one ends a value too."""
    tags: dict[str, re.Match[str]] = {}
    for tag in _PARAMETER_TAG.finditer(body):
        key = tag["key"]
        if tag["before"] != "\n":
            require(key not in tags)
            tags[key] = tag
        elif key in parameters and key not in tags:
            tags[key] = tag

    starts = [tag.start() for tag in tags.values()]
    require(starts and starts[0] == 0)

    arguments = {}
    for (key, tag), end in zip(tags.items(), [*starts[1:], len(body)], strict=True):
        text = body[tag.end() : end].removeprefix("\n").removesuffix("\n")
        arguments[key] = parameters.convert(key, text)
    return arguments


def _read_object(scanner: Scanner) -> Reading[dict[str, Any]]:
    """A JSON object. Reading stops at the first character that JSON allows only in strings."""
    yield from scanner.expect("{")
    pieces = ["{"]
    depth = 1
    while depth:
        pieces.append((yield from scanner.read_run(_SCALAR_RUN)))
        delimiter = yield from scanner.accept('"', "{", "}", "[", "]")
        require(delimiter)
        pieces.append(delimiter)
        if delimiter == '"':
            pieces.append((yield from _read_string(scanner)))
        else:
            depth += 1 if delimiter in "{[" else -1

    fields: dict[str, Any] = load_json("".join(pieces))
    return fields


def _read_string(scanner: Scanner) -> Reading[str]:
    """The rest of a JSON string, with its closing quote."""
    pieces = []
    while True:
        pieces.append((yield from scanner.read_run(_STRING_RUN)))
        character = yield from scanner.read_character()
        require(character)
        pieces.append(character)
        if character == '"':
            return "".join(pieces)
        pieces.append((yield from scanner.read_character()))  # the one that a backslash escapes


def _read_name(scanner: Scanner) -> Reading[str]:
    name = yield from scanner.read_run(_NAME_RUN)
    require(_NAME.fullmatch(name))
    return name
