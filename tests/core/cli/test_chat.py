"""`xllm chat`."""

import io
import os
import pty
import re
import select
import signal
import subprocess
import sys

from support import puppet
from support.checkpoints import EOS
from support.servers import child_environment, until
from xllm.llm import LLM


def test_history_is_kept_until_cleared_and_replies_cannot_steer_the_terminal(
    xllm, order, tiny, llm, monkeypatch
):
    seen = []
    stream_chat = LLM.stream_chat

    def spy(self, messages, params):
        seen.append([message["content"] for message in messages])
        puppet.script.extend([*llm.tokenizer.encode("A\x1b[2J", "script", False), EOS])
        return stream_chat(self, messages, params)

    monkeypatch.setattr(LLM, "stream_chat", spy)
    monkeypatch.setattr(
        "sys.stdin", io.StringIO("\ufeffone\r\n\r\ntwo\n/clear\nthree\n/exit\nfour\n")
    )
    status, out, errors = xllm("chat", tiny, "--device=puppet", "--system=S")
    assert status == 0
    assert out == "A[2J\n" * 3
    assert errors.count("tokens/s") == 3
    assert seen == [["S", "one"], ["S", "one", "A[2J", "two"], ["S", "three"]]


def test_a_terminal_shows_text_that_looks_like_markup(xllm, order, tiny, llm, monkeypatch):
    reply = "**Use** List<String> and __init__"
    stream_chat = LLM.stream_chat

    def scripted(self, messages, params):
        puppet.script.extend([*llm.tokenizer.encode(reply, "script", False), EOS])
        return stream_chat(self, messages, params)

    monkeypatch.setattr(LLM, "stream_chat", scripted)
    monkeypatch.setattr("sys.stdin", io.StringIO("one\n"))
    monkeypatch.setenv("FORCE_COLOR", "1")
    monkeypatch.setenv("TERM", "xterm")
    _, out, _ = xllm("chat", tiny, "--device=puppet")
    assert "\x1b[1mUse\x1b[0m List<String> and __init__" in out


def test_ctrl_c_stops_only_the_reply(order, tiny):
    ours, theirs = pty.openpty()
    screen = bytearray()

    def shown(pattern, count=1):
        if select.select([ours], [], [], 0)[0]:
            screen.extend(os.read(ours, 65536))
        return len(re.findall(pattern, screen)) >= count

    command = [sys.executable, "-m", "xllm", "chat", tiny, "--device=puppet", "--temperature=0"]
    environment = child_environment() | {"TERM": "xterm"}
    with subprocess.Popen(
        command, stdin=theirs, stdout=theirs, stderr=theirs, env=environment
    ) as process:
        try:
            until(lambda: shown(b"Ctrl-C stops"), 120)
            order("hang")
            screen.clear()
            os.write(ours, b"Hello\n")
            until(lambda: shown(rb"\x1b\[2K", 2))  # the reply is being drawn
            process.send_signal(signal.SIGINT)
            until(lambda: shown(b"stopped"))
            order("")
            os.write(ours, b"/exit\n")
            assert process.wait(30) == 0
        finally:
            process.kill()
