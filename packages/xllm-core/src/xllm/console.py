"""What xllm writes to standard error: logs and progress bars."""

import logging
import sys
from typing import Any

import structlog
from rich.console import Console
from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn, TimeRemainingColumn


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
        logger_factory=structlog.PrintLoggerFactory(sys.stderr),
    )

    cleanup = structlog.stdlib.ProcessorFormatter.remove_processors_meta
    formatter = structlog.stdlib.ProcessorFormatter(processors=[*stamps, cleanup, *renderers])
    handler = logging.StreamHandler()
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


def progress_bar(*, show: bool = True) -> Progress:
    """A progress bar that is drawn on terminals and in notebooks only."""
    console = Console(stderr=True)
    visible = show and (console.is_terminal or console.is_jupyter)
    return Progress(
        TextColumn("{task.description}"),
        BarColumn(),
        TaskProgressColumn(),
        TimeRemainingColumn(),
        console=console,
        disable=not visible,
        transient=True,
        redirect_stdout=False,
        refresh_per_second=4,
    )


def size(count: int) -> str:
    """A number of bytes, for people to read."""
    return f"{count / 2**30:.2f} GiB" if count >= 2**30 else f"{count / 2**20:.1f} MiB"
