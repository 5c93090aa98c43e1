"""The one place where a model's layers meet the backend's attention, its caches and its plans.

Like layers form cache groups, each with its own attention and page table. Groups with one shape of
heads have the same number of layers, so their pages have one size and come from one pool: layer `i`
of each uses the pool's cache `i`, and a page belongs to one group at a time.

A step's `caches` are those of each pool in turn, and then the recurrent layers' states.
"""

import math
from collections import Counter, defaultdict
from collections.abc import Sequence
from typing import Any, Literal, NamedTuple, cast

import torch
from attrs import evolve
from torch import Tensor, nn

from xllm.backend import Attention, AttentionSpec, Rope, SparseAttention, StepInputs, ceil_div
from xllm.backend.active import Backend
from xllm.errors import BackendError, CheckpointError, ConfigError
from xllm.models.spec import CacheSpec, LayerCacheSpec, SharedCache, StateSpec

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
    """What one model's layers keep between steps. It is made before any weight is read."""

    def __init__(
        self,
        backend: Backend,
        layers: Sequence[LayerCacheSpec | None],
        page_size: int,
        max_context: int,
        role: Role = "alone",
        cache_dtype: Literal["int8"] | None = None,
        log_rows: int = 0,
    ) -> None:
        """`log_rows` is the most draft tokens that a recurrent state must be able to roll back."""
        self.backend = backend
        self.layers = layers
        self.max_context = max_context
        self.log_rows = log_rows

        self.attentions: list[Attention] = []
        """One for each group."""
        self.windows: list[int | None] = []
        """For each group, how many tokens it must keep. `None` is all."""
        self.group_pools: list[int] = []
        """For each group, the index of its pool."""
        self.unit_bytes: list[int] = []
        """Of a page of each pool, and then of a state slot if there are recurrent layers."""
        self.cross_pages = 0
        """If the last group and pool are those of cross-attention: one encoder output's pages."""
        self._allocators: list[Attention] = []
        self._places: dict[int, LayerPlace] = {}
        self._first_caches = [0]  # of each pool in a step's `caches`, and then of the states

        shapes = _layers_by_shape(layers, max_context)
        if role == "draft" and len(shapes) > 1:
            raise ConfigError("a draft_model whose layers differ in their heads is not supported")
        for alike in shapes:
            specs = list(alike.values())
            whole = _attention_spec(backend, specs, page_size, specs[0].cross_rows or max_context)
            self.cross_pages = ceil_div(specs[0].cross_rows or 0, page_size)
            whole = _stored_as(backend, evolve(whole, shares_caches=len(shapes) > 1), cache_dtype)
            self._add_pool(list(alike), whole, may_split=role != "draft")
        if role == "target":
            self.windows[0] = None

        self._state_shapes = {
            index: layer.shapes(log_rows)
            for index, layer in enumerate(layers)
            if isinstance(layer, StateSpec)
        }
        values = sum(math.prod(each) for shapes in self._state_shapes.values() for each in shapes)
        self.bytes_per_slot = values * torch.float32.itemsize
        if self.bytes_per_slot:
            self.unit_bytes.append(self.bytes_per_slot)

    @property
    def bytes_per_page(self) -> int:
        """Of the first pool, which for most models is the only one."""
        return self.unit_bytes[0]

    @property
    def page_pools(self) -> int:
        return len(self._allocators)

    @property
    def token_groups(self) -> int:
        """How many leading groups hold a sequence's own tokens, and so are the scheduler's."""
        return len(self.attentions) - bool(self.cross_pages)

    def allocate(self, sizes: int | Sequence[int]) -> list[Any]:
        """A step's `caches`, with so many pages or slots in each pool, or in every one."""
        if isinstance(sizes, int):
            sizes = [sizes] * len(self.unit_bytes)
        caches = []
        for attention, pages in zip(self._allocators, sizes, strict=False):
            caches += attention.allocate(pages)

        device = self.backend.target.device
        for shapes in self._state_shapes.values():
            for shape in shapes:
                caches.append(torch.empty(sizes[-1], *shape, dtype=torch.float32, device=device))
        return caches

    def for_layer(self, layer: int, rope: Rope | None) -> "LayerCache | None":
        spec = self.layers[layer]
        owner = spec.layer if isinstance(spec, SharedCache) else layer
        place = self._places.get(owner)
        if place is None:
            return None
        first_cache = self._first_caches[self.group_pools[place.group]]
        is_shared = SharedCache(owner) in self.layers
        return LayerCache(self, place, first_cache, rope, owner if is_shared else None)

    def first_state(self, layer: int) -> int:
        """The index in a step's `caches` at which a recurrent layer's states begin."""
        earlier = (shapes for index, shapes in self._state_shapes.items() if index < layer)
        return self._first_caches[-1] + sum(map(len, earlier))

    def _add_pool(self, layers: list[int], whole: AttentionSpec, *, may_split: bool) -> None:
        backend = self.backend
        specs = [whole]
        places = [LayerPlace(0, layer) for layer in range(whole.layers)]
        if may_split and _can_split(backend, whole):
            specs, places = split_into_groups(whole)

        attentions = [backend.attention(spec) for spec in specs]
        if len({(type(each), each.bytes_per_page) for each in attentions}) > 1:
            raise BackendError(
                f"backend {backend.name} lists the feature cache_groups, so it must serve all of a "
                "model's groups alike, or decline them all"
            )

        for layer, place in zip(layers, places, strict=True):
            self._places[layer] = LayerPlace(len(self.attentions) + place.group, place.layer)
        self.windows += [spec.widest_window for spec in specs]
        self.group_pools += [self.page_pools] * len(specs)
        self.attentions += attentions
        self.unit_bytes.append(attentions[0].bytes_per_page)
        self._allocators.append(attentions[0])
        self._first_caches.append(self._first_caches[-1] + specs[0].layers)


