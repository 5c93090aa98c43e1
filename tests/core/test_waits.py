"""The display of a start."""

import json
import subprocess
import sys
from multiprocessing import Pipe

from support.servers import child_environment
from support.terminal import Terminal
from xllm.backend import DiskCache
from xllm.checkpoint.hub import _bar_that_feeds
from xllm.client import link
from xllm.waits import Wait, current_waits

START = """
import logging, sys
from xllm.console import configure_logging, log, showing_waits
from xllm.waits import waiting_for

configure_logging(json="json" in sys.argv)
with showing_waits("Starting [model]"), waiting_for("Loading weights", 4) as wait:
    wait.reach(1)
    sys.stdin.readline()
    log.info("ours")
    logging.warning("a library's")
"""


def test_the_display_leaves_only_the_logs_behind():
    with Terminal("-c", START) as terminal:
        terminal.until_shown("25%")
        terminal.until_shown("Starting [model]")
        terminal.type("\x04")
        assert terminal.wait() == 0

    [ours, theirs] = terminal.lines
    assert ours.endswith("] ours")
    assert theirs.endswith("] a library's")


def test_nothing_is_drawn_among_json_logs():
    with Terminal("-c", START, "json") as terminal:
        terminal.type("\x04")
        assert terminal.wait() == 0
    events = [json.loads(line)["event"] for line in terminal.output.splitlines()]
    assert events == ["ours", "a library's"]


def test_nothing_is_drawn_into_a_pipe_even_if_colour_is_forced():
    environment = child_environment() | {"FORCE_COLOR": "1", "TERM": "xterm"}
    command = [sys.executable, "-c", START]
    result = subprocess.run(command, input=b"", capture_output=True, env=environment, check=True)
    assert b"\x1b" not in result.stderr


def test_a_download_counts_bytes_and_not_files():
    wait = Wait("Downloading")
    bar = _bar_that_feeds(wait)
    received = bar(total=120, unit="B")
    written = bar(total=100, unit="B")
    received.update(30)
    written.update(10)
    bar(total=50).update(40)
    assert wait == Wait("Downloading", done=30, total=100, in_bytes=True)


def test_a_claim_on_the_disk_cache_is_a_wait(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    wait = Wait("Compiling acme kernels, for later starts too")
    with DiskCache("acme", "1").claim("key", patience=0):
        assert wait in current_waits()
    assert wait not in current_waits()


def test_a_heartbeat_carries_the_waits():
    ours, theirs = map(link.Link, Pipe())
    heartbeat = link.Heartbeat(0.0, [Wait("Loading weights", 1, 4)])
    ours.send(link.pack(heartbeat))
    assert theirs.receive() == (heartbeat, 0)
