"""Fuzz the tool-call parser: `python tests/fuzz/fuzz_tool_calls.py -max_total_time=30`."""

import json
import re
import sys

import atheris

with atheris.instrument_imports(include=["xllm"]):
    from xllm.frontend.text.tool_formats import BARE, FORMATS
    from xllm.frontend.text.tool_parser import ToolParser

FORMS = [BARE, *FORMATS.values()]
TOOLS = {
    "find": {"properties": {"q": {"type": "string"}, "n": {"type": ["integer", "null"]}}},
    "now": None,
}
TRACER = "§"
"""Part of no format, so it must come out as often as it goes in."""
FRAGMENTS = [
    *sorted({marker for form in FORMS for marker in form.markers}),
    *(form.write("find", f'{{"q": "{TRACER}"}}') for form in FORMS),
    *("<function=find>", "</function>", "<parameter=q>", "<parameter=n>", "</parameter>"),
    "<tool_call><function=find>\n<parameter=q>\n",
    "\n</parameter>\n</function>\n</tool_call>",
    *("<tool_call>find<arg_key>n</arg_key><arg_value>", "</arg_value></tool_call>"),
    *('{"name": "find", "arguments": ', '"name": "now"', '"parameters": ', '{"q": "', '"}', "{}"),
    *("find", "function", "```json", "```", "NaN", "1e999", "null", "\\ud83d", "\\ude42"),
    *(TRACER, "🙂", "\N{NO-BREAK SPACE}"),
]


def parse(form, pieces):
    """The text, and the name and arguments of each call."""
    parser = ToolParser(form, TOOLS)
    parts = [part for piece in pieces for part in parser.push(piece)]
    parts += parser.push("", last=True)
    text = "".join(part for part in parts if isinstance(part, str))
    return text, [(part.name, part.arguments) for part in parts if not isinstance(part, str)]


def check(data):
    """Two bytes pick the format and the size of the pieces. Then each is ASCII or a fragment."""
    if len(data) < 2:
        return
    form = FORMS[data[0] % len(FORMS)]
    size = 1 + data[1] % 8
    reply = "".join(
        chr(byte) if byte < 128 else FRAGMENTS[byte % len(FRAGMENTS)] for byte in data[2:]
    )

    text, calls = parse(form, [reply])
    pieces = [reply[start : start + size] for start in range(0, len(reply), size)]
    assert parse(form, pieces) == (text, calls)

    for name, arguments in calls:
        assert re.fullmatch(r"[\w.-]{1,128}", name, re.ASCII)
        value = json.loads(arguments.encode())
        assert isinstance(value, dict)
        json.dumps(value, allow_nan=False, ensure_ascii=False).encode()

    if not calls:
        assert text == reply
    keys = re.findall(r'"([^"]*)"\s*:', reply)
    if len(keys) == len(set(keys)) and not {"id", "type"} & set(keys):  # JSON drops those
        kept = text + "".join(arguments for _, arguments in calls)
        assert kept.count(TRACER) == reply.count(TRACER)


if __name__ == "__main__":
    atheris.Setup(sys.argv, check)
    atheris.Fuzz()
