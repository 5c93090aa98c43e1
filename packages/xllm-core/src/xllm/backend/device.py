"""What a plugin says about its hardware, and what the core chose from that."""

from __future__ import annotations

from typing import TYPE_CHECKING

from attrs import frozen

if TYPE_CHECKING:
    import torch

API_VERSION = 1
"""A plugin's module sets `API_VERSION` to the number it was written for, as a literal."""


@frozen(kw_only=True)
class Capabilities:
    """What a backend can do. The defaults suit one that leaves everything to the reference."""

    torch_device: str = "cpu"
    """The torch device type that tensors live on."""
    dtypes: tuple[str, ...] = ("float32", "bfloat16", "float16")
    """Types that weights and the KV cache may be stored in. The first stands in for any other."""
    auto_dtype: str | None = None
    """What `dtype="auto"` means here. `None` follows the checkpoint."""
    activation_dtype: str | None = None
    """The type of the tensors between ops. `None` is the storage type."""
    page_sizes: tuple[int, ...] = (16, 32, 64, 128, 256)
    """Tokens that a KV page may hold, the default first."""
    tokens_per_batch: int = 2048
    """The default token budget of a step."""
    collective: str = "gloo"
    """The torch.distributed backend that joins several of these devices."""
    mesh: bool = False
    """Whether one process drives several devices. Its ops then shard themselves over `Target.devices`."""
    features: frozenset[str] = frozenset()
    """The optional features that the plugin's ops handle. It is never offered a spec that needs another."""
    asynchronous: bool = False
    """Whether ops return before they finish. The next step is then scheduled while one runs."""
    static_shapes: bool = False
    """Whether each new shape costs a compilation. Sampled rows are then padded to a power of two."""
    narrow_products: bool = False
    """Whether float32 activations are rounded to 16 bits as they meet 16-bit or quantized weights."""
    batch_invariant: bool = False
    """Whether a row's result has the same bits whatever else is in the step."""


@frozen(kw_only=True)
class Detection:
    """The answer to "can this backend run here?"."""

    priority: int
    """The highest available one wins. The reference has 0, the CPU 10; accelerators take 50 and up."""
    devices: tuple[str, ...] = ()
    """The name of each usable device, by index. Empty means that the backend is unavailable."""
    reason: str | None = None
    """Why it is unavailable, with the fix if there is one."""
    hardware_present: bool = False
    """The hardware is there but unusable: start-up then stops with `reason` rather than pick a slower backend."""
    capabilities: Capabilities = Capabilities()

    @property
    def available(self) -> bool:
        return bool(self.devices)


@frozen(kw_only=True)
class Target:
    """Where and in which types one engine computes. Every hook but detection may ask for it."""

    index: int
    device: torch.device
    dtype: torch.dtype
    """Of stored weights and of the KV cache."""
    activation_dtype: torch.dtype
    devices: int = 1
    """For a backend with `mesh`: how many to use, from `index` on."""


@frozen
class MemoryInfo:
    """Bytes of device memory. What is unknown is `None`, never 0."""

    free: int | None = None
    total: int | None = None
    devices: int = 1
    """How many like devices the figures add up. An engine counts on the share of one."""
