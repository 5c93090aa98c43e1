"""How many KV pages there is room for."""

from collections.abc import Callable
from typing import cast

from xllm.backend import MemoryInfo, ceil_div
from xllm.config import EngineConfig
from xllm.console import size
from xllm.engine.cache.pages import Growth
from xllm.errors import ConfigError

_CONTEXTS_IF_UNKNOWN = 4
_MOST_SLOTS = 2**31 - 1  # they are int32
_GROWTH_BYTES = 64 << 20
_MOST_HEADROOM = 0.1  # of all memory


def has_room(config: EngineConfig, memory: MemoryInfo, extra_bytes: int) -> bool:
    """Whether so many bytes are known to fit beside a KV cache of fixed size."""
    allowed = (memory.free or 0) // memory.devices * config.max_memory_utilization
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

    pages = (int(free * config.max_memory_utilization) - weight_bytes) // page_bytes - 1
    if pages < groups:
        raise ConfigError(
            f"too little memory: the weights take {size(weight_bytes)}, and max_memory_utilization "
            f"allows {config.max_memory_utilization:g} of the {size(free)} that are free"
        )
    return min(pages, config.max_seqs_per_batch * per_context, _MOST_SLOTS // page_size - 1)


def _check_fixed_size(cache_bytes: int, least: int, free: int | None, weight_bytes: int) -> None:
    if cache_bytes < least:
        raise ConfigError(f"max_cache_size is {cache_bytes} bytes, but the least is {least}")
    if free is not None and weight_bytes + cache_bytes > free:
        raise ConfigError(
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
    headroom = memory.free * (1 - config.max_memory_utilization)
    headroom = min(headroom, (memory.total or memory.free) * _MOST_HEADROOM)

    def spare_pages() -> int:
        return int((memory_info().free or 0) - headroom) // page_bytes

    return Growth(spare_pages, increment=ceil_div(_GROWTH_BYTES, page_bytes))