class LayerCache(nn.Module):
    """One layer's attention over its cache. Its methods replace that cache in `step.caches`."""

    def __init__(
        self,
        cache: KVCache,
        place: LayerPlace,
        first_cache: int,
        rope: Rope | None,
        shared_from: int | None,
    ) -> None:
        super().__init__()
        self.group = place.group
        self.index = place.layer
        self.cache_index = first_cache + place.layer
        self.shared_from = shared_from
        """If several layers read this cache: the one that computes its keys and values."""
        self.attention = cache.attentions[place.group]
        if rope is not None:
            self.fused = cache.backend.rotary_attention(self.attention, rope)

    def attend(self, q: Tensor, k: Tensor, v: Tensor, step: StepInputs, *extra: Tensor) -> Tensor:
        """`extra` is the sinks or the chosen keys, if the spec has either."""
        cache = step.caches[self.cache_index]
        plan = step.plans[self.group]
        out, cache = self.attention.attend(self.index, q, k, v, cache, plan, *extra)
        step.caches[self.cache_index] = cache
        return out

    def choose(self, q: Tensor, k: Tensor, weights: Tensor, step: StepInputs) -> Tensor:
        cache = step.caches[self.cache_index]
        plan = step.plans[self.group]
        attention = cast(SparseAttention, self.attention)
        chosen, cache = attention.choose(self.index, q, k, weights, cache, plan)
        step.caches[self.cache_index] = cache
        return chosen

    def rotate_and_attend(self, q: Tensor, k: Tensor, v: Tensor, step: StepInputs) -> Tensor:
        """With the RoPE that it was given, at `step.positions`."""
        cache = step.caches[self.cache_index]
        plan = step.plans[self.group]
        out, cache = self.fused(self.index, q, k, v, step.positions, cache, plan)
        step.caches[self.cache_index] = cache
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


def _layers_by_shape(
    layers: Sequence[LayerCacheSpec | None], max_context: int
) -> list[dict[int, CacheSpec]]:
    """The layers that differ only in their windows, by index. The widest window comes first."""
    shapes: dict[CacheSpec, dict[int, CacheSpec]] = defaultdict(dict)
    for index, layer in enumerate(layers):
        if isinstance(layer, CacheSpec):
            shapes[evolve(layer, window=None, chunked=False, reuses_choice=False)][index] = layer
        elif isinstance(layer, SharedCache):
            owner = layers[layer.layer] if 0 <= layer.layer < index else None
            if not isinstance(owner, CacheSpec):
                raise CheckpointError(
                    f"layer {index} reads the KV cache of layer {layer.layer}, "
                    "which is not an earlier layer that has one"
                )
    if not shapes:
        raise CheckpointError("a model needs at least one attention layer")

    def widest_window(alike: dict[int, CacheSpec]) -> int:
        return max(layer.window or max_context for layer in alike.values())

    return sorted(shapes.values(), key=widest_window, reverse=True)


def _stored_as(
    backend: Backend, spec: AttentionSpec, cache_dtype: Literal["int8"] | None
) -> AttentionSpec:
    spec = evolve(spec, cache_dtype=cache_dtype)
    if cache_dtype and not backend.supports(spec):
        raise ConfigError(
            f"kv_cache_dtype is {cache_dtype}, but backend {backend.name} has no such cache "
            "for this model; use auto"
        )
    return spec


def _attention_spec(
    backend: Backend, layers: list[CacheSpec], page_size: int, max_context: int
) -> AttentionSpec:
    """Of all layers as one group. Without latent attention, the vector is both key and value."""
    first = layers[0]
    windows = [
        each.window if each.window and each.window < max_context else None for each in layers
    ]
    are_chunks = {each.chunked for each, window in zip(layers, windows, strict=True) if window}
    if len(are_chunks) > 1:
        raise CheckpointError("a model cannot have both sliding windows and chunks")

    spec = AttentionSpec(
        heads=first.heads,
        kv_heads=first.kv_heads,
        head_size=first.head_size,
        scale=first.scale,
        soft_cap=first.soft_cap,
        page_size=page_size,
        max_context=max_context,
        windows=tuple(windows),
        chunked=any(are_chunks),
        sinks=first.sinks,
        bidirectional=first.bidirectional,
    )
    if first.indexer:
        choosing = tuple(index for index, each in enumerate(layers) if not each.reuses_choice)
        return evolve(
            spec, latent_size=first.latent_size, indexer=first.indexer, indexer_layers=choosing
        )
    if _has_feature(backend, spec, latent_size=first.latent_size):
        return evolve(spec, latent_size=first.latent_size)
    return spec


def _has_feature(backend: Backend, spec: AttentionSpec, **feature: Any) -> bool:
    """Whether asking for it sends no attention to the reference that a plugin might have served."""
    return backend.supports(evolve(spec, **feature)) or not backend.supports(spec)
