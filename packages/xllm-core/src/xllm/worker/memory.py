"""How many KV pages there is room for."""

from collections.abc import Callable
from typing import cast

from attrs import evolve

from xllm.backend import MemoryInfo, ceil_div
from xllm.config import EngineConfig
from xllm.console import size
from xllm.engine.cache.pages import Growth
from xllm.errors import ConfigError, TooLittleMemoryError

_CONTEXTS_IF_UNKNOWN = 4
_MOST_SLOTS = 2**31 - 1  # they are int32
_GROWTH_BYTES = 64 << 20
_MOST_HEADROOM = 0.1  # of all memory
_SHARE_UNLESS_PROFILED = 0.8
_RESERVE = 512 << 20  # for fragmentation, and for what the driver and libraries take later
_RESERVE_WITH_VISION = 2 << 30  # the profiling step does not run a vision tower
_MOST_GRAPH_BYTES = 2 << 30
_GRAPHS_SHARE = 32  # they get this fraction of a small device


def with_memory_defaults(
    config: EngineConfig, memory: MemoryInfo, *, profiles: bool, has_vision: bool
) -> EngineConfig:
    """The settings, with those about memory filled in."""
    share = 1.0 if profiles else _SHARE_UNLESS_PROFILED
    reserve = config.memory_reserve
    if reserve is None and profiles:
        reserve = _RESERVE_WITH_VISION if has_vision else _RESERVE
    graph_bytes = (memory.total or 0) // memory.devices // _GRAPHS_SHARE or _MOST_GRAPH_BYTES
    return evolve(
        config,
        max_memory_utilization=config.max_memory_utilization or share,
        memory_reserve=reserve or 0,
        max_graph_memory=config.max_graph_memory or min(graph_bytes, _MOST_GRAPH_BYTES),
    )


def _allowed(config: EngineConfig, free: int) -> int:
    """Of so many free bytes, those for the weights and the KV cache."""
    share = config.max_memory_utilization or _SHARE_UNLESS_PROFILED
    return min(int(free * share), free - (config.memory_reserve or 0))


def has_room(config: EngineConfig, memory: MemoryInfo, extra_bytes: int) -> bool:
    """Whether so many bytes are known to fit beside a KV cache of fixed size."""
    allowed = _allowed(config, (memory.free or 0) // memory.devices)
    return extra_bytes + config.max_cache_size <= allowed


def count_pages(
    config: EngineConfig, memory: MemoryInfo, groups: int, page_bytes: int, weight_bytes: int
) -> int:
    """The pages for the sequences of all cache groups. The scratch page comes on top of them."""
    free = None if memory.free is None else memory.free // memory.devices
    if config.max_cache_size:
        _check_fixed_size(config.max_cache_size, (groups + 1) * page_bytes, free, weight_bytes)
        return config.max_cache_size // page_bytes - 1

    page_size = cast(int, config.block_size)
    per_context = groups * ceil_div(cast(int, config.max_model_len), page_size)
    if free is None:
        return _CONTEXTS_IF_UNKNOWN * per_context

    pages = (_allowed(config, free) - weight_bytes) // page_bytes - 1
    if pages < groups:
        raise TooLittleMemoryError(
            f"too little memory: the weights take {size(weight_bytes)}, and max_memory_utilization "
            f"and memory_reserve allow {size(max(_allowed(config, free), 0))} "
            f"of the {size(free)} that are free"
        )
    pages = _own_share(config, pages, groups)
    return min(pages, config.max_seqs_per_batch * per_context, _MOST_SLOTS // page_size - 1)


def pages_after_profile(
    config: EngineConfig, free_at_peak: int, groups: int, page_bytes: int, *, with_graphs: bool
) -> int:
    """The pages that fit beside the largest step, the graphs and the reserve."""
    graph_bytes = cast(int, config.max_graph_memory) if with_graphs else 0
    reserve = cast(int, config.memory_reserve)
    pages = (free_at_peak - graph_bytes - reserve) // page_bytes
    if pages < groups:
        raise TooLittleMemoryError(
            f"too little memory: the weights and a step leave {size(free_at_peak)}, of which "
            f"max_graph_memory takes {size(graph_bytes)} and memory_reserve {size(reserve)}; "
            "lower one of these or max_tokens_per_batch"
        )
    return _own_share(config, pages, groups)


def _own_share(config: EngineConfig, pages: int, least: int) -> int:
    return max(int(pages * (config.cache_share or 1)), least)


def _check_fixed_size(cache_bytes: int, least: int, free: int | None, weight_bytes: int) -> None:
    if cache_bytes < least:
        raise ConfigError(f"max_cache_size is {cache_bytes} bytes, but the least is {least}")
    if free is not None and weight_bytes + cache_bytes > free:
        raise TooLittleMemoryError(
            f"too little memory: the weights take {size(weight_bytes)} and max_cache_size "
            f"{size(cache_bytes)}, but {size(free)} are free"
        )


def host_growth(
    config: EngineConfig, memory_info: Callable[[], MemoryInfo], page_bytes: int
) -> Growth | None:
    """How a KV cache in host memory may grow, unless the user has fixed its size.

    Its pages become resident on first use, when other programs may have taken what
    was free at start-up. It leaves them the headroom that `max_memory_utilization` left then.
    """
    memory = memory_info()
    if config.max_cache_size or memory.free is None:
        return None
    headroom: float = memory.free - _allowed(config, memory.free)
    headroom = min(headroom, (memory.total or memory.free) * _MOST_HEADROOM)
    headroom = max(headroom, config.memory_reserve or 0)

    def spare_pages() -> int:
        return int((memory_info().free or 0) - headroom) // page_bytes

    return Growth(spare_pages, increment=ceil_div(_GROWTH_BYTES, page_bytes))
