"""Fuzz the reasoning parser: `python tests/fuzz/fuzz_reasoning.py -max_total_time=30`."""

import sys

import atheris

with atheris.instrument_imports(include=["xllm"]):
    from xllm.frontend.text.reasoning import THINK, ReasoningParser

FRAGMENTS = [*THINK, "<", "</", "think", ">", "\n\n", "🙂", "\N{NO-BREAK SPACE}"]


def split_whole(reply, already_open):
    """The reasoning and the answer, by the plainest code that needs the whole text."""
    if not already_open:
        if not reply.lstrip().startswith(THINK.opener):
            return "", reply
        reply = reply.lstrip().removeprefix(THINK.opener)
    reasoning, _, answer = reply.partition(THINK.closer)
    return reasoning.strip(), answer.lstrip()


def check(data):
    """Two bytes pick the start and the size of the pieces. Then each is ASCII or a fragment."""
    if len(data) < 2:
        return
    already_open = bool(data[0] % 2)
    size = 1 + data[1] % 16
    reply = "".join(
        chr(byte) if byte < 128 else FRAGMENTS[byte % len(FRAGMENTS)] for byte in data[2:]
    )

    parser = ReasoningParser(THINK, already_open=already_open)
    parts = [parser.push(reply[start : start + size]) for start in range(0, len(reply), size)]
    parts.append(parser.push("", last=True))
    reasoning, answer = map("".join, zip(*parts, strict=True))
    assert (reasoning, answer) == split_whole(reply, already_open)


if __name__ == "__main__":
    atheris.Setup(sys.argv, check)
    atheris.Fuzz()
