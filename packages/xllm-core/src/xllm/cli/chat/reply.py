"""A reply on the screen, as it comes."""

import re
import sys
import time
from collections.abc import Callable, Generator, Iterator
from contextlib import closing, contextmanager, suppress

from attrs import define
from rich.console import Console, Group, RenderableType
from rich.live import Live
from rich.segment import SegmentLines
from rich.text import Text

from xllm.cli.chat.models import Piece
from xllm.cli.markdown import LosslessMarkdown
from xllm.console import wait_lines

_CONTROL = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f]")  # a model's text must not steer the terminal
_CTRL_C_ECHO = 3  # columns kept free, since the echo must not wrap a line


def printable(text: str) -> str:
    return _CONTROL.sub("", text)


@define
class Reply:
    """The sum of its pieces, and the seconds until the first and the last of them."""

    text: str = ""
    reasoning: str = ""
    tokens: int = 0
    finish_reason: str | None = None
    first: float | None = None
    last: float = 0.0

    def extend(self, piece: Piece, seconds: float) -> None:
        self.text += printable(piece.text)
        self.reasoning += printable(piece.reasoning)
        self.tokens += piece.tokens
        self.finish_reason = piece.finish_reason or self.finish_reason
        self.last = seconds
        if self.first is None:
            self.first = seconds

    def summary(self) -> str:
        facts = [f"{self.tokens} tokens"]
        if self.tokens > 1 and self.first is not None and self.last > self.first:
            rate = (self.tokens - 1) / (self.last - self.first)
            facts += [f"{rate:.1f} tokens/s", f"first after {self.first:.2f} s"]
        if self.finish_reason != "stop":
            facts.append("cut at the limit" if self.finish_reason else "stopped")
        return ", ".join(facts)


def show_reply(pieces: Generator[Piece, None, None]) -> Reply:
    """Print a reply as it comes, until it ends or Ctrl-C stops it."""
    reply = Reply()
    console = Console()
    display = _as_markdown(console, reply) if console.is_terminal else _as_plain_text(reply)

    started = time.perf_counter()
    with display as show, closing(pieces), suppress(KeyboardInterrupt):
        for piece in pieces:
            reply.extend(piece, time.perf_counter() - started)
            show(printable(piece.text))
    return reply


@contextmanager
def _as_plain_text(reply: Reply) -> Iterator[Callable[[str], None]]:
    """Yields what to call with each new piece of text."""
    try:
        yield lambda text: print(text, end="", flush=True)
    except Exception:
        if reply.text:
            print(flush=True)
        raise
    print(flush=True)


@contextmanager
def _as_markdown(console: Console, reply: Reply) -> Iterator[Callable[[str], None]]:
    """Redraws the growing reply on a timer, so new pieces need no action."""

    def whole() -> RenderableType:
        reasoning = [Text(reply.reasoning, style="dim")] if reply.reasoning else []
        return Group(*reasoning, LosslessMarkdown(reply.text))

    def last_screenful() -> RenderableType:
        """Lines that have scrolled away cannot be drawn again."""
        content = Group(whole(), wait_lines())  # a first reply may wait for the compiler
        options = console.options.update_width(console.width - _CTRL_C_ECHO)
        lines = console.render_lines(content, options, pad=False)
        visible = console.height - 2
        return SegmentLines(lines[-visible:], new_lines=True)

    live = Live(
        console=console,
        get_renderable=last_screenful,
        refresh_per_second=8,
        transient=True,
        redirect_stderr=sys.stderr.isatty(),
    )
    try:
        with live:
            yield lambda text: None
    finally:
        if reply.text or reply.reasoning:
            console.print(whole())
