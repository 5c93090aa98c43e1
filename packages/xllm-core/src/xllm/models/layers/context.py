"""What a mixer is called with."""

from attrs import define
from torch import Tensor

from xllm.backend import Rope, StepInputs
from xllm.backend.ops.rope import rotate
from xllm.models.kv_cache import LayerCache


@define
class Context:
    """One layer's way to its RoPE and its KV cache, in one step."""

    step: StepInputs
    rope: Rope | None
    cache: LayerCache | None

    def rotate(self, q: Tensor, k: Tensor) -> tuple[Tensor, Tensor]:
        if self.rope is None:
            return q, k
        if self.step.images and (angles := self.step.images.angles) is not None:
            return rotate(q, angles), rotate(k, angles)
        return self.rope(q, k, self.step.positions)

    def attend(self, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        assert self.cache is not None, "this layer's spec declares no cache"
        return self.cache.attend(q, k, v, self.step)

    def rotate_and_attend(self, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        """Both, in one op where the backend has that."""
        if self.rope is None or self.cache is None or self.step.images:
            return self.attend(*self.rotate(q, k), v)
        return self.cache.rotate_and_attend(q, k, v, self.step)
