"""Graph capture on the NPU."""

from typing import Any

from xllm.backend import Stream
from xllm.backend.accelerator import PooledGraphs, decode_bucket
from xllm_npu.attention import Plan


class AclGraphs(PooledGraphs):
    """ACL graphs that are updated before each replay.

    Attention takes its context lengths from the host, so a capture freezes them.
    """

    def __init__(self, api: Any, stream: Stream) -> None:
        super().__init__(
            api,
            api.NPUGraph,
            decode_bucket,
            auto_dispatch_capture=True,
            capture_error_mode="thread_local",
        )
        self._stream = stream
        self._last_replay = stream.record()

    def launch(self, graph: Any, plan: Plan) -> None:
        self._stream.wait(self._last_replay)  # a graph that is running may not be updated
        graph.update(cpu_update_input=[{"actual_seq_lengths_kv": plan.context_lengths}])
        graph.replay()
        self._last_replay = self._stream.record()
