"""Chat with a model in the terminal."""

import argparse
import re
import sys
import time
from collections.abc import Callable, Generator, Iterator
from contextlib import closing, contextmanager, suppress

from attrs import evolve
from rich.console import Console, Group, RenderableType
from rich.live import Live
from rich.segment import SegmentLines
from rich.text import Text

from xllm.cli.flags import Parser, add_model, load_model
from xllm.cli.markdown import LosslessMarkdown
from xllm.errors import ConfigError, RequestError
from xllm.outputs import CompletionOutput, Delta
from xllm.params import SamplingParams

_CONTROL = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f]")  # a model's text must not steer the terminal
_CTRL_C_ECHO = 3  # columns kept free, since the echo must not wrap a line
_HELP = "Ctrl-C stops a reply, /clear forgets the conversation, /exit or Ctrl-D leaves."


def add_arguments(parser: Parser) -> None:
    parser.add_argument("--system", metavar="TEXT", help="the system prompt")
    parser.add_argument("--temperature", type=float, help="0 is greedy (default: the checkpoint's)")
    parser.add_argument("--top-p", type=float)
    parser.add_argument("--max-tokens", type=int, help="of each reply")
    parser.add_argument("--seed", type=int)
    add_model(parser)


def run(arguments: argparse.Namespace) -> int:
    params = SamplingParams(
        temperature=arguments.temperature,
        top_p=arguments.top_p,
        max_tokens=arguments.max_tokens,
        seed=arguments.seed,
    )
    llm = load_model(arguments)
    if not llm.tokenizer.chat_template:
        raise ConfigError(f"{llm.name} has no chat template; try its Instruct variant")

    notes = Console(stderr=True, style="dim", markup=False, highlight=False, emoji=False)
    opening = [{"role": "system", "content": arguments.system}] if arguments.system else []
    history = list(opening)
    for line in _user_lines(notes):
        if line == "/clear":
            history = list(opening)
            continue

        question = {"role": "user", "content": line}
        try:
            reply, summary = _show_reply(llm.stream_chat([*history, question], params))
        except RequestError as error:
            hint = " (/clear starts afresh)" if error.code else ""
            notes.print(f"{error}{hint}")
            continue
        history += [question, {"role": "assistant", "content": reply}]
        notes.print(summary)
    return 0


def _user_lines(notes: Console) -> Iterator[str]:
    interactive = sys.stdin.isatty()
    if interactive:
        with suppress(ImportError):
            import readline  # noqa: F401  # gives `input` editing and history
        notes.print(_HELP)

    while True:
        try:
            line = input("> " if interactive else "").removeprefix("\ufeff").strip()
        except EOFError:
            return
        except KeyboardInterrupt:
            if not interactive:
                raise
            notes.print(f"\n{_HELP}")
            continue
        if line in ("/exit", "/quit"):
            return
        if line:
            yield line


def _show_reply(deltas: Generator[Delta, None, None]) -> tuple[str, str]:
    """Print a reply as it comes. Returns its text, and a line about it."""
    reply = CompletionOutput(0)
    console = Console()
    display = _as_markdown(console, reply) if console.is_terminal else _as_plain_text()

    started = time.perf_counter()
    arrivals = []
    with display as show, closing(deltas), suppress(KeyboardInterrupt):
        for delta in deltas:
            arrivals.append(time.perf_counter() - started)
            text = _CONTROL.sub("", delta.text)
            reasoning = _CONTROL.sub("", delta.reasoning)
            reply.extend(evolve(delta, text=text, reasoning=reasoning))
            show(text)
    return reply.text, _summary(reply, arrivals)


def _summary(reply: CompletionOutput, arrivals: list[float]) -> str:
    facts = [f"{len(reply.token_ids)} tokens"]
    if len(arrivals) > 1:
        rate = (len(arrivals) - 1) / (arrivals[-1] - arrivals[0])
        facts += [f"{rate:.1f} tokens/s", f"first after {arrivals[0]:.2f} s"]
    if reply.finish_reason != "stop":
        facts.append("cut at the limit" if reply.finish_reason else "stopped")
    return ", ".join(facts)


@contextmanager
def _as_plain_text() -> Iterator[Callable[[str], None]]:
    """Yields what to call with each new piece of text."""
    yield lambda text: print(text, end="", flush=True)
    print()


@contextmanager
def _as_markdown(console: Console, reply: CompletionOutput) -> Iterator[Callable[[str], None]]:
    """Redraws the growing reply on a timer, so new pieces need no action."""

    def whole() -> RenderableType:
        reasoning = [Text(reply.reasoning, style="dim")] if reply.reasoning else []
        return Group(*reasoning, LosslessMarkdown(reply.text))

    def last_screenful() -> RenderableType:
        """Lines that have scrolled away cannot be drawn again."""
        options = console.options.update_width(console.width - _CTRL_C_ECHO)
        lines = console.render_lines(whole(), options, pad=False)
        visible = console.height - 2
        return SegmentLines(lines[-visible:], new_lines=True)

    with Live(console=console, get_renderable=last_screenful, refresh_per_second=8, transient=True):
        yield lambda text: None
    console.print(whole())
