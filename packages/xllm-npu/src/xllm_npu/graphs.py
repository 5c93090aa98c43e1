"""Graph capture on the NPU. Each ACL graph holds some of the device's few streams."""

from typing import Any

import numpy as np

from xllm.backend import (
    BatchLayout,
    Bucket,
    Stream,
    ceil_div,
    power_above,
)
from xllm.backend.accelerator import PLAN_WORDS, PooledGraphs
from xllm_npu.attention import Plan

_MOST_GRAPHS = 32  # when the streams run out, a capture fails with error 207008
_MOST_GRAPHS_ON_ASCEND_950 = 4  # its driver takes no more
_MOST_TOKENS = 512
_MOST_PADDING = 128  # each padding row needs a slot of its own in the scratch page
_LEAST_TABLE_WIDTH = 64


def coarse_bucket(layout: BatchLayout) -> Bucket | None:
    """For a step that only decodes: 11 sizes, with 2 widths of page table up to 131,072 tokens.

    The kernel reads the table only as far as the lengths say, so a wide one costs little.
    """
    tokens = min(power_above(layout.tokens), ceil_div(layout.tokens, _MOST_PADDING) * _MOST_PADDING)
    width = power_above(int(np.diff(layout.page_starts).max()), 16, least=_LEAST_TABLE_WIDTH)
    only_decodes = layout.tokens == layout.sequences
    fits = tokens <= _MOST_TOKENS and tokens * width <= PLAN_WORDS // 2
    return Bucket(tokens, (width,)) if only_decodes and fits else None


class AclGraphs(PooledGraphs):
    """ACL graphs that are updated before each replay.

    Attention takes its context lengths from the host, so a capture freezes them.
    """

    def __init__(self, api: Any, stream: Stream, device_name: str) -> None:
        is_950 = device_name.startswith("Ascend950")
        super().__init__(
            api,
            api.NPUGraph,
            coarse_bucket,
            max_graphs=_MOST_GRAPHS_ON_ASCEND_950 if is_950 else _MOST_GRAPHS,
            auto_dispatch_capture=True,
            capture_error_mode="thread_local",
        )
        self._stream = stream
        self._last_replay = stream.record()

    def launch(self, graph: Any, plan: Plan) -> None:
        self._stream.wait(self._last_replay)  # a graph that is running may not be updated
        graph.update(cpu_update_input=[{"actual_seq_kvlen": plan.context_lengths}])
        graph.replay()
        self._last_replay = self._stream.record()
