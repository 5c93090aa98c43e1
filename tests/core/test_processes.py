"""Child processes import what their parent would."""

import sys
from subprocess import PIPE

from xllm.processes import start_module


def test_a_file_in_the_working_directory_does_not_shadow_a_module(tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "path", list(filter(None, sys.path)))
    (tmp_path / "json.py").write_text("raise SystemExit('shadowed')")

    with start_module("json.tool", "--compact", cwd=tmp_path, stdin=PIPE, stdout=PIPE) as child:
        output, _ = child.communicate(b"[1, 2]")
    assert output == b"[1,2]\n"
