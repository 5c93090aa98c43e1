"""A conversation, and the commands that steer it."""

import base64
import mimetypes
import os
import re
import shlex
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING

from rich.console import Console

from xllm.cli.chat.models import ChatModel, Message
from xllm.cli.chat.reply import printable, show_reply
from xllm.errors import TOO_LONG, RequestError
from xllm.frontend.images import MAX_BYTES, ImageFile
from xllm.remote import ServerError

if TYPE_CHECKING:
    from xllm.cli.chat.prompt import Prompt

COMMAND_NAMES = ("/image", "/clear", "/help", "/exit")
_HINT = "Ctrl-C stops a reply, Ctrl-D leaves, and /help lists the rest."
_HELP = """\
/image FILE       attach an image to the next message
/clear            forget the conversation
/exit, Ctrl-D     leave
Ctrl-C            stop a reply, or drop what you have typed
Alt-Enter         start a new line; a pasted block is one message too
Up, Down, Ctrl-R  recall or search earlier messages
Tab               complete a command or a file's name"""
_REFUSALS = (400, 413)
"""Statuses that blame one message, as a `RequestError` does."""


class Session:
    """Replies go to standard output, and all else to standard error."""

    def __init__(self, model: ChatModel, system: str | None) -> None:
        self._model = model
        self._opening: list[Message] = [{"role": "system", "content": system}] if system else []
        self._turns: list[Message] = []
        self._images: list[Message] = []
        self._console = Console(
            stderr=True, style="dim", markup=False, highlight=False, emoji=False, soft_wrap=True
        )

    def run_piped(self, lines: Iterable[str]) -> None:
        """Each line is a message or a command."""
        for line in lines:
            if not self._take(line.removeprefix("\ufeff").strip()):
                return

    def run_typed(self, prompt: "Prompt") -> None:
        self._note(f"Chatting with {self._model.name}.\n{_HINT}")
        if prompt.history_file:
            self._note(f"What you type is saved in {prompt.history_file}")

        while True:
            try:
                text = _trimmed(prompt.read())
                if re.fullmatch(r"/[a-z]+", text) and text not in (*COMMAND_NAMES, "/quit"):
                    self._note(f"There is no command {text}; /help lists them.")
                elif not self._take(text):
                    return
            except EOFError:
                return
            except KeyboardInterrupt:
                self._note(_HINT)
            except ServerError as error:  # the conversation outlasts a restart of the server
                self._note(str(error))

    def _take(self, text: str) -> bool:
        """Obey a command, or send a message. Returns whether to go on."""
        word, _, argument = text.partition(" ")
        if text in ("/exit", "/quit"):
            return False

        if text == "/help":
            self._note(_HELP)
        elif text == "/clear":
            self._turns = []
            self._images = []
        elif word == "/image" and "\n" not in text:
            self._attach(argument.strip())
        elif text:
            self._send(text)
        return True

    def _attach(self, name: str) -> None:
        try:
            path = _existing_file(name)
            with path.open("rb") as file:
                data = file.read(MAX_BYTES + 1)
            if len(data) > MAX_BYTES:
                raise RequestError(name, f"the image is larger than {MAX_BYTES // 2**20} MiB")
            width, height = ImageFile(name, data).size()
        except (RequestError, OSError) as error:
            self._note(str(error))
            return

        media_type = mimetypes.guess_type(path)[0] or "image/png"
        url = f"data:{media_type};base64,{base64.b64encode(data).decode()}"
        self._images.append({"type": "image_url", "image_url": {"url": url}})
        self._note(f"{path.name} ({width} by {height}) goes with your next message.")

    def _send(self, text: str) -> None:
        """A message that is refused is forgotten, with its images."""
        images = self._images
        self._images = []
        content = [*images, {"type": "text", "text": text}] if images else text
        question = {"role": "user", "content": content}
        try:
            reply = show_reply(self._model.answer([*self._opening, *self._turns, question]))
        except (RequestError, ServerError) as error:
            if isinstance(error, ServerError) and error.status not in _REFUSALS:
                raise
            hint = " (/clear starts afresh)" if error.code == TOO_LONG else ""
            self._note(f"{error}{hint}")
            return
        self._turns += [question, {"role": "assistant", "content": reply.text}]
        self._note(reply.summary())

    def _note(self, text: str) -> None:
        self._console.print(printable(text))


def _trimmed(text: str) -> str:
    """A block keeps the indent of its first line."""
    return text.rstrip().lstrip("\n") if "\n" in text.strip() else text.strip()


def _existing_file(name: str) -> Path:
    """The name is as it stands, or quoted as by a terminal onto which the file was dragged."""
    spellings = [name]
    with suppress(ValueError):
        spellings.append(" ".join(shlex.split(name)))

    for spelling in spellings:
        path = Path(os.path.expanduser(spelling))  # noqa: PTH111  # which raises on `~nobody`
        if path.is_file():
            return path
    raise RequestError("/image", f"there is no file {name!r}" if name else "name a file")
