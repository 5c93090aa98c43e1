"""The one place where a model's layers meet the backend's attention, its caches and its plans.

Like layers form cache groups, each with its own attention and page table. All groups have the same
number of layers, so their pages have one size and come from one pool: layer `i` of every group
uses cache `i`, and a page belongs to one group at a time.
"""

from collections import Counter, defaultdict
from collections.abc import Sequence
from typing import Any, Literal, NamedTuple

from attrs import evolve
from torch import Tensor, nn

from xllm.backend import AttentionSpec, Rope, StepInputs, ceil_div
from xllm.backend.active import Backend
from xllm.errors import BackendError, CheckpointError
from xllm.models.spec import CacheSpec

Role = Literal["alone", "target", "draft"]
"""A draft model keeps its keys under the page numbers of its target's first group.

So a draft has one group, and a target's first group frees no page.
"""

_MOST_GROUPS = 8  # each costs a plan in every step


class LayerPlace(NamedTuple):
    """A layer's cache group, and its index there."""

    group: int
    layer: int


class KVCache:
    """The backend's attention for one model's layers. It is made before any weight is read."""

    def __init__(
        self,
        backend: Backend,
        layers: Sequence[CacheSpec | None],
        page_size: int,
        max_context: int,
        role: Role = "alone",
    ) -> None:
        self.backend = backend
        self.max_context = max_context

        cached = {index: layer for index, layer in enumerate(layers) if layer}
        whole = _attention_spec(backend, list(cached.values()), page_size, max_context)
        specs = [whole]
        places = [LayerPlace(0, layer) for layer in range(whole.layers)]
        if role != "draft" and _can_split(backend, whole):
            specs, places = split_into_groups(whole)
        self._places = dict(zip(cached, places, strict=True))

        self.windows = [spec.widest_window for spec in specs]
        """For each group, how many tokens it must keep. `None` is all."""
        if role == "target":
            self.windows[0] = None

        self.attentions = [backend.attention(spec) for spec in specs]
        """One for each group."""
        self.bytes_per_page = self.attentions[0].bytes_per_page
        if len({(type(each), each.bytes_per_page) for each in self.attentions}) > 1:
            raise BackendError(
                f"backend {backend.name} lists the feature cache_groups, so it must serve all of a "
                "model's groups alike, or decline them all"
            )

    def allocate(self, pages: int) -> list[Any]:
        """The caches that all groups share."""
        return self.attentions[0].allocate(pages)

    def for_layer(self, layer: int, rope: Rope | None) -> "LayerCache | None":
        place = self._places.get(layer)
        return LayerCache(self, place, rope) if place else None


class LayerCache(nn.Module):
    """One layer's attention over its cache. Its methods replace that cache in `step.caches`."""

    def __init__(self, cache: KVCache, place: LayerPlace, rope: Rope | None) -> None:
        super().__init__()
        self.group = place.group
        self.index = place.layer
        self.attention = cache.attentions[place.group]
        if rope is not None:
            self.fused = cache.backend.rotary_attention(self.attention, rope)

    def attend(self, q: Tensor, k: Tensor, v: Tensor, step: StepInputs) -> Tensor:
        index = self.index
        plan = step.plans[self.group]
        out, step.caches[index] = self.attention.attend(index, q, k, v, step.caches[index], plan)
        return out

    def rotate_and_attend(self, q: Tensor, k: Tensor, v: Tensor, step: StepInputs) -> Tensor:
        """With the RoPE that it was given, at `step.positions`."""
        index = self.index
        plan = step.plans[self.group]
        cache = step.caches[index]
        out, step.caches[index] = self.fused(index, q, k, v, step.positions, cache, plan)
        return out


def split_into_groups(whole: AttentionSpec) -> tuple[list[AttentionSpec], list[LayerPlace]]:
    """A spec for each group, the widest windows first, and where each layer went."""
    layers_by_window = defaultdict(list)
    for layer, window in enumerate(whole.windows):
        layers_by_window[window].append(layer)
    size = _group_size(whole)

    specs: list[AttentionSpec] = []
    places = {}
    for window in sorted(layers_by_window, key=lambda window: -(window or whole.max_context)):
        layers = layers_by_window[window]
        for start in range(0, len(layers), size):
            for index, layer in enumerate(layers[start : start + size]):
                places[layer] = LayerPlace(len(specs), index)
            specs.append(evolve(whole, windows=(window,) * size, shares_caches=True))
    return specs, [places[layer] for layer in range(whole.layers)]


def _group_size(whole: AttentionSpec) -> int:
    """The layers in a group. A kind of layer that does not fill its last group wastes the rest."""
    counts = Counter(whole.windows)

    def cost(size: int) -> tuple[int, int, int]:
        """Too many groups, the memory for a whole context, and then the groups."""
        groups = {window: ceil_div(count, size) for window, count in counts.items()}
        tokens = sum(count * (window or whole.max_context) for window, count in groups.items())
        total = sum(groups.values())
        return max(total - _MOST_GROUPS, 0), size * tokens, total

    return min(range(1, whole.layers + 1), key=cost)


def _can_split(backend: Backend, whole: AttentionSpec) -> bool:
    return len(set(whole.windows)) > 1 and _has_feature(backend, whole, shares_caches=True)


def _attention_spec(
    backend: Backend, layers: list[CacheSpec], page_size: int, max_context: int
) -> AttentionSpec:
    """Of all layers as one group. Without latent attention, the vector is both key and value."""
    if len({evolve(layer, window=None) for layer in layers}) != 1:
        raise CheckpointError("the layers' caches must differ in their windows only")
    first = layers[0]
    windows = [layer.window for layer in layers]
    spec = AttentionSpec(
        heads=first.heads,
        kv_heads=first.kv_heads,
        head_size=first.head_size,
        scale=first.scale,
        soft_cap=first.soft_cap,
        page_size=page_size,
        max_context=max_context,
        windows=tuple(window if window and window < max_context else None for window in windows),
    )
    if _has_feature(backend, spec, latent_size=first.latent_size):
        return evolve(spec, latent_size=first.latent_size)
    return spec


def _has_feature(backend: Backend, spec: AttentionSpec, **feature: Any) -> bool:
    """Whether asking for it sends no attention to the reference that a plugin might have served."""
    return backend.supports(evolve(spec, **feature)) or not backend.supports(spec)
