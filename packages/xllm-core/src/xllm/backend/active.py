"""One engine's backend: the chosen plugin, with the reference behind it."""

from functools import cached_property
from typing import Any, cast

import torch
from torch import Tensor

from xllm.backend import reference
from xllm.backend.attention import Attention, AttentionSpec, RotaryAttend
from xllm.backend.collectives import Collectives
from xllm.backend.device import MemoryInfo, Target
from xllm.backend.discovery import Plugin, plugin_manager
from xllm.backend.graphs import Graphs
from xllm.backend.ops import (
    Activation,
    Embedding,
    GatedActivation,
    GroupedMatmul,
    GroupedSpec,
    Linear,
    LinearSpec,
    Norm,
    NormSpec,
    Rope,
    RopeSpec,
    Router,
    RouterSpec,
)
from xllm.backend.quantized import Quantized
from xllm.backend.sampling import Sampler
from xllm.backend.streams import Stream
from xllm.errors import BackendError, ConfigError, describe


class Backend:
    """Makes ops through the hooks, and remembers which of them fell back."""

    def __init__(
        self,
        plugin: Plugin,
        index: int = 0,
        dtype: str = "auto",
        checkpoint_dtype: str = "",
        devices: int = 1,
    ) -> None:
        self.name, self.capabilities = plugin.name, plugin.detection.capabilities
        self.fallbacks: set[str] = set()
        dtype = self._storage_dtype(dtype, checkpoint_dtype)
        try:
            self._manager = plugin_manager(plugin.module)
            if (activated := self._manager.hook.xllm_activate(index=index)) is not None:
                self._manager.register(activated)
            self._own = self._manager.get_plugins()
            if plugin.module is not reference:
                self._manager.register(reference.xllm_activate())
            self._manager.check_pending()
        except (Exception, SystemExit) as error:
            raise BackendError(f"backend {self.name} did not start: {describe(error)}") from error
        kind = self.capabilities.torch_device
        self.target = Target(
            index=index,
            device=torch.device(kind) if kind == "cpu" else torch.device(kind, index),
            dtype=getattr(torch, dtype),
            activation_dtype=getattr(torch, self.capabilities.activation_dtype or dtype),
            devices=devices,
        )

    @property
    def served(self) -> list[str]:
        """The hooks that the plugin implements itself."""
        hooks = {
            hook.name
            for plugin in self._own
            for hook in self._manager.get_hookcallers(plugin) or ()
        }
        return sorted(
            name.removeprefix("xllm_") for name in hooks - {"xllm_detect", "xllm_activate"}
        )

    @property
    def batch_invariant(self) -> bool:
        return self.capabilities.batch_invariant and not self.fallbacks

    @cached_property
    def stream(self) -> Stream:
        return cast(Stream, self._manager.hook.xllm_stream(target=self.target))

    def memory_info(self) -> MemoryInfo:
        return cast(MemoryInfo, self._manager.hook.xllm_memory_info(target=self.target))

    def counters(self) -> dict[str, int]:
        return dict(self._manager.hook.xllm_counters() or {})

    def graphs(self) -> Graphs | None:
        """Ask once the model is built: the reference's attention plans on the host, which no graph would follow."""
        if "attention" in self.fallbacks:
            return None
        return cast(Graphs | None, self._manager.hook.xllm_graphs(target=self.target))

    def attention(self, spec: AttentionSpec) -> Attention:
        return cast(Attention, self._op("attention", spec.features, spec=spec))

    def embedding(self, weight: Tensor | Quantized) -> Embedding:
        spec = LinearSpec(inputs=weight.shape[1], outputs=weight.shape[0])
        return cast(Embedding, self._op("embedding", _needs(weight), spec=spec, weight=weight))

    def linear(self, weight: Tensor | Quantized, bias: Tensor | None = None) -> Linear:
        spec = LinearSpec(inputs=weight.shape[1], outputs=weight.shape[0])
        return cast(Linear, self._op("linear", _needs(weight), spec=spec, weight=weight, bias=bias))

    def grouped_matmul(
        self,
        weight: Tensor | Quantized,
        activation: Activation | None = None,
        partial: bool = False,
    ) -> GroupedMatmul:
        experts, outputs, inputs = weight.shape
        spec = GroupedSpec(
            experts=experts, inputs=inputs, outputs=outputs, activation=activation, partial=partial
        )
        return cast(
            GroupedMatmul,
            self._op("grouped_matmul", _needs(weight, partial), spec=spec, weight=weight),
        )

    def router(self, spec: RouterSpec, bias: Tensor) -> Router:
        return cast(
            Router, self._op("router", _needs(bias, spec.held is not None), spec=spec, bias=bias)
        )

    def head_linear(self, weight: Tensor) -> Linear:
        return cast(Linear, self._op("head_linear", weight=weight))

    def norm(self, weight: Tensor, eps: float) -> Norm:
        return cast(
            Norm, self._op("norm", spec=NormSpec(width=len(weight), eps=eps), weight=weight)
        )

    def rope(self, table: Tensor) -> Rope:
        return cast(Rope, self._op("rope", spec=RopeSpec(head_size=table.shape[1]), table=table))

    def rotary_attention(self, attention: Attention, rope: Rope) -> RotaryAttend:
        return cast(
            RotaryAttend, self._manager.hook.xllm_rotary_attention(attention=attention, rope=rope)
        )

    def gated_activation(self, activation: Activation) -> GatedActivation:
        return cast(GatedActivation, self._op("gated_activation", activation=activation))

    def sampler(self, vocab_size: int) -> Sampler:
        return cast(Sampler, self._op("sampler", vocab_size=vocab_size))

    def collectives(self, group: object) -> Collectives:
        """Here the reference is no stopgap: it calls the backend's own collective."""
        return cast(
            Collectives, self._manager.hook.xllm_collectives(target=self.target, group=group)
        )

    def _op(self, name: str, features: frozenset[str] = frozenset(), **arguments: Any) -> object:
        hook, others = f"xllm_{name}", self._manager.get_plugins() - self._own
        with self.stream.scope():
            if features <= self.capabilities.features:
                op = self._manager.subset_hook_caller(hook, others)(target=self.target, **arguments)
                if op is not None:
                    return op
            self.fallbacks.add(name)
            return self._manager.subset_hook_caller(hook, self._own)(
                target=self.target, **arguments
            )

    def _storage_dtype(self, asked: str, checkpoint_dtype: str) -> str:
        dtypes = self.capabilities.dtypes
        if asked == "auto":
            return self.capabilities.auto_dtype or (
                checkpoint_dtype if checkpoint_dtype in dtypes else dtypes[0]
            )
        if asked not in dtypes:
            raise ConfigError(
                f"backend {self.name} has no dtype {asked}; it has {', '.join(dtypes)}"
            )
        return asked


def _needs(weight: Tensor | Quantized, some_experts: bool = False) -> frozenset[str]:
    kinds: list[str] = [weight.kind] if isinstance(weight, Quantized) else []
    return frozenset(kinds + ["expert_parallel"] * some_experts)
