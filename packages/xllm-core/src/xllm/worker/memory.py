"""How many KV pages there are room for."""

from collections.abc import Callable

from xllm.backend import AttentionSpec, MemoryInfo, ceil_div
from xllm.config import EngineConfig
from xllm.console import size
from xllm.engine.cache.pages import Growth
from xllm.errors import ConfigError

_CONTEXTS_IF_UNKNOWN = 4
_GROWTH_BYTES = 64 << 20
_MOST_HEADROOM = 0.1  # of all memory


def has_room(config: EngineConfig, memory: MemoryInfo, size: int) -> bool:
    """Whether so many bytes are known to fit beside a KV cache of fixed size."""
    allowed = (memory.free or 0) // memory.devices * config.max_memory_utilization
    return size + config.max_cache_size <= allowed


def count_pages(
    config: EngineConfig, spec: AttentionSpec, memory: MemoryInfo, page: int, weights: int
) -> int:
    """The pages for sequences, which the scratch page comes on top of. `weights` and `page` are bytes."""
    free = None if memory.free is None else memory.free // memory.devices
    per_context = ceil_div(spec.max_context, spec.page_size)
    if config.max_cache_size:
        if config.max_cache_size < 2 * page:
            raise ConfigError(
                f"max_cache_size is {config.max_cache_size} bytes, but the least is {2 * page}"
            )
        if free is not None and weights + config.max_cache_size > free:
            raise ConfigError(
                f"too little memory: the weights take {size(weights)} and max_cache_size "
                f"{size(config.max_cache_size)}, but {size(free)} are free"
            )
        return config.max_cache_size // page - 1
    if free is None:
        return _CONTEXTS_IF_UNKNOWN * per_context
    pages = (int(free * config.max_memory_utilization) - weights) // page - 1
    if pages < 1:
        raise ConfigError(
            f"too little memory: the weights take {size(weights)}, and max_memory_utilization allows "
            f"{config.max_memory_utilization:g} of the {size(free)} that are free"
        )
    return min(
        pages, config.max_seqs_per_batch * per_context, (2**31 - 1) // spec.page_size - 1
    )  # slots are int32


def host_growth(
    config: EngineConfig, memory_info: Callable[[], MemoryInfo], page: int
) -> Growth | None:
    """How a KV cache in host memory may grow, unless the user has fixed its size.

    Its pages of `page` bytes become resident on first use, when other programs may have taken what
    was free at start-up. It leaves them the headroom that `max_memory_utilization` left then.
    """
    memory = memory_info()
    if config.max_cache_size or memory.free is None:
        return None
    headroom = memory.free * (1 - config.max_memory_utilization)
    headroom = min(headroom, (memory.total or memory.free) * _MOST_HEADROOM)

    def spare_pages() -> int:
        return int((memory_info().free or 0) - headroom) // page

    return Growth(spare_pages, increment=ceil_div(_GROWTH_BYTES, page))
