import gc
import logging

import pytest

from xllm import cli


@pytest.fixture
def xllm(capsys):
    """Runs the command in this process. Returns its exit status, output and errors."""

    def run(*words):
        capsys.readouterr()
        try:
            status = cli.run(list(map(str, words)))
        except SystemExit as leaving:
            status = leaving.code
        return status, *capsys.readouterr()

    handlers = logging.root.handlers[:]
    yield run
    logging.root.handlers[:] = handlers
    gc.unfreeze()
