"""The one place where a model's layers meet the backend's attention, its caches and its plan."""

from collections.abc import Sequence

from torch import Tensor, nn

from xllm.backend import AttentionSpec, Rope, StepInputs
from xllm.backend.active import Backend
from xllm.errors import CheckpointError
from xllm.models.spec import CacheSpec


class KVCache:
    """The backend's attention for one model's layers. It is made before any weight is read."""

    def __init__(
        self,
        backend: Backend,
        layers: Sequence[CacheSpec | None],
        page_size: int,
        max_context: int,
    ) -> None:
        self.backend = backend
        self.layers = tuple(layers)
        self.max_context = max_context

        cached = [layer for layer in layers if layer]
        shapes = {(c.heads, c.kv_heads, c.head_size, c.scale, c.soft_cap) for c in cached}
        if len(shapes) != 1:
            raise CheckpointError("the layers' caches must differ in their windows only")
        first = cached[0]
        self.spec = AttentionSpec(
            heads=first.heads,
            kv_heads=first.kv_heads,
            head_size=first.head_size,
            scale=first.scale,
            soft_cap=first.soft_cap,
            page_size=page_size,
            max_context=max_context,
            windows=tuple(layer.window for layer in cached),
        )
        self.attention = backend.attention(self.spec)

    def for_layer(self, layer: int, rope: Rope | None) -> "LayerCache | None":
        if self.layers[layer] is None:
            return None
        index = sum(earlier is not None for earlier in self.layers[:layer])
        return LayerCache(self, index, rope)


class LayerCache(nn.Module):
    """One layer's attention over its cache. Its methods replace that cache in `step.caches`."""

    def __init__(self, cache: KVCache, index: int, rope: Rope | None) -> None:
        super().__init__()
        self.attention = cache.attention
        self.index = index
        if rope is not None:
            self.fused = cache.backend.rotary_attention(cache.attention, rope)

    def attend(self, q: Tensor, k: Tensor, v: Tensor, step: StepInputs) -> Tensor:
        index = self.index
        out, step.caches[index] = self.attention.attend(
            index, q, k, v, step.caches[index], step.plan
        )
        return out

    def rotate_and_attend(self, q: Tensor, k: Tensor, v: Tensor, step: StepInputs) -> Tensor:
        """With the RoPE that it was given, at `step.positions`."""
        index = self.index
        out, step.caches[index] = self.fused(
            index, q, k, v, step.positions, step.caches[index], step.plan
        )
        return out
