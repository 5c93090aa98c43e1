import os
import sys

import pytest
import structlog
import torch
from hypothesis import HealthCheck, settings

from support import checkpoints, plugins, puppet
from xllm import LLM

settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=100,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")
if "PYTEST_XDIST_WORKER" in os.environ:
    torch.set_num_threads(1)


@pytest.fixture(autouse=True)
def _clean_settings(monkeypatch):
    for name in ("XLLM_DEVICE", "XLLM_API_KEY", "XLLM_API_KEYS", "XLLM_ADMIN_KEY"):
        monkeypatch.delenv(name, raising=False)
    yield
    structlog.reset_defaults()
    puppet.script.clear()


@pytest.fixture(scope="session", autouse=True)
def _no_precompilers():
    """Else the first test with a CPU engine would have processes that it did not ask for."""
    from xllm_cpu.jit.compiler import note_start

    note_start()


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    """The folder of a tiny Llama with random weights."""
    return checkpoints.write_checkpoint(tmp_path_factory.mktemp("models") / "tiny")


@pytest.fixture(scope="session")
def llm(tiny):
    """That model on the reference backend."""
    with LLM(tiny, device="reference", max_cache_size=2**24) as loaded:
        yield loaded


@pytest.fixture
def install(tmp_path, monkeypatch):
    """`install(name, source)` makes a plugin visible for this test."""
    folder = tmp_path / "plugins"

    def write(name, *arguments, **options):
        plugins.write_plugin(folder, name, *arguments, **options)
        sys.modules.pop(f"plugin_{name}", None)
        monkeypatch.syspath_prepend(folder)

    return write


@pytest.fixture
def order(tmp_path, monkeypatch):
    """Installs the puppet backend. `order(word)` steers its stream."""
    plugins.register(tmp_path / "puppet", "puppet", puppet.__name__)
    monkeypatch.syspath_prepend(tmp_path / "puppet")
    monkeypatch.setenv("PUPPET", str(tmp_path / "orders"))
    return (tmp_path / "orders").write_text
