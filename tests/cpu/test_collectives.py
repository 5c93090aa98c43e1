"""Exchanges between ranks, which are threads here: through shared memory, and without it."""

import gc
import os
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import psutil
import pytest
import torch
from torch import distributed

from xllm.conformance.collectives import _loopback_group
from xllm_cpu import shared_memory
from xllm_cpu.collectives import DirectCollectives, SharedCollectives, collectives_for
from xllm_cpu.kernels import exchange
from xllm_cpu.launcher import Launcher

WIDTHS = [5, 70]
TERMS = torch.randn(2, 9, 37, generator=torch.Generator().manual_seed(0))
WHOLE = torch.arange(3.0 * sum(WIDTHS)).view(3, -1)


def on_both(work, *arguments):
    with ThreadPoolExecutor(2) as threads:
        return list(threads.map(work, *arguments))


def connect():
    store = distributed.HashStore()
    return on_both(lambda rank: collectives_for(Launcher(2), _loopback_group(store, rank)), (0, 1))


def check_exchanges(ranks):
    for _ in range(3):  # each slot is used again
        sums = on_both(lambda rank, x: rank.sum(x), ranks, TERMS.clone())
        assert torch.equal(sums[0], TERMS[0] + TERMS[1])
        assert torch.equal(sums[1], sums[0])

        wholes = on_both(lambda rank, x: rank.gather(x, WIDTHS), ranks, WHOLE.split(WIDTHS, dim=1))
        assert torch.equal(wholes[0], WHOLE)
        assert torch.equal(wholes[1], WHOLE)


@pytest.mark.parametrize("slot_floats", [1024, 64], ids=["whole", "in pieces"])
def test_ranks_on_one_machine_share_memory(slot_floats, monkeypatch):
    monkeypatch.setattr(exchange, "_SLOT_FLOATS", slot_floats)
    ranks = connect()

    assert [type(rank) for rank in ranks] == [SharedCollectives] * 2
    check_exchanges(ranks)


def test_a_rank_on_another_machine_makes_all_send(monkeypatch):
    """Its process number and descriptors exist here too, but they are not its own."""
    make_offer = shared_memory._make_offer
    changes = [{"nonce": 1}, {}]
    monkeypatch.setattr(
        shared_memory, "_make_offer", lambda *each: make_offer(*each)._replace(**changes.pop())
    )
    ranks = connect()

    assert [type(rank) for rank in ranks] == [DirectCollectives] * 2
    check_exchanges(ranks)


def test_without_anonymous_files_all_send(monkeypatch):
    monkeypatch.delattr(os, "memfd_create")

    assert [type(rank) for rank in connect()] == [DirectCollectives] * 2


def test_a_rank_that_has_gone_is_noticed():
    stays, goes = connect()
    del goes
    gc.collect()

    for _ in range(2):
        with pytest.raises(distributed.DistError, match="rank 1 did not come"):
            stays.sum(TERMS[0].clone())


def test_nothing_is_left_behind():
    connect()  # which opens whatever stays open
    gc.collect()
    descriptors = psutil.Process().num_fds()

    ranks = connect()
    assert not list(Path("/dev/shm").glob("*xllm*"))
    del ranks
    gc.collect()

    assert psutil.Process().num_fds() <= descriptors
