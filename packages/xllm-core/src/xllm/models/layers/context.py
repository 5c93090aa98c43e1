"""What a mixer is called with."""

from attrs import define
from torch import Tensor

from xllm.backend import Rope, StepInputs
from xllm.backend.graphs import MROPE_POSITIONS
from xllm.models.kv_cache import LayerCache


@define
class Context:
    """One layer's way to its RoPE and its KV cache, in one step."""

    step: StepInputs
    rope: Rope | None
    mrope: Rope | None
    """Takes the place of `rope` in a step whose positions have three axes."""
    cache: LayerCache | None

    def rotate(self, q: Tensor, k: Tensor) -> tuple[Tensor, Tensor]:
        if self.mrope is not None:
            return self.mrope(q, k, self.step.named[MROPE_POSITIONS].T)
        if self.rope is not None:
            return self.rope(q, k, self.step.positions)
        return q, k

    def attend(self, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        assert self.cache is not None, "this layer's spec declares no cache"
        return self.cache.attend(q, k, v, self.step)

    def rotate_and_attend(self, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        """Both, in one op where the backend has that."""
        if self.cache is not None and self.rope is not None and self.mrope is None:
            return self.cache.rotate_and_attend(q, k, v, self.step)
        q, k = self.rotate(q, k)
        return self.attend(q, k, v)
