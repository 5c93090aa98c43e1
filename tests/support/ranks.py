"""Ranks over real gloo connections, but as threads, which start far sooner than processes."""

import gc
import socket
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from unittest import mock

from xllm import LLM
from xllm.checkpoint.weights import Weights


@contextmanager
def reading_about_half():
    """Checks that this process, as one of two ranks, reads about half of the parameters."""
    with mock.patch.object(Weights, "read", autospec=True, side_effect=Weights.read) as read:
        yield
    weights = read.call_args_list[0].args[0]
    assert 0.42 < weights.loaded / weights.stored < 0.58


def free_address():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return f"127.0.0.1:{listener.getsockname()[1]}"


@contextmanager
def as_threads(model, ranks, **settings):
    settings = {
        "nnodes": ranks,
        "master_node_addr": free_address(),
        "max_cache_size": 2**22,
        **settings,
    }
    with ThreadPoolExecutor(ranks) as pool:
        followers = [
            pool.submit(LLM, model, node_rank=rank, **settings) for rank in range(1, ranks)
        ]
        with LLM(model, **settings) as llm:
            yield llm
    gc.unfreeze()
    assert [follower.exception().code for follower in followers] == [0] * (ranks - 1)
