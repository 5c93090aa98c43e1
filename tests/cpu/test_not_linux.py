"""Nothing needs Linux: a server on two ranks starts and answers without what only Linux has."""

import shutil
import subprocess
import sys
from pathlib import Path

import support.servers
from support.servers import as_process, child_environment

NOT_LINUX = Path(support.servers.__file__).with_name("not_linux.py")


def test_a_server_on_two_ranks_follows_a_grammar(tiny, tmp_path, monkeypatch):
    shutil.copy(NOT_LINUX, tmp_path / "sitecustomize.py")
    monkeypatch.syspath_prepend(tmp_path)
    probe = [sys.executable, "-c", "import os; print(hasattr(os, 'sched_getaffinity'))"]
    assert subprocess.check_output(probe, env=child_environment(), text=True) == "False\n"

    with as_process(tmp_path / "log", tiny, "--device=cpu", "--tp-size=2") as (_, client):
        reply = client.post("/v1/completions", json={"prompt": "a", "regex": "yes"})
        health = client.get("/health")

    assert reply.json()["choices"][0]["text"] == "yes"
    assert health.status_code == 200
