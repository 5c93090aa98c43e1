"""Readers of one tool call, for each way that models write one.

Each returns a whole call, or raises `ValueError` and leaves the scanner where the call went wrong.
"""

import re
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from xllm.frontend.text.scanner import Reading, Scanner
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
_STRING_RUN = re.compile(r'[^"\\]*')
_SCALAR_RUN = re.compile(r"[\s\w,:.+-]*", re.ASCII)
_PARAMETER_TAG = re.compile(r"(?P<before>\A|</parameter>\s*|\n)<parameter=(?P<key>[^<>\n]+)>")


def deepseek_marker(name: str) -> str:
    bar = "\N{FULLWIDTH VERTICAL LINE}"
    return f"<{bar}tool {name}{bar}>".replace(" ", "\N{LOWER ONE EIGHTH BLOCK}")


DEEPSEEK_BEGIN = deepseek_marker("call begin")
DEEPSEEK_SEPARATOR = deepseek_marker("sep")
DEEPSEEK_END = deepseek_marker("call end")


def read_json_call(scanner: Scanner, tools: Tools) -> Reading[Call]:
    """`{"name": ..., "arguments": {...}}`, with its keys in any order."""
    fields = yield from _read_object(scanner)
    name = fields.pop("name", None)
    _require(isinstance(name, str) and _NAME.fullmatch(name))

    arguments = fields.pop("arguments" if "arguments" in fields else "parameters", None)
    _require(fields.keys() <= {"id", "type"})  # any other key may be a misplaced argument
    if isinstance(arguments, str):
        arguments = load_json(arguments or "{}")
    _require(isinstance(arguments, dict | None))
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
    yield from _expect(scanner, DEEPSEEK_BEGIN)
    name = yield from _read_name(scanner)
    yield from _expect(scanner, DEEPSEEK_SEPARATOR)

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
    yield from _expect(scanner, ">")
    yield from scanner.skip_space()
    if (yield from scanner.accept("</function>")):
        return Call(name, {})

    _require((yield from scanner.peek("<parameter=")))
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
        key = yield from _read_through(scanner, "</arg_key>")
        yield from _expect(scanner, "<arg_value>")
        text = yield from _read_through(scanner, "</arg_value>")
        _require("<arg_value>" not in key + text)  # a tag was left open, and two arguments merged
        _require(key not in arguments)
        arguments[key] = parameters.convert(key, text)

    _require((yield from scanner.peek("</tool_call>")))  # only this shows that none is missing
    return Call(name, arguments)


def _read_function_body(scanner: Scanner) -> Reading[str]:
    """The text before `</function>`. A value may hold that tag too, so its neighbours decide."""
    pieces = []
    while True:
        piece = yield from _read_through(scanner, "</function>")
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
            _require(key not in tags)
            tags[key] = tag
        elif key in parameters and key not in tags:
            tags[key] = tag

    starts = [tag.start() for tag in tags.values()]
    _require(starts and starts[0] == 0)

    arguments = {}
    for (key, tag), end in zip(tags.items(), [*starts[1:], len(body)], strict=True):
        text = body[tag.end() : end].removeprefix("\n").removesuffix("\n")
        arguments[key] = parameters.convert(key, text)
    return arguments


def _read_object(scanner: Scanner) -> Reading[dict[str, Any]]:
    """A JSON object. Reading stops at the first character that JSON allows only in strings."""
    yield from _expect(scanner, "{")
    pieces = ["{"]
    depth = 1
    while depth:
        pieces.append((yield from scanner.read_run(_SCALAR_RUN)))
        delimiter = yield from scanner.accept('"', "{", "}", "[", "]")
        _require(delimiter)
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
        _require(character)
        pieces.append(character)
        if character == '"':
            return "".join(pieces)
        pieces.append((yield from scanner.read_character()))  # the one that a backslash escapes


def _read_name(scanner: Scanner) -> Reading[str]:
    name = yield from scanner.read_run(_NAME_RUN)
    _require(_NAME.fullmatch(name))
    return name


def _read_through(scanner: Scanner, marker: str) -> Reading[str]:
    """The text before a marker that must come. Reads the marker too."""
    text = yield from scanner.read_until(marker)
    yield from _expect(scanner, marker)
    return text


def _expect(scanner: Scanner, literal: str) -> Reading[None]:
    _require((yield from scanner.accept_word(literal)))


def _require(condition: object) -> None:
    if not condition:
        raise ValueError("not a tool call")
