"""Split tool calls from a reply's text as it streams."""

import json
import secrets
import string
from collections.abc import Sequence

from xllm.frontend.text.scanner import Reading, Scanner, Trimmer
from xllm.frontend.text.tool_arguments import dump_json
from xllm.frontend.text.tool_formats import ToolFormat
from xllm.frontend.text.tool_syntax import Call, Tools
from xllm.outputs import ToolCall


class ToolParser:
    """A streaming parser that passes text on, and holds each call until it is whole.

    What turns out not to be a call is given back as text, and is not searched again: a call that
    is quoted in the arguments of a broken one is never made. Whitespace next to a call is dropped.
    """

    def __init__(self, form: ToolFormat, tools: Tools) -> None:
        self.cut_short = False
        """Whether the reply has ended inside a call."""
        self._form = form
        self._tools = tools
        self._scanner = Scanner()
        self._trimmer = Trimmer()
        self._num_calls = 0
        self._after_call = False
        self._parts: list[str | ToolCall] = []
        self._parsing = self._parse()

    def push(self, piece: str, *, last: bool = False) -> list[str | ToolCall]:
        """The text and the calls that this piece completes, in their order."""
        self._parts = []
        self._scanner.feed(piece, last=last)
        next(self._parsing, None)
        return self._parts

    def _parse(self) -> Reading[None]:
        scanner = self._scanner
        openers = self._form.openers
        if self._form.bare and (yield from self._starts_with_call()):
            yield from self._read_calls(announced=False)

        while not scanner.finished:
            scanner.read_available(*openers)
            self._add_text(scanner.release())
            if scanner.is_at(*openers):
                yield from scanner.accept(*openers)
                yield from self._read_calls(announced=True)
            elif not scanner.closed:
                yield

        if not self._after_call and (space := self._trimmer.flush()):
            self._parts.append(space)

    def _starts_with_call(self) -> Reading[bool]:
        """Whether the reply begins as a call does, so that an answer in JSON streams."""
        names = [json.dumps(name) for name in self._tools]
        arguments = ['"arguments"', '"parameters"']
        beginnings = [
            (["{"], ['"name"'], [":"], names, [","], arguments),
            (["{"], ['"type"'], [":"], ['"function"']),
            (["{"], arguments, [":"], ["{"]),
            (["["], [f"{name}(" for name in self._tools]),
        ]
        for words in beginnings:
            if (yield from self._comes_next(words)):
                return True
        return False

    def _comes_next(self, words: Sequence[list[str]]) -> Reading[bool]:
        """Whether the reply starts with one of each of these lists, in turn. Reads nothing."""
        found = True
        for alternatives in words:
            found = found and bool((yield from self._scanner.accept_word(*alternatives)))
        self._scanner.rewind()
        return found

    def _read_calls(self, *, announced: bool) -> Reading[None]:
        """One call or several, perhaps in a JSON list, up to a closer or to what is not a call."""
        scanner = self._scanner
        in_list = bool((yield from scanner.accept_word("[")))
        while call := (yield from self._read_call(announced=announced)):
            self._add_call(call)
            scanner.release()

            list_ended = in_list and (yield from scanner.accept_word("]"))
            if list_ended:
                scanner.release()
            if (yield from scanner.accept_word(*self._form.closers)):
                scanner.release()
                return
            if list_ended:
                break
            yield from scanner.accept(",", ";")

        self._add_text(scanner.release())

    def _read_call(self, *, announced: bool) -> Reading[Call | None]:
        scanner = self._scanner
        yield from scanner.skip_space()
        if scanner.finished:
            return None

        try:
            call = yield from self._form.read_call(scanner, self._tools)
        except ValueError:
            self.cut_short = scanner.closed
            return None

        # Agents answer a call to an unknown tool with an error, from which the model can recover.
        # But JSON that nothing announces and that names no tool is an answer.
        return call if announced or call.name in self._tools else None

    def _add_call(self, call: Call) -> None:
        arguments = dump_json(call.arguments)
        self._parts.append(ToolCall(self._num_calls, _new_call_id(), call.name, arguments))
        self._num_calls += 1
        self._after_call = True
        self._trimmer.flush()

    def _add_text(self, text: str) -> None:
        if self._after_call and not self._trimmer.started:
            text = text.lstrip()
        if text := self._trimmer.push(text):
            self._parts.append(text)
            self._after_call = False


def _new_call_id() -> str:
    """Nine letters and digits, because Mistral's templates refuse any other id as history."""
    return "".join(secrets.choice(string.ascii_letters + string.digits) for _ in range(9))
