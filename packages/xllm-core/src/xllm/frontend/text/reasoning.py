"""Split a model's reasoning from its answer as it streams."""

from xllm.errors import ConfigError
from xllm.frontend.text.stops import open_start

OPENER, CLOSER = "<think>", "</think>"
_FAMILIES = ("think", "deepseek", "qwen", "glm", "step3")


def marks_reasoning(name: str, template: str) -> bool:
    """Whether to look for reasoning, given the `reasoning_parser` setting and the chat template."""
    if name in ("auto", ""):
        return CLOSER in template or OPENER in template
    if name != "none" and not name.startswith(_FAMILIES):
        raise ConfigError(f"reasoning_parser must be auto, think or none, not {name!r}")
    return name != "none"


class ReasoningParser:
    """Reasoning stands at the start of a reply. The whitespace around it is dropped."""

    def __init__(self, *, already_open: bool) -> None:
        self.thinking, self._undecided = already_open, not already_open
        self._buffer, self._trim = "", already_open

    def push(self, piece: str, *, last: bool = False) -> tuple[str, str]:
        """The next reasoning, and the next text of the answer."""
        text, self._buffer, reasoning = self._buffer + piece, "", ""
        if self._undecided:
            if OPENER.startswith(text.lstrip()) and text.lstrip() != OPENER and not last:
                self._buffer = text
                return "", ""
            self._undecided = False
            if text.lstrip().startswith(OPENER):
                text, self.thinking, self._trim = text.lstrip().removeprefix(OPENER), True, True
        if self.thinking:
            reasoning, closed, text = text.partition(CLOSER)
            end = len(
                reasoning if closed or last else reasoning[: open_start(reasoning, CLOSER)].rstrip()
            )
            reasoning, self._buffer = self._trimmed(reasoning[:end].rstrip()), reasoning[end:]
            if closed:
                self.thinking, self._trim = False, True
        return reasoning, self._trimmed(text)

    def _trimmed(self, text: str) -> str:
        text = text.lstrip() if self._trim else text
        self._trim = self._trim and not text
        return text
