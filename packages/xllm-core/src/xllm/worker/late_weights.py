"""The matrices of a quantized copy that are still to be built once serving has begun."""

from collections import deque
from collections.abc import Callable
from typing import Any

from attrs import define

from xllm.checkpoint.weights import Weights
from xllm.errors import describe
from xllm.models.deferred import DeferredOp


@define
class LateWeights:
    """Builds them one at a time. All ranks make the same calls."""

    ops: deque[DeferredOp]
    weights: Weights
    gather: Callable[[Any], list[Any]]
    failure: str | None = None
    """Why there will be no copy. Once `ops` is empty, all ranks have the same."""

    @property
    def is_ready(self) -> bool:
        return not self.ops and self.failure is None

    def build_next(self) -> None:
        """The checkpoint may have gone since start-up. The engine then does without the copy."""
        op = self.ops.popleft()
        try:
            if self.failure is None:
                op.build()
        except Exception as error:
            self.failure = describe(error)

        if not self.ops:
            self.weights.free_buffers()
            self.failure = next(filter(None, self.gather(self.failure)), None)
