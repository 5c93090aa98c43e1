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
    render: list[Any] = [structlog.processors.format_exc_info, structlog.processors.JSONRenderer()]
    if not json:
        render = [_readable()]
    structlog.configure(
        processors=[*stamps, *render],
        wrapper_class=structlog.make_filtering_bound_logger(level),
        logger_factory=structlog.PrintLoggerFactory(sys.stderr),
    )
    handler = logging.StreamHandler()
    cleanup = structlog.stdlib.ProcessorFormatter.remove_processors_meta
    handler.setFormatter(
        structlog.stdlib.ProcessorFormatter(processors=[*stamps, cleanup, *render])
    )
    logging.basicConfig(handlers=[handler], level=logging.WARNING, force=True)
    logging.captureWarnings(True)


def _readable() -> Any:
    plain = structlog.dev.plain_traceback  # the rich one prints local variables, and so prompts
    return structlog.dev.ConsoleRenderer(
        colors=sys.stderr.isatty(), exception_formatter=plain, sort_keys=False
    )


class _Logger:
    """structlog's logger if the program has configured it, and otherwise one that leaves standard output alone."""

    def __getattr__(self, method: str) -> Any:
        if structlog.is_configured():
            return getattr(structlog.get_logger(), method)
        quiet = structlog.make_filtering_bound_logger(logging.WARNING)
        steps = [structlog.processors.add_log_level, _readable()]
        return getattr(
            structlog.wrap_logger(structlog.PrintLogger(sys.stderr), steps, quiet), method
        )


log = _Logger()


def progress_bar(*, show: bool = True) -> Progress:
    """Drawn on terminals and in notebooks only."""
    console = Console(stderr=True)
    columns = (
        TextColumn("{task.description}"),
        BarColumn(),
        TaskProgressColumn(),
        TimeRemainingColumn(),
    )
    visible = show and (console.is_terminal or console.is_jupyter)
    return Progress(
        *columns,
        console=console,
        disable=not visible,
        transient=True,
        redirect_stdout=False,
        refresh_per_second=4,
    )


def size(count: int) -> str:
    return f"{count / 2**30:.2f} GiB" if count >= 2**30 else f"{count / 2**20:.1f} MiB"
