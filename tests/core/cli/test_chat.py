"""`xllm chat`."""

import base64
import io
import signal
from types import SimpleNamespace

from PIL import Image

from support import puppet
from support.checkpoints import EOS
from support.servers import in_thread
from support.terminal import Terminal
from xllm.cli.chat.models import Piece
from xllm.cli.chat.session import Session
from xllm.frontend.input_processor import InputProcessor
from xllm.llm import LLM

WITHOUT_TORCH = "import sys; sys.modules['torch'] = None; from xllm.cli import main; main()"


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


def test_ctrl_c_stops_only_the_reply(order, tiny, tmp_path):
    command = ["-m", "xllm", "chat", tiny, "--device=puppet", "--temperature=0", "--no-history"]
    with Terminal(*command, XDG_STATE_HOME=str(tmp_path)) as terminal:
        terminal.until_shown("Ctrl-C stops")
        order("hang")
        erased = terminal.output.count(b"\x1b[2K")
        terminal.answer("Hello\r")
        terminal.until(lambda: terminal.output.count(b"\x1b[2K") > erased + 1)  # it is being drawn
        terminal.process.send_signal(signal.SIGINT)
        terminal.until_shown("stopped")
        order("")
        terminal.answer("/exit\r")
        assert terminal.wait() == 0

    assert b"Starting" in terminal.output
    assert not any("Starting" in line for line in terminal.lines)
    assert not (tmp_path / "xllm").exists()


def test_typed_pasted_and_recalled_messages_reach_a_server(llm, tmp_path, monkeypatch):
    seen = []
    chat = InputProcessor.chat

    def spy(self, messages, *rest, **options):
        seen.append(messages[-1]["content"])
        return chat(self, messages, *rest, **options)

    monkeypatch.setattr(InputProcessor, "chat", spy)
    history = tmp_path / "xllm" / "chat-history"
    with in_thread(llm) as client:
        command = ["-c", WITHOUT_TORCH, "chat", f"--url={client.base_url}", "--max-tokens=2"]
        with Terminal(*command, XDG_STATE_HOME=str(tmp_path)) as terminal:
            terminal.answer("\x1b[200~  one\r/exit\x1b[201~\r")
            terminal.answer("\x1b[A\r")
            terminal.answer("not\rmarked\r")
            terminal.answer("/hlep\r")
            terminal.answer("\x04")
            assert terminal.wait() == 0

    assert seen == ["  one\n/exit", "  one\n/exit", "not\nmarked"]
    assert "There is no command /hlep; /help lists them." in terminal.lines
    assert str(history) in "".join(terminal.lines)
    assert "+marked" in history.read_text()
    assert history.stat().st_mode & 0o777 == 0o600


def test_piped_input_to_a_server_survives_a_refusal(xllm, llm, monkeypatch):
    monkeypatch.setattr("sys.stdin", io.StringIO("word " * llm.config.max_model_len + "\nHello\n"))
    with in_thread(llm, api_key="k") as client:
        flags = ["--url", client.base_url, "--temperature=0", "--max-tokens=3"]
        result = xllm("chat", *flags, "--api-key=k")
        without_key = xllm("chat", *flags)

    assert result.status == 0
    assert "(/clear starts afresh)" in result.errors
    assert "3 tokens" in result.errors
    assert without_key.status == 1
    assert "401" in without_key.errors


def test_an_engine_setting_is_refused_with_a_url(xllm):
    result = xllm("chat", "--url=unused", "--dtype=float32")
    assert "dtype must be set on the server" in result.errors


def test_an_image_goes_with_the_next_message_only(tmp_path, capsys):
    asked = []

    def answer(messages):
        asked.append(messages[-1]["content"])
        yield Piece("Red", tokens=1, finish_reason="stop")

    picture = tmp_path / "a dot.png"
    Image.new("RGB", (3, 2), "red").save(picture)
    lines = ["/image missing.png", f"/image {__file__}", f"/image '{picture}'", "What?", "Why?"]
    Session(SimpleNamespace(answer=answer), None).run_piped(lines)

    [[image, text], second] = asked
    encoded = base64.b64encode(picture.read_bytes()).decode()
    assert image["image_url"]["url"] == f"data:image/png;base64,{encoded}"
    assert text["text"] == "What?"
    assert second == "Why?"
    notes = capsys.readouterr().err
    assert "there is no file 'missing.png'" in notes
    assert "the image is damaged" in notes
