import gc
import logging
from typing import NamedTuple

import pytest

from xllm import cli


class Outcome(NamedTuple):
    status: int
    out: str
    errors: str


@pytest.fixture
def xllm(capsys):
    """Runs the command in this process. Returns its exit status, output and errors."""

    def run(*words):
        capsys.readouterr()
        try:
            status = cli.run(list(map(str, words)))
        except SystemExit as stop:
            status = stop.code
        return Outcome(status, *capsys.readouterr())

    handlers = logging.root.handlers[:]
    yield run
    logging.root.handlers[:] = handlers
    gc.unfreeze()
