"""The line editor of a chat, and its history file."""

import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, redirect_stderr, suppress
from pathlib import Path
from typing import TextIO, cast

import platformdirs
from prompt_toolkit import PromptSession
from prompt_toolkit.application import create_app_session
from prompt_toolkit.completion import NestedCompleter, PathCompleter
from prompt_toolkit.enums import DEFAULT_BUFFER
from prompt_toolkit.filters import has_focus
from prompt_toolkit.history import FileHistory
from prompt_toolkit.key_binding import KeyBindings, KeyPressEvent
from prompt_toolkit.keys import Keys
from prompt_toolkit.output import create_output
from prompt_toolkit.patch_stdout import StdoutProxy
from prompt_toolkit.shortcuts import CompleteStyle

from xllm.console import log
from xllm.errors import describe


class Prompt:
    """Reads what the user types or pastes."""

    def __init__(self, commands: Sequence[str], *, keep_history: bool) -> None:
        history = _open_history() if keep_history else None
        self.history_file = history.path if history else None

        completions = dict.fromkeys(commands) | {"/image": PathCompleter(expanduser=True)}
        self._output = create_output(always_prefer_tty=True)  # replies may be going to a pipe
        self._session: PromptSession[str] = PromptSession(
            "> ",
            history=history,
            key_bindings=_key_bindings(),
            completer=NestedCompleter(completions),
            complete_style=CompleteStyle.READLINE_LIKE,
            complete_while_typing=False,
            output=self._output,
        )

    def read(self) -> str:
        """Raises `EOFError` on Ctrl-D and `KeyboardInterrupt` on Ctrl-C."""
        with create_app_session(output=self._output), _logs_above_the_prompt():
            return self._session.prompt()


@contextmanager
def _logs_above_the_prompt() -> Iterator[None]:
    if not sys.stderr.isatty():
        yield
        return
    with StdoutProxy(raw=True) as proxy, redirect_stderr(cast(TextIO, proxy)):
        yield


def _key_bindings() -> KeyBindings:
    bindings = KeyBindings()

    @bindings.add("escape", "enter")
    def new_line(event: KeyPressEvent) -> None:
        event.current_buffer.insert_text("\n")

    @bindings.add("enter", filter=has_focus(DEFAULT_BUFFER))
    def send(event: KeyPressEvent) -> None:
        # The terminal does not mark a paste that came before the prompt, but more of it follows.
        waiting = event.app.key_processor.input_queue
        if any(press.key != Keys.CPRResponse for press in waiting):
            new_line(event)
        else:
            event.current_buffer.validate_and_handle()

    return bindings


class _PrivateHistory(FileHistory):
    """A history file that only its owner can read, even if it is deleted during a chat."""

    def __init__(self, path: Path) -> None:
        super().__init__(path)
        self.path = path
        self._create()

    def store_string(self, string: str) -> None:
        with suppress(OSError):  # a full disk must not end the chat
            self._create()
            super().store_string(string)

    def _create(self) -> None:
        self.path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        self.path.touch(mode=0o600)
        self.path.chmod(0o600)


def _open_history() -> _PrivateHistory | None:
    try:
        # Without a home, `expanduser` raises where platformdirs has left a `~`.
        return _PrivateHistory(platformdirs.user_state_path("xllm").expanduser() / "chat-history")
    except (OSError, RuntimeError) as error:
        log.warning("typed lines are not saved", reason=describe(error))
        return None
