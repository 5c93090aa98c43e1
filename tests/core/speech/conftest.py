import pytest

from support.speech import write_whisper
from xllm import LLM


@pytest.fixture(scope="session")
def whisper_folder(tmp_path_factory):
    return write_whisper(tmp_path_factory.mktemp("whisper"))


@pytest.fixture(scope="session")
def whisper(whisper_folder):
    """A tiny Whisper with random weights, on the CPU backend."""
    with LLM(whisper_folder, device="cpu", dtype="float32", max_cache_size=2**22) as loaded:
        yield loaded
