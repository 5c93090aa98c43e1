"""Split a model's reasoning from its answer as it streams."""

from typing import NamedTuple

from xllm.errors import ConfigError
from xllm.frontend.text import harmony
from xllm.frontend.text.scanner import Reading, Scanner, Trimmer


class ReasoningFormat(NamedTuple):
    """The markers around a model's reasoning."""

    opener: str
    closer: str
    answer_header: str = ""
    """What the model writes between its reasoning and its answer."""
    inner_markers: tuple[str, ...] = ()
    """The special tokens that are parts of these."""

    @property
    def markers(self) -> tuple[str, ...]:
        """Every string of the format that may be a special token."""
        return self.opener, self.closer, *self.inner_markers

    def unclosed(self, text: str) -> str | None:
        """What follows the last opener in a text, unless a closer does."""
        _, opened, reasoning = text.rpartition(self.opener)
        return reasoning if opened and self.closer not in reasoning else None


THINK = ReasoningFormat("<think>", "</think>")
MISTRAL = ReasoningFormat("[THINK]", "[/THINK]")
GEMMA = ReasoningFormat("<|channel>thought", "<channel|>", inner_markers=("<|channel>",))
HARMONY = ReasoningFormat(
    f"{harmony.CHANNEL}analysis{harmony.MESSAGE}",
    "<|end|>",
    answer_header=f"{harmony.START}assistant{harmony.CHANNEL}final{harmony.MESSAGE}",
    inner_markers=harmony.TOKENS,
)
REASONING_MARKERS = frozenset(THINK.markers + MISTRAL.markers)

_SIGNS = {  # in a chat template; the first that is found counts
    HARMONY.opener: HARMONY,
    GEMMA.opener: GEMMA,
    **dict.fromkeys(THINK.markers, THINK),
    **dict.fromkeys(MISTRAL.markers, MISTRAL),
}
_NAMED = {
    "mistral": MISTRAL,
    "gemma4": GEMMA,
    **dict.fromkeys(["harmony", "gpt_oss", "openai_gptoss"], HARMONY),
    "none": None,
}
_THINK_FAMILIES = (
    *("think", "deepseek", "qwen", "glm", "step3"),
    *("kimi", "minimax", "nemotron", "olmo"),
)


def reasoning_format(name: str, template: str) -> ReasoningFormat | None:
    """The format that the `reasoning_parser` setting names, or for `auto` the template's."""
    if name in ("auto", ""):
        return next((form for sign, form in _SIGNS.items() if sign in template), None)
    if name.startswith(_THINK_FAMILIES):
        return THINK
    if name not in _NAMED:
        known = "auto, think, mistral, gemma4, harmony or none"
        raise ConfigError(f"reasoning_parser must be {known}, not {name!r}")
    return _NAMED[name]


class ReasoningParser:
    """A streaming parser of the reasoning at the start of a reply. Drops the space around it.

    `midway` says that the prompt has begun the reasoning's text too, so that a first space counts.
    """

    def __init__(self, form: ReasoningFormat, *, already_open: bool, midway: bool = False) -> None:
        self.thinking = already_open
        self._midway = midway
        self._form = form
        self._scanner = Scanner()
        self._reasoning = ""
        self._answer = ""
        self._parsing = self._parse()

    def push(self, piece: str, *, last: bool = False) -> tuple[str, str]:
        """The next reasoning, and the next text of the answer."""
        self._reasoning = ""
        self._answer = ""
        self._scanner.feed(piece, last=last)
        next(self._parsing)
        return self._reasoning, self._answer

    def _parse(self) -> Reading[None]:
        scanner = self._scanner
        if self.thinking or (yield from scanner.accept_word(self._form.opener)):
            yield from self._read_reasoning()

        while True:
            scanner.read_available()
            self._answer = scanner.release()
            yield

    def _read_reasoning(self) -> Reading[None]:
        scanner = self._scanner
        closer = self._form.closer
        self.thinking = True
        if not self._midway:
            yield from scanner.skip_space()

        trimmer = Trimmer()
        while True:
            self._reasoning = trimmer.push(scanner.read_available(closer))
            scanner.release()
            if scanner.is_at(closer):
                break
            yield

        self.thinking = False
        yield from scanner.accept(closer)
        yield from scanner.skip_space()
        scanner.release()
