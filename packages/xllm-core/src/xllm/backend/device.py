"""What a plugin declares about itself and its hardware, and what the core chose from that."""

from __future__ import annotations

from typing import TYPE_CHECKING

from attrs import Factory, field, frozen

if TYPE_CHECKING:
    from collections.abc import Callable

    import torch

API_VERSION = 1
"""A plugin's module sets `API_VERSION` to the number it was written for, as a literal."""


@frozen(kw_only=True)
class Capabilities:
    """What a backend can do, and how it wants to be used.

    The defaults suit one that leaves everything to the reference.
    """

    torch_device: str = "cpu"
    """The torch device type that tensors live on."""
    on_host: bool = field(default=Factory(lambda self: self.torch_device == "cpu", takes_self=True))
    """Whether it computes with the host's cores and memory, which ranks must then share out."""
    own_process: bool = field(default=Factory(lambda self: not self.on_host, takes_self=True))
    """Whether a server runs the engine in a process of its own, so that HTTP delays no step."""
    dtypes: tuple[str, ...] = ("float32", "bfloat16", "float16")
    """Types that weights and the KV cache may be stored in. The first stands in for any other."""
    auto_dtype: str | None = None
    """What `dtype="auto"` means here. `None` follows the checkpoint.

    Off the host, a float32 checkpoint gets the first of `dtypes` instead.
    """
    activation_dtype: str | None = None
    """The type of the tensors between ops. `None` is the storage type."""
    page_sizes: tuple[int, ...] = (16, 32, 64, 128, 256)
    """Tokens that a KV page may hold, the default first."""
    tokens_per_batch: int = 2048
    """The default token budget of a step."""
    collective: str = "gloo"
    """The torch.distributed backend that joins several of these devices."""
    mesh: bool = False
    """Whether one process drives several devices, over which its ops shard themselves."""
    features: frozenset[str] = frozenset()
    """The optional features that its ops know of. It is never offered a spec that needs another."""
    proposers: tuple[str, ...] = ()
    """What may propose draft tokens unless the user says otherwise: `lookup`, `quantized`."""
    asynchronous: bool = False
    """Whether ops return before they finish. The next step is then scheduled while one runs."""
    warm_up: bool | None = None
    """Whether graphs are captured and kernels compiled before serving, unless the user chooses.

    `None` is yes, except where `torch_device` is the CPU.
    """
    static_shapes: bool = False
    """Whether each new shape costs a compilation. Sampled rows are then padded."""
    narrow_products: bool = False
    """Whether float32 activations are rounded: to 16 bits beside narrower weights, or to 8 beside
    quantized ones."""
    batch_invariant: bool = False
    """Whether a row's result has the same bits whatever else is in the step."""
    invariant_mode: bool = False
    """Whether it is so on request: each op that it serves then obeys `Target.batch_invariant`."""


@frozen(kw_only=True)
class Detection:
    """A backend's declaration: whether it can run here, and what it can do."""

    priority: int
    """The highest available one wins. The reference has 0, the CPU 10, accelerators 50 and up."""
    devices: tuple[str, ...] = ()
    """The name of each usable device, by index. Empty means that the backend is unavailable."""
    reason: str | None = None
    """Why it is unavailable, with the fix if there is one."""
    hardware_present: bool = False
    """Whether the hardware is there but unusable. Start-up then stops, rather than run slowly."""
    capabilities: Capabilities = Capabilities()
    options: Callable[..., object] | None = None
    """A class that takes the plugin's options as keywords, and raises `ValueError` for bad ones."""

    @property
    def available(self) -> bool:
        return bool(self.devices)

    @property
    def features(self) -> frozenset[str]:
        return self.capabilities.features

    @property
    def batch_invariant(self) -> bool:
        return self.capabilities.batch_invariant


@frozen(kw_only=True)
class Extension:
    """The declaration of a plugin that replaces or wraps some ops of a backend."""

    extends: str | None = None
    """The backend's name. `None` is any."""
    automatic: bool = False
    """Whether installing it is enough. Otherwise the `extensions` setting must name it."""
    priority: int = 0
    """Of several extensions, the highest is asked first, and its wrappers are outermost."""
    reason: str | None = None
    """Why it is unavailable, if it is."""
    features: frozenset[str] = frozenset()
    """As in `Capabilities`, for the ops that it replaces."""
    batch_invariant: bool = False
    """Likewise."""
    options: Callable[..., object] | None = None
    """As in `Detection`."""

    @property
    def available(self) -> bool:
        return self.reason is None


@frozen(kw_only=True)
class Target:
    """Where and in which types one engine computes."""

    index: int
    device: torch.device
    dtype: torch.dtype
    """Of stored weights and of the KV cache."""
    activation_dtype: torch.dtype
    devices: int = 1
    """For a backend with `mesh`: how many to use, from `index` on."""
    expert_groups: int = 1
    """Among so many equal groups of those devices, each layer's experts are shared out."""
    batch_invariant: bool = False
    """Whether "same request, same answer" is promised, by the backend's nature or by the setting.

    Serve only ops whose result for a row has the same bits whatever else is in the step.
    """


@frozen
class MemoryInfo:
    """Bytes of device memory. What is unknown is `None`, never 0."""

    free: int | None = None
    total: int | None = None
    devices: int = 1
    """How many like devices the figures add up. An engine counts on the share of one."""
