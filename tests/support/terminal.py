"""A Python program on a terminal of 80 columns, and what its screen shows."""

import os
import pty
import select
import subprocess
import sys

import pyte

from support.servers import child_environment, until

_PROMPT_OPENS = b"\x1b[?2004h"  # bracketed paste is turned on


class Terminal:
    def __init__(self, *arguments, **variables):
        self._ours, self._theirs = pty.openpty()
        self.output = bytearray()
        self._answered = 0
        self._screen = pyte.Screen(80, 60)
        self._screen.write_process_input = self.type
        self._stream = pyte.ByteStream(self._screen)

        terminal = {"TERM": "xterm", "COLUMNS": "80", "LINES": "60"}
        self.process = subprocess.Popen(
            [sys.executable, *map(str, arguments)],
            stdin=self._theirs,
            stdout=self._theirs,
            stderr=self._theirs,
            env=child_environment() | terminal | variables,
        )

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.process.kill()
        self.process.wait()
        os.close(self._ours)
        os.close(self._theirs)

    @property
    def lines(self):
        return [line.rstrip() for line in self._screen.display if line.strip()]

    def type(self, keys):
        os.write(self._ours, keys.encode())

    def until(self, condition):
        until(lambda: self._read() or condition(), 120)

    def until_shown(self, text):
        self.until(lambda: any(text in line for line in self.lines))

    def answer(self, keys):
        """Type at the next prompt, once it is drawn."""
        self._answered += 1
        self.until(lambda: self.output.count(_PROMPT_OPENS) >= self._answered)
        self.until(lambda: self.lines[-1:] == [">"])
        self.type(keys)

    def wait(self):
        self.until(lambda: self.process.poll() is not None)
        self._read()
        return self.process.returncode

    def _read(self):
        while select.select([self._ours], [], [], 0)[0]:
            data = os.read(self._ours, 65536)
            self.output += data
            self._stream.feed(data)
