"""A backend that tests steer: it can dictate tokens, slow down, hang or report an error."""

import os
import time
from collections import deque
from pathlib import Path

import torch

from xllm.backend import Capabilities, Detection, HostStream, hookimpl
from xllm.backend.reference.sampler import sample
from xllm.console import log

API_VERSION = 1
script = deque()
"""The next tokens, whoever asks for them."""


@hookimpl
def xllm_detect():
    capabilities = Capabilities(own_process=True)
    return Detection(priority=-5, devices=("puppet",), capabilities=capabilities)


@hookimpl
def xllm_activate():
    log.info("puppet activated", pid=os.getpid())


@hookimpl
def xllm_sampler():
    def dictate(logits, batch):
        sampled = sample(logits, batch)
        return (
            sampled._replace(tokens=torch.full_like(sampled.tokens, script.popleft()))
            if script
            else sampled
        )

    return dictate


@hookimpl
def xllm_stream():
    return Stream()


class Stream(HostStream):
    """Obeys the file that PUPPET names, so that it can be steered in another process too."""

    def wait(self, event):
        while (order := self._order()) == "hang":
            time.sleep(0.01)
        if order == "fail":
            raise RuntimeError("uncorrectable ECC error")
        if order == "slow":
            time.sleep(0.02)

    @staticmethod
    def _order():
        path = Path(os.environ.get("PUPPET", "no orders"))
        return path.read_text() if path.exists() else ""
