import pytest

from xllm.backend.active import Backend
from xllm.backend.discovery import discover, select


@pytest.fixture(scope="session")
def backend():
    """The CPU backend with bfloat16 weights, which x86 multiplies as integers."""
    return Backend(*select(discover(), "cpu"), "bfloat16")
