"""One engine's backend: the chosen plugin, behind its extensions and before the reference."""

from collections.abc import Callable
from contextlib import ExitStack
from functools import cache, cached_property, partial
from typing import Any, NamedTuple, cast

import torch
from attrs import evolve
from torch import Tensor

from xllm.backend import reference
from xllm.backend.attention import Attention, AttentionSpec
from xllm.backend.candidates import Candidates
from xllm.backend.collectives import Collectives, CollectivesSpec
from xllm.backend.device import MemoryInfo, Target
from xllm.backend.discovery import Plugin
from xllm.backend.graphs import Graphs
from xllm.backend.op import Op, OpSpec
from xllm.backend.ops.activation import Activation, GatedActivation, GatedActivationSpec
from xllm.backend.ops.grouped_matmul import GroupedMatmul, GroupedSpec
from xllm.backend.ops.head_linear import HeadLinearSpec
from xllm.backend.ops.linear import Embedding, EmbeddingSpec, Linear, LinearSpec
from xllm.backend.ops.norm import Norm, NormSpec
from xllm.backend.ops.rope import Rope, RopeSpec
from xllm.backend.ops.rotary_attention import RotaryAttend, RotaryAttentionSpec
from xllm.backend.ops.router import Router, RouterSpec
from xllm.backend.provider import Provider
from xllm.backend.quantized import Quantized
from xllm.backend.sampling import Sampler, SamplerSpec
from xllm.backend.streams import Stream
from xllm.backend.wrapping import WrappedOp
from xllm.errors import ConfigError

_LIFE_CYCLE_HOOKS = {"detect", "prepare", "activate", "shutdown"}


class Offer(NamedTuple):
    """A plugin's answer to the request for an op."""

    provider: Provider
    spec: OpSpec[Any]
    weights: dict[str, Any]
    candidates: Candidates
    """A plain op is one candidate, under the plugin's name. Each is made at most once."""

    def kernel(self, name: str) -> Any:
        """That candidate's op, or `None` if it declines or is not offered."""
        make = self.candidates.kernels.get(name)
        return make() if make else None


