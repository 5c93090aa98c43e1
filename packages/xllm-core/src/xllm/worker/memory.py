"""How many KV pages there are room for."""

from xllm.backend import AttentionSpec, MemoryInfo
from xllm.config import EngineConfig
from xllm.console import size
from xllm.errors import ConfigError

_CONTEXTS_IF_UNKNOWN = 4


def has_room(config: EngineConfig, memory: MemoryInfo, size: int) -> bool:
    """Whether so many bytes are known to fit beside a KV cache of fixed size."""
    allowed = (memory.free or 0) // memory.devices * config.max_memory_utilization
    return size + config.max_cache_size <= allowed


def count_pages(
    config: EngineConfig, spec: AttentionSpec, memory: MemoryInfo, page: int, weights: int
) -> int:
    """The pages for sequences, which the scratch page comes on top of. `weights` and `page` are bytes."""
    free = None if memory.free is None else memory.free // memory.devices
    per_context = -(-spec.max_context // spec.page_size)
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
