"""Divides the cache's memory among a model's pools: shapes of KV pages, and recurrent states."""

from collections.abc import Sequence
from typing import NamedTuple, cast

from xllm.backend import Capabilities, ceil_div
from xllm.config import EngineConfig
from xllm.engine.cache.groups import window_pages
from xllm.engine.speculation.speculator import DEFAULT_DRAFT_TOKENS
from xllm.errors import ConfigError
from xllm.models.kv_cache import KVCache

_USUAL_TOKENS = 2048
_SHARE_FOR_ONE_CONTEXT = 0.5
_LEAST_SLOTS = 2  # a sequence's own, and the snapshot that it starts from
_USUAL_SLOTS = 3  # its own, and a snapshot each in its prompt and in its reply


def log_rows(config: EngineConfig, capabilities: Capabilities) -> int:
    """The draft tokens that a recurrent state has room to log. No step is given more."""
    if config.num_speculative_tokens is not None:
        return config.num_speculative_tokens
    return DEFAULT_DRAFT_TOKENS if config.asks_for_speculation or capabilities.proposers else 0


def least_sizes(options: Sequence[Sequence[int]]) -> list[int]:
    """For each pool, the least of the sizes that these give it."""
    return [min(of_pool) for of_pool in zip(*options, strict=True)]


class _Pool(NamedTuple):
    """The bytes of a pool's page or slot, and how many of those one sequence needs."""

    unit_bytes: int
    least: int
    usual: int
    longest: int


class CacheBudget:
    """The pools of a model's cache, in which a draft model's has its place too."""

    def __init__(self, config: EngineConfig, cache: KVCache, draft: KVCache | None) -> None:
        self._context = cast(int, config.max_model_len)
        self._page_size = cast(int, config.block_size)
        self._groups = list(zip(cache.group_pools, cache.windows, strict=True))

        self.unit_bytes = list(cache.unit_bytes)
        """Of a page of each pool, and then of a slot if the model is recurrent."""
        if draft:
            self.unit_bytes[0] += draft.bytes_per_page
            self.unit_bytes[-1] += draft.bytes_per_slot
        if draft and draft.bytes_per_slot and not cache.bytes_per_slot:
            raise ConfigError("draft_model has recurrent layers, so the model must have some too")

        self._pools = [self._page_pool(index) for index in range(cache.page_pools)]
        if pages := cache.cross_pages:
            self._pools[-1] = _Pool(self.unit_bytes[-1], least=pages, usual=pages, longest=0)
        if cache.bytes_per_slot:
            self._pools.append(_Pool(self.unit_bytes[-1], _LEAST_SLOTS, _USUAL_SLOTS, 0))

    @property
    def pages_per_position(self) -> int:
        """How many pages of the first pool take as much memory as a page's worth of a sequence."""
        if len(self._pools) == 1:
            return len(self._groups)
        whole = sum(pool.unit_bytes * max(pool.usual, pool.longest) for pool in self._pools)
        return ceil_div(whole, self.unit_bytes[0] * ceil_div(self._context, self._page_size))

    def divide(self, pages: int) -> list[int]:
        """The size of each pool, for the memory of so many pages of the first and its scratch page.

        Up to half goes to one sequence as long as the context, and the rest to usual ones.
        """
        if len(self._pools) == 1:
            return [pages]
        budget = (pages + 1) * self.unit_bytes[0]
        least = self._bytes([pool.least + 1 for pool in self._pools])  # with scratch pages
        if budget < least:
            raise ConfigError(
                f"the KV cache has room for {budget} bytes, but this model needs at least {least}"
            )

        spare = budget - least
        one_context = self._bytes([pool.longest for pool in self._pools])
        contexts = min(_SHARE_FOR_ONE_CONTEXT * spare / one_context, 1)
        usual = (spare - contexts * one_context) / self._bytes([pool.usual for pool in self._pools])
        sizes = [
            pool.least + int(contexts * pool.longest + usual * pool.usual) for pool in self._pools
        ]
        sizes[0] += (budget - self._bytes([size + 1 for size in sizes])) // self.unit_bytes[0]
        return sizes

    def _page_pool(self, index: int) -> _Pool:
        windows = [window for pool, window in self._groups if pool == index]

        def pages(tokens: int) -> int:
            whole = ceil_div(min(tokens, self._context), self._page_size)
            kept = (window_pages(window, self._page_size) or whole for window in windows)
            return sum(min(count + 1, whole) for count in kept)

        return _Pool(
            self.unit_bytes[index], len(windows), pages(_USUAL_TOKENS), pages(self._context)
        )

    def _bytes(self, counts: Sequence[int]) -> int:
        return sum(size * count for size, count in zip(self.unit_bytes, counts, strict=True))
