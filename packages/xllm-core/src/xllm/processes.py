"""Starts one of xllm's own modules as a program."""

import os
import subprocess
import sys
from typing import Any

from xllm.config import TORCH_ENVIRONMENT


def start_module(module: str, *arguments: str, **options: Any) -> "subprocess.Popen[bytes]":
    """The child imports what this process would, and the terminal's Ctrl-C does not reach it."""
    environment = {
        **TORCH_ENVIRONMENT,
        **os.environ,
        "PYTHONPATH": os.pathsep.join(sys.path),
        "PYTHONSAFEPATH": "1",
    }
    command = [sys.executable, "-m", module, *arguments]
    return subprocess.Popen(command, env=environment, start_new_session=True, **options)
