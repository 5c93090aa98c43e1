import os
from contextlib import ExitStack, closing

import pytest

from support.accelerators import device_fixture, on_hardware
from xllm.backend.active import Backend
from xllm.backend.discovery import discover, select
from xllm.worker.selfcheck.compare import Comparison

if not on_hardware("cuda"):
    os.environ["TRITON_INTERPRET"] = "1"

device = device_fixture("cuda")


@pytest.fixture
def comparison_for(device):
    """`comparison_for(dtype)` runs the backend's ops on host tensors, and compares results."""
    with ExitStack() as stack:

        def make(dtype, *, batch_invariant=False, **options):
            plugin, index = select(discover(), device, options={device: options})
            backend = Backend(plugin, index, dtype, batch_invariant=batch_invariant)
            return Comparison(stack.enter_context(closing(backend)))

        yield make
