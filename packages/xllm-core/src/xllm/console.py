"""What xllm writes to standard error: logs, progress bars and the display of a start."""

import logging
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, TextIO, cast

import structlog
from rich.console import Console, Group, RenderableType
from rich.live import Live
from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn, TimeRemainingColumn
from rich.progress_bar import ProgressBar
from rich.spinner import Spinner
from rich.table import Table
from rich.text import Text

from xllm.waits import Wait, current_waits

_REFRESHES_PER_SECOND = 4
_BAR_COLUMNS = 20
_showing_waits = threading.Lock()


class _CurrentStderr:
    """`sys.stderr` at each write. A display stands in for it, to print lines above itself."""

    def __getattr__(self, name: str) -> Any:
        return getattr(sys.stderr, name)


_STDERR = cast(TextIO, _CurrentStderr())


def configure_logging(level: str = "info", *, json: bool = False) -> None:
    """Set up structlog, and send the `logging` records of libraries through it."""
    stamps: list[Any] = [
        structlog.processors.add_log_level,
        structlog.processors.TimeStamper("iso" if json else "%X"),
    ]
    renderers: list[Any]
    if json:
        renderers = [structlog.processors.format_exc_info, structlog.processors.JSONRenderer()]
    else:
        renderers = [_text_renderer()]
    structlog.configure(
        processors=[*stamps, *renderers],
        wrapper_class=structlog.make_filtering_bound_logger(level),
        logger_factory=structlog.PrintLoggerFactory(_STDERR),
    )

    cleanup = structlog.stdlib.ProcessorFormatter.remove_processors_meta
    formatter = structlog.stdlib.ProcessorFormatter(processors=[*stamps, cleanup, *renderers])
    handler = logging.StreamHandler(_STDERR)
    handler.setFormatter(formatter)
    logging.basicConfig(handlers=[handler], level=logging.WARNING, force=True)
    logging.captureWarnings(True)


def _text_renderer() -> Any:
    return structlog.dev.ConsoleRenderer(
        colors=sys.stderr.isatty(),
        # The rich traceback prints local variables, and so prompts.
        exception_formatter=structlog.dev.plain_traceback,
        sort_keys=False,
    )


class _Logger:
    """structlog's logger if the program has configured it. Otherwise warnings go to stderr.

    Left to itself, structlog would write everything to standard output.
    """

    def __getattr__(self, method: str) -> Any:
        if structlog.is_configured():
            return getattr(structlog.get_logger(), method)
        logger = structlog.wrap_logger(
            structlog.PrintLogger(sys.stderr),
            processors=[structlog.processors.add_log_level, _text_renderer()],
            wrapper_class=structlog.make_filtering_bound_logger(logging.WARNING),
        )
        return getattr(logger, method)


log = _Logger()


def _can_draw(console: Console) -> bool:
    """On terminals and in notebooks, unless the logs there are JSON."""
    processors = structlog.get_config()["processors"]
    if any(isinstance(each, structlog.processors.JSONRenderer) for each in processors):
        return False
    return console.is_jupyter or (console.is_interactive and console.file.isatty())


def progress_bar(*, show: bool = True) -> Progress:
    """A progress bar that is drawn on terminals and in notebooks only."""
    console = Console(stderr=True, soft_wrap=True)
    return Progress(
        TextColumn("{task.description}"),
        BarColumn(),
        TaskProgressColumn(),
        TimeRemainingColumn(),
        console=console,
        disable=not (show and _can_draw(console)),
        transient=True,
        redirect_stdout=False,
        refresh_per_second=_REFRESHES_PER_SECOND,
    )


@contextmanager
def showing_waits(title: str, *, show: bool = True) -> Iterator[None]:
    """Draw what the block waits for, and erase it afterwards. One inside another adds nothing."""
    console = Console(stderr=True, soft_wrap=True)  # so that a log line stays one line
    if not (show and _can_draw(console) and _showing_waits.acquire(blocking=False)):
        yield
        return

    spinner = Spinner("dots")
    started = time.monotonic()

    def display() -> RenderableType:
        now = time.monotonic()
        heading = Table.grid(padding=(0, 1))
        heading.add_row(spinner.render(now), _line(title), _line(f"{now - started:.0f} s", "dim"))
        return Group(heading, wait_lines())

    try:
        with Live(
            console=console,
            get_renderable=display,
            transient=True,
            redirect_stdout=False,
            refresh_per_second=_REFRESHES_PER_SECOND,
        ):
            console.show_cursor()  # or a start that is killed would leave it hidden
            yield
    finally:
        _showing_waits.release()


def wait_lines() -> RenderableType:
    """A line for each thing that this process is waiting for."""
    return Group(*map(_wait_line, current_waits()))


def _wait_line(wait: Wait) -> RenderableType:
    cells: list[RenderableType] = [_line(f"  {wait.what}", "dim")]
    if wait.total:
        done = min(wait.done, wait.total)
        amount = (
            f"{size(done)} of {size(wait.total)}" if wait.in_bytes else f"{done / wait.total:.0%}"
        )
        cells += [ProgressBar(wait.total, done, width=_BAR_COLUMNS), _line(amount, "dim")]

    line = Table.grid(padding=(0, 1))
    line.add_row(*cells)
    return line


def _line(text: str, style: str = "") -> Text:
    return Text(text, style, no_wrap=True, overflow="ellipsis")


def size(count: int) -> str:
    """A number of bytes, for people to read."""
    return f"{count / 2**30:.2f} GiB" if count >= 2**30 else f"{count / 2**20:.1f} MiB"
