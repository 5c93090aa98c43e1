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
from rich.markdown import Markdown
from rich.segment import SegmentLines
from rich.text import Text

from xllm.cli.flags import Parser, add_model, load_model
from xllm.errors import ConfigError, RequestError
from xllm.outputs import CompletionOutput, Delta
from xllm.params import SamplingParams

_CONTROL = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f]")  # a model's text must not steer the terminal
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
        **{
            name: getattr(arguments, name)
            for name in ("temperature", "top_p", "max_tokens", "seed")
        }
    )
    llm = load_model(arguments)
    if not llm.tokenizer.chat_template:
        raise ConfigError(f"{llm.name} has no chat template; try its Instruct variant")
    notes = Console(stderr=True, style="dim", markup=False, highlight=False)
    opening = [{"role": "system", "content": arguments.system}] if arguments.system else []
    history = list(opening)
    for line in _lines(notes):
        if line == "/clear":
            history = list(opening)
            continue
        question = {"role": "user", "content": line}
        try:
            reply, summary = _show(llm.stream_chat([*history, question], params))
        except RequestError as error:
            notes.print(f"{error}" + (" (/clear starts afresh)" if error.code else ""))
            continue
        history += [question, {"role": "assistant", "content": reply}]
        notes.print(summary)
    return 0


def _lines(notes: Console) -> Iterator[str]:
    if interactive := sys.stdin.isatty():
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


def _show(deltas: Generator[Delta, None, None]) -> tuple[str, str]:
    """Print a reply as it comes. Returns its text, and a line about it."""
    reply, times = CompletionOutput(0), [time.perf_counter()]
    with _display(reply) as write, closing(deltas), suppress(KeyboardInterrupt):
        for delta in deltas:
            times.append(time.perf_counter())
            reply.extend(
                evolve(
                    delta,
                    text=_CONTROL.sub("", delta.text),
                    reasoning=_CONTROL.sub("", delta.reasoning),
                )
            )
            write()
    facts = [f"{len(reply.token_ids)} tokens"]
    if len(times) > 2:
        facts += [
            f"{(len(times) - 2) / (times[-1] - times[1]):.1f} tokens/s",
            f"first after {times[1] - times[0]:.2f} s",
        ]
    if reply.finish_reason != "stop":
        facts.append("cut at the limit" if reply.finish_reason else "stopped")
    return reply.text, ", ".join(facts)


@contextmanager
def _display(reply: CompletionOutput) -> Iterator[Callable[[], None]]:
    """Markdown on a terminal, and plain text otherwise. Yields what to call when the reply has grown."""
    console, written = Console(), 0

    def render() -> RenderableType:
        thought = [Text(reply.reasoning, style="dim")] if reply.reasoning else []
        return Group(*thought, Markdown(reply.text, hyperlinks=False))

    def tail() -> RenderableType:
        """The last screenful: lines that have scrolled away cannot be drawn again."""
        narrower = console.options.update_width(
            console.width - 3
        )  # the terminal's echo of Ctrl-C must not wrap
        return SegmentLines(
            console.render_lines(render(), narrower, pad=False)[2 - console.height :],
            new_lines=True,
        )

    def write() -> None:
        nonlocal written
        print(reply.text[written:], end="", flush=True)
        written = len(reply.text)

    if console.is_terminal:
        with Live(console=console, get_renderable=tail, refresh_per_second=8, transient=True):
            yield lambda: None
        console.print(render())
    else:
        yield write
        print()
