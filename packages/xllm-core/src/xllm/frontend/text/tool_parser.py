"""Split tool calls from a reply's text as it streams."""

import json
import re
import secrets
import string
from collections.abc import Collection

from xllm.frontend.text.stops import open_start
from xllm.frontend.text.tool_formats import ToolFormat
from xllm.outputs import ToolCall

_LONGEST_HEAD = 256
_WRAPPER_END = re.compile(r'^\s*(,\s*"id"\s*:\s*"\w*"\s*)?\}|^\s*```')
_SEPARATORS = string.whitespace + "[],;"


class ToolParser:
    """Text passes until calls begin. From then on arguments stream, and what lies between them waits.

    What turns out not to be a call is given back as text.
    """

    def __init__(self, form: ToolFormat, names: Collection[str], several: bool) -> None:
        self._form, self._names, self._several = form, names, several
        self._state = self._in_text if form.openers else self._at_start
        self._buffer, self._searched, self._count = "", 0, 0
        self._depth, self._quoted, self._escaped = 0, False, False
        self._text, self._calls = "", list[ToolCall]()

    @property
    def complete(self) -> bool:
        """Whether there is a call, and none is cut short."""
        return self._count > 0 and self._depth == 0

    def push(self, piece: str, *, last: bool = False) -> tuple[str, list[ToolCall]]:
        self._buffer += piece
        while self._buffer and self._state():
            pass
        if last and self._state == self._between_calls:
            self._salvage(self._take(len(self._buffer)))
        elif last:
            self._text += self._take(len(self._buffer))
        text, calls, self._text, self._calls = self._text, self._calls, "", []
        return text, [call for call in calls if self._several or call.index == 0]

    # Each state takes what it can from the buffer, and says whether another should go on.

    def _at_start(self) -> bool:
        start = self._buffer.lstrip()
        if any(marker.startswith(start) for marker in self._form.markers):
            return False
        start = self._without_markers(start).lstrip()
        head = self._form.head.match(start)
        if head and self._name(head) in self._names:
            self._state = self._between_calls
        elif head or not start.startswith("{") or len(start) > _LONGEST_HEAD:
            self._state = self._only_text
        return self._state != self._at_start

    def _only_text(self) -> bool:
        self._text += self._take(len(self._buffer))
        return False

    def _in_text(self) -> bool:
        found = [
            self._buffer.find(opener) for opener in self._form.openers if opener in self._buffer
        ]
        end = min(found or (open_start(self._buffer, opener) for opener in self._form.openers))
        self._text += self._take(len(self._buffer[:end].rstrip()))
        if found:
            self._state = self._between_calls
        return bool(found)

    def _between_calls(self) -> bool:
        head = self._form.head.search(self._buffer, self._searched)
        if head is None:
            self._searched = max(len(self._buffer) - _LONGEST_HEAD, 0)
            return False
        self._salvage(self._take(head.end())[: head.start()], before_call=True)
        self._begin(self._name(head))
        self._state, self._searched = self._in_arguments, 0
        return True

    def _in_arguments(self) -> bool:
        length = 0
        for character in self._buffer:
            length += 1
            if self._quoted:
                self._quoted = self._escaped or character != '"'
                self._escaped = not self._escaped and character == "\\"
            else:
                self._quoted = character == '"'
                self._depth += (character == "{") - (character == "}")
            if self._depth == 0:
                self._state = self._between_calls
                break
        if not self._calls:
            self._calls.append(ToolCall(self._count - 1, None, None))
        self._calls[-1].arguments += self._take(length)
        return True

    def _salvage(self, stretch: str, *, before_call: bool = False) -> None:
        """Deal with a stretch in which no call starts in the usual way: its keys may be in another order."""
        rest = self._without_markers(_WRAPPER_END.sub("", stretch) if self._count else stretch)
        while (rest := rest.lstrip(_SEPARATORS)).startswith("{"):
            try:
                call, end = json.JSONDecoder().raw_decode(rest)
            except (ValueError, RecursionError):
                break
            if not isinstance(call.get("name"), str):
                break
            arguments = call.get("arguments") or call.get("parameters") or {}
            self._begin(
                call["name"], arguments if isinstance(arguments, str) else json.dumps(arguments)
            )
            rest = rest[end:]
        if not self._count and not before_call:
            self._text += stretch
        elif rest.strip(_SEPARATORS):
            self._text += rest.rstrip()

    def _begin(self, name: str, arguments: str = "") -> None:
        # Nine letters and digits, because Mistral's templates refuse any other id when it comes back.
        call_id = "".join(secrets.choice(string.ascii_letters + string.digits) for _ in range(9))
        self._calls.append(ToolCall(self._count, call_id, name, arguments))
        self._count += 1

    def _take(self, length: int) -> str:
        taken, self._buffer = self._buffer[:length], self._buffer[length:]
        return taken

    def _without_markers(self, text: str) -> str:
        for marker in (*self._form.openers, *self._form.markers):
            text = text.replace(marker, "")
        return text

    @staticmethod
    def _name(head: re.Match[str]) -> str:
        return head[head.lastindex or 0]
