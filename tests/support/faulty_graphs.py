"""A backend on a vendor's collective, whose graph captures fail where a test plants a fault.

Like an accelerator, it runs the step while it captures. To torch, `cpu:gloo` is one more
collective, so it takes the way that nccl, hccl and cncl take.
"""

import os
import weakref
from pathlib import Path

from torch import distributed

from xllm.backend import Bucket, Capabilities, Detection, hookimpl
from xllm.backend.reference.attention import PagedAttention

API_VERSION = 1

FAILS_AT_THE_END_ON_RANK_1 = 3
FAILS_PART_WAY_ON_ALL = 5
FAILS_PART_WAY_ON_RANK_1 = 7
"""Each is the number of tokens in the steps to which that happens."""


@hookimpl
def xllm_detect():
    capabilities = Capabilities(collective="cpu:gloo")
    return Detection(priority=-5, devices=("faulty",), capabilities=capabilities)


@hookimpl
def xllm_attention(target, spec):
    return Attention(target, spec)


@hookimpl
def xllm_graphs():
    return Graphs()


class Attention(PagedAttention):
    capturable = True
    fails = False

    def attend(self, layer, *arguments):
        if Attention.fails and layer == 1:
            Attention.fails = False
            raise RuntimeError("planted fault")
        return super().attend(layer, *arguments)


class Graphs:
    def bucket(self, layout):
        return Bucket(layout.tokens)

    def capture(self, step, inputs, bucket):
        rank = distributed.get_rank()
        Attention.fails = bucket.tokens == FAILS_PART_WAY_ON_ALL or (
            bucket.tokens == FAILS_PART_WAY_ON_RANK_1 and rank == 1
        )
        step(inputs)
        if bucket.tokens == FAILS_AT_THE_END_ON_RANK_1 and rank == 1:
            raise RuntimeError("planted fault")

        def replay(inputs):
            return step(inputs)

        weakref.finalize(replay, _note_freed, rank)
        return replay


def _note_freed(rank):
    """In the folder that FREED_GRAPHS names: whether the process group was still there."""
    if folder := os.environ.get("FREED_GRAPHS"):
        with Path(folder, f"rank{rank}").open("a") as notes:
            print("before" if distributed.is_initialized() else "after", file=notes)