class Backend:
    """Makes ops by asking each plugin in turn, and keeps track of who served them."""

    def __init__(
        self,
        plugin: Plugin,
        index: int = 0,
        dtype: str = "auto",
        checkpoint_dtype: str = "",
        devices: int = 1,
        expert_groups: int = 1,
        *,
        batch_invariant: bool = False,
    ) -> None:
        """`batch_invariant` demands "same request, same answer", and refuses what lacks it."""
        self.name = plugin.name
        self.extensions = [extension.name for extension in plugin.extensions]
        self.capabilities = plugin.detection.capabilities
        self.declined: set[str] = set()
        """The ops that every plugin has declined at least once."""
        self.fallbacks: set[str] = set()
        """Those of them for which the reference is only a stopgap."""
        self.failed_checks: set[str] = set()
        """The ops that have a kernel which the start-up check has ruled out, and `graphs`."""
        self.uncapturable: set[str] = set()
        """The ops that no graph can hold."""
        self.batch_invariant = self.capabilities.batch_invariant or batch_invariant
        """Whether that holds for every op made so far."""
        self.choose: Callable[[Offer], Any] = lambda offer: offer.candidates.first()
        """From an offer to the op to use, or to `None` if the next plugin is to be asked."""
        self._demands_invariance = batch_invariant
        can_be_invariant = self.capabilities.batch_invariant or self.capabilities.invariant_mode
        if batch_invariant and not can_be_invariant:
            raise ConfigError(f"batch_invariant is set, but backend {self.name} has no such mode")
        dtype = plugin.storage_dtype(dtype, checkpoint_dtype)

        with ExitStack() as started:
            self.providers: list[Provider] = []
            """In the order in which they are asked."""
            for each in (plugin, *reversed(plugin.extensions)):
                provider = Provider(each, index, invariant_mode=batch_invariant and each is plugin)
                started.callback(provider.ask, "shutdown")
                self.providers.insert(0, provider)
            self._started = started.pop_all()
        self._fallback = Provider(Plugin("reference", reference.xllm_detect(), reference), index)

        kind = self.capabilities.torch_device  # torch knows it only once the plugin is active
        self.target = Target(
            index=index,
            device=torch.device(kind) if kind == "cpu" else torch.device(kind, index),
            dtype=getattr(torch, dtype),
            activation_dtype=getattr(torch, self.capabilities.activation_dtype or dtype),
            devices=devices,
            expert_groups=expert_groups,
            batch_invariant=self.batch_invariant,
        )

    def close(self) -> None:
        """Tell the plugins to shut down, the extensions first. Later calls do nothing."""
        self._started.close()

    @property
    def served(self) -> list[str]:
        """The hooks that the plugin and its extensions implement."""
        hooks = {hook for provider in self.providers for hook in provider.hooks}
        return sorted(hooks - _LIFE_CYCLE_HOOKS)

    @cached_property
    def stream(self) -> Stream:
        return cast(Stream, self._first_answer("stream"))

    def memory_info(self) -> MemoryInfo:
        return cast(MemoryInfo, self._first_answer("memory_info"))

    def free_at_peak(self, work: Callable[[], None]) -> int | None:
        return cast(int | None, self._first_answer("free_at_peak", work=work))

    def counters(self) -> dict[str, int]:
        counters: dict[str, int] = {}
        for provider in reversed(self.providers):
            counters.update(provider.ask("counters") or {})
        return counters

    def graphs(self) -> Graphs | None:
        """What captures steps, if anything can. Ask once the model's ops are made."""
        if self.uncapturable:
            return None
        return cast(Graphs | None, self._first_answer("graphs", stream=self.stream))

    def make(self, spec: OpSpec[Op], **weights: Any) -> Op:
        """Any op: from the first plugin that does not decline, inside the extensions' wrappers."""
        provider, op = self._serve(spec, weights)
        if provider is self._fallback:
            self._note_decline(spec)
        self._note_invariance(spec, provider)
        self._note_capture(spec, op, provider)
        with self.stream.scope():
            return cast(Op, self._wrapped(spec, op))

    def offer(self, provider: Provider, spec: OpSpec[Any], weights: dict[str, Any]) -> Offer | None:
        """What one plugin has for an op, or `None` if it declines."""
        if not _features(spec, weights) <= provider.features:
            return None
        with self.stream.scope():
            answer = provider.make(spec, weights, target=self.target, stream=self.stream)
        if answer is None:
            return None
        if not isinstance(answer, Candidates):
            return Offer(provider, spec, weights, Candidates({provider.name: lambda: answer}))

        kernels = {
            name: cache(partial(self._in_scope, make)) for name, make in answer.kernels.items()
        }
        return Offer(provider, spec, weights, evolve(answer, kernels=kernels))

    def supports(self, spec: OpSpec[Any], **weights: Any) -> bool:
        """Whether a plugin lists the features that this op needs. It may still decline."""
        needed = _features(spec, weights)
        return any(needed <= provider.features for provider in self.providers)

    def attention(self, spec: AttentionSpec) -> Attention:
        return self.make(spec)

    def embedding(self, weight: Tensor | Quantized) -> Embedding:
        outputs, inputs = weight.shape
        spec = EmbeddingSpec(inputs=inputs, outputs=outputs)
        return cast(Embedding, self.make(spec, weight=weight))

    def linear(self, weight: Tensor | Quantized, bias: Tensor | None = None) -> Linear:
        outputs, inputs = weight.shape
        return self.make(LinearSpec(inputs=inputs, outputs=outputs), weight=weight, bias=bias)

    def output_head(self, weight: Tensor | Quantized) -> Linear:
        outputs, inputs = weight.shape
        spec = LinearSpec(inputs=inputs, outputs=outputs, gives_logits=True)
        return self.make(spec, weight=weight, bias=None)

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
        return self.make(spec, weight=weight)

    def router(self, spec: RouterSpec, bias: Tensor) -> Router:
        return self.make(spec, bias=bias)

    def head_linear(self, weight: Tensor) -> Linear:
        return self.make(HeadLinearSpec(), weight=weight)

    def norm(self, weight: Tensor, eps: float) -> Norm:
        return self.make(NormSpec(width=len(weight), eps=eps), weight=weight)

    def rope(self, table: Tensor) -> Rope:
        return self.make(RopeSpec(head_size=table.shape[1]), table=table)

    def rotary_attention(self, attention: Attention, rope: Rope) -> RotaryAttend:
        return self.make(RotaryAttentionSpec(), attention=attention, rope=rope)

    def gated_activation(self, activation: Activation) -> GatedActivation:
        return self.make(GatedActivationSpec(activation=activation))

    def sampler(self, vocab_size: int) -> Sampler:
        return self.make(SamplerSpec(vocab_size=vocab_size))

    def collectives(self, group: object) -> Collectives:
        return self.make(CollectivesSpec(), group=group)

    def _first_answer(self, hook: str, **arguments: Any) -> object:
        for provider in (*self.providers, self._fallback):
            answer = provider.ask(hook, target=self.target, **arguments)
            if answer is not None:
                return answer
        return None

    def _serve(self, spec: OpSpec[Any], weights: dict[str, Any]) -> tuple[Provider, Any]:
        for provider in self.providers:
            offer = self.offer(provider, spec, weights)
            op = self.choose(offer) if offer else None
            if op is not None:
                return provider, op
        return self._fallback, self._in_scope(partial(spec.reference, self.target, **weights))

    def _in_scope(self, make: Callable[[], Any]) -> Any:
        with self.stream.scope():
            return make()

    def _wrapped(self, spec: OpSpec[Any], op: Any) -> Any:
        """The extension with the highest priority gets the outermost wrapper."""
        methods: dict[str, Callable[..., Any]] = {}
        for provider in reversed(self._wrappers):
            for name in spec.methods:
                call = methods.get(name) or getattr(op, name)
                wrapper = provider.ask(
                    "wrap_op", target=self.target, spec=spec, method=name, call=call
                )
                if wrapper is not None:
                    methods[name] = wrapper
                    self._note_capture(spec, wrapper, provider)
        return WrappedOp(op, methods) if methods else op

    @cached_property
    def _wrappers(self) -> list[Provider]:
        return [provider for provider in self.providers if "wrap_op" in provider.hooks]

    def _note_decline(self, spec: OpSpec[Any]) -> None:
        self.declined.add(spec.name)
        if not spec.optional:
            self.fallbacks.add(spec.name)

    def _note_invariance(self, spec: OpSpec[Any], provider: Provider) -> None:
        if provider.batch_invariant:
            return
        # A vendor's all-reduce adds in an order that depends on the size.
        is_vendors_sum = isinstance(spec, CollectivesSpec) and not self.capabilities.batch_invariant
        if provider is self._fallback and spec.optional and not is_vendors_sum:
            return
        if self._demands_invariance:
            raise ConfigError(
                f"batch_invariant is set, but the op {spec.name} would run on {provider.name}, "
                "which does not promise it"
            )
        self.batch_invariant = False

    def _note_capture(self, spec: OpSpec[Any], op: object, provider: Provider) -> None:
        if spec.in_graphs and not getattr(op, "capturable", not provider.is_extension):
            self.uncapturable.add(spec.name)


def _features(spec: OpSpec[Any], weights: dict[str, Any]) -> frozenset[str]:
    """Those of the spec, and the kind of each quantized weight."""
    kinds = {weight.kind for weight in weights.values() if isinstance(weight, Quantized)}
    return spec.features | kinds
