"""Stages of a validation that end in each possible way."""

import ctypes
import subprocess
import sys
import time

from xllm.validation.stage import Finding


def crashes(job):
    yield Finding("before", 1.0)
    ctypes.string_at(0)


def hangs(job):
    server = subprocess.Popen([sys.executable, "-c", "import time; time.sleep(600)"])
    yield Finding("server", server.pid)
    time.sleep(600)


def raises(job):
    yield Finding("before", 2.0)
    raise RuntimeError("planted fault")


def adds_up(job):
    yield Finding("sum", job.earlier["crashes: before"] + job.earlier["raises: before"])
