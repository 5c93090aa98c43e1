"""Starts one of xllm's own modules as a program."""

import os
import subprocess
import sys
from typing import Any

from xllm.config import TORCH_ENVIRONMENT

# As `python -P -m`, which Python 3.10 lacks: no file in the working directory shadows a module.
_RUN_MODULE = """\
import sys
sys.path[:] = filter(None, sys.path)
import runpy
runpy.run_module(sys.argv.pop(1), run_name="__main__", alter_sys=True)
"""


def start_module(module: str, *arguments: str, **options: Any) -> "subprocess.Popen[bytes]":
    """The child imports what this process would, and the terminal's Ctrl-C does not reach it."""
    environment = {**TORCH_ENVIRONMENT, **os.environ, "PYTHONPATH": os.pathsep.join(sys.path)}
    command = [sys.executable, "-c", _RUN_MODULE, module, *arguments]
    return subprocess.Popen(command, env=environment, start_new_session=True, **options)
