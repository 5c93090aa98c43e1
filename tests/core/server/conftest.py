import pytest

from support import puppet
from support.checkpoints import CHAT_TEMPLATE, EOS, write_checkpoint
from support.servers import in_thread
from xllm import LLM


@pytest.fixture(scope="module")
def client(llm):
    with in_thread(llm) as client:
        yield client


@pytest.fixture(scope="session")
def reasoner(tmp_path_factory):
    """Its template shows `<think>` and Mistral's tool calls, whose markers are special tokens."""
    return write_checkpoint(
        tmp_path_factory.mktemp("reasoner"), template="{# </think> [TOOL_CALLS] #}" + CHAT_TEMPLATE
    )


@pytest.fixture
def scripted(order, reasoner):
    """`scripted(text)` returns a client whose next reply the model will write as `text`."""
    with LLM(reasoner, device="puppet") as llm, in_thread(llm) as client:

        def dictate(text):
            puppet.script.clear()
            puppet.script.extend([*llm.tokenizer.encode(text, "script", False), EOS])
            return client

        yield dictate
