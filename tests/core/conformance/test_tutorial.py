"""docs/writing-a-backend.md, run as it is written, in an environment of its own."""

import os
import re
import site
import subprocess
import sys
import sysconfig
from pathlib import Path

import pytest

from xllm import conformance


@pytest.fixture
def shell(tmp_path):
    """Its environment sees the packages of this one, and keeps what it installs to itself."""
    env = tmp_path / "env"
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", env], check=True)
    packages = Path(sysconfig.get_path("purelib", vars={"base": env}))
    parent = site.getsitepackages()[0]
    (packages / "parent.pth").write_text(f"import site; site.addsitedir({parent!r})")
    for tool in ("pip", "xllm", "nox"):
        (env / "bin" / tool).write_text(f'#!/bin/sh\nexec {env}/bin/python -m {tool} "$@"\n')
        (env / "bin" / tool).chmod(0o755)

    def run(script):
        environment = {**os.environ, "PATH": f"{env}/bin:{os.environ['PATH']}", "COLUMNS": "200"}
        result = subprocess.run(
            ["sh", "-ec", script], cwd=tmp_path, env=environment, capture_output=True, text=True
        )
        assert result.returncode == 0, result.stdout + result.stderr
        return result.stdout

    return run


def test_from_nothing_to_attention_and_graphs(shell, tmp_path, request):
    page = (request.config.rootpath / "docs" / "writing-a-backend.md").read_text()
    [(_, generate), *blocks] = re.findall(r"```(\w+)\n(.*?)```", page, re.DOTALL)

    assert re.search(r"acme +-1 +available", shell(generate))
    sources = tmp_path.glob("xllm-acme/src/**/*.py")
    assert sum(len(path.read_text().splitlines()) for path in sources) < 60
    assert f"{len(conformance.CHECKS)} passed" in shell("cd xllm-acme && nox -s acme")

    passed = []
    for language, code in blocks:
        if language == "python":
            (tmp_path / code.split()[1]).write_text(code)
        else:
            passed.append(set(re.findall(r"(\w+) +passed", shell(code))))
    assert passed == [{"norm", "model"}, {"norm", "model", "attention", "graphs"}]


@pytest.mark.parametrize("name", ["Acme", "../up", "a-b", "reference", "taken"])
def test_a_bad_name_writes_nothing(xllm, tmp_path, monkeypatch, name):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "xllm-taken").mkdir()
    status, _, _ = xllm("backend", "new", name)
    assert status == 1
    assert [path.name for path in tmp_path.rglob("*")] == ["xllm-taken"]
