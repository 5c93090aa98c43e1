"""The forward pass of a step: as a graph where that is possible, and otherwise eagerly."""

from collections.abc import Callable
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import torch
from attrs import define, evolve, field
from torch import Tensor
from torch.nn import functional

from xllm.backend import (
    Attention,
    BatchLayout,
    Bucket,
    Graphs,
    StepFunction,
    StepInputs,
    StepLimits,
    power_above,
)
from xllm.backend.graphs import GroupPlans
from xllm.config import EngineConfig
from xllm.console import log
from xllm.engine.commands import Step
from xllm.engine.stats import DeviceStats
from xllm.errors import describe
from xllm.models.model import Model
from xllm.worker.graph_budget import GraphBudget
from xllm.worker.last_layer import LastLayer
from xllm.worker.stream import CheckedStream

CaptureVerdict = Callable[[str | None], str | None]
"""From why a capture has failed here, if it has, to why its graph may not be used, if at all."""


class _GraphKey(NamedTuple):
    """What the steps that one graph serves have in common."""

    buckets: tuple[Bucket, ...]
    """One for each cache group."""
    names: tuple[str, ...]
    """Of their named inputs."""
    stops_early: bool


class _Buffers(NamedTuple):
    """The device memory that a step's inputs go to."""

    tokens_and_positions: Tensor
    named: dict[str, Tensor]


class _Graph(NamedTuple):
    key: _GraphKey
    buffers: _Buffers
    replay: StepFunction


@define(kw_only=True)
class GraphRunner:
    """Runs a model's steps, and captures a graph the first time that it meets a bucket."""

    model: Model
    attentions: list[Attention]
    """One for each cache group."""
    caches: list[Any]
    """Updated in place, so that two models can share them."""
    graphs: Graphs | None
    stream: CheckedStream
    device: torch.device
    config: EngineConfig
    limits: StepLimits
    budget: GraphBudget
    stats: DeviceStats
    capture_verdict: CaptureVerdict
    on_device: dict[str, Tensor] = field(factory=dict, init=False)
    """The leading rows of the next step's named inputs that do not come from the host."""
    _captured: dict[_GraphKey, _Graph | None] = field(factory=dict, init=False)
    """`None` where capture has failed, which is not tried again."""
    _shared_buffers: dict[str, Tensor] = field(factory=dict, init=False)
    """One for each named input. They can be large, so graphs take their leading rows."""

    def __call__(self, step: Step, sampled: list[Tensor]) -> Tensor:
        """The hidden state of each row. More rows may follow, which mean nothing.

        `sampled` is the latest sample's tokens, which are still on the device.
        """
        graph = self._graph_for(step, sampled)
        if isinstance(graph, str):
            self.stats.eager_steps[graph] += 1
            return self.eagerly(step, sampled)

        self.stats.graph_replays += 1
        inputs = self._inputs(step, sampled, graph.buffers, graph.key)
        return self._run(graph.replay, inputs, step)

    def eagerly(self, step: Step, sampled: list[Tensor]) -> Tensor:
        buffers = self._buffers(step, len(step.tokens), self._new_buffer)
        return self._run(self.model, self._inputs(step, sampled, buffers, None), step)

    def free_graphs(self) -> None:
        self._captured.clear()
        self._shared_buffers.clear()

    def graph_key(self, step: Step) -> _GraphKey | str:
        """Which graph would serve the step, or the reason why none can."""
        graphs = self.graphs
        if not self.config.enable_graph:
            return "disabled"
        if graphs is None:
            return "unsupported"
        if step.named and not getattr(graphs, "takes_named_inputs", False):
            return "images"
        if len(step.tokens) > self.config.max_tokens_for_graph_mode > 0:
            return "too_many_tokens"

        buckets = tuple(filter(None, map(graphs.bucket, step.layouts)))
        if len(buckets) < len(step.layouts) or len({bucket.tokens for bucket in buckets}) > 1:
            return "no_bucket"
        return _GraphKey(buckets, tuple(step.named), self._stops_early(step))

    @cached_property
    def _last_layer(self) -> LastLayer | None:
        return LastLayer.of(self.model, self.attentions, self.stream)

    def _stops_early(self, step: Step) -> bool:
        return step.read_rows is not None and self._last_layer is not None

    def _run(self, forward: StepFunction, inputs: StepInputs, step: Step) -> Tensor:
        hidden, self.caches[:] = forward(inputs)
        if inputs.stops_early and self._last_layer:
            hidden, self.caches[:] = self._last_layer(hidden, inputs, step)
        return hidden

    def _graph_for(self, step: Step, sampled: list[Tensor]) -> _Graph | str:
        """The graph, or the reason to run eagerly."""
        key = self.graph_key(step)
        if isinstance(key, str):
            return key
        if key not in self._captured:
            if self.budget.is_spent:
                return "over_budget"
            self._captured[key] = self._capture(step, sampled, key)
            self.budget.count_capture()
        return self._captured[key] or "capture_failed"

    def _capture(self, step: Step, sampled: list[Tensor], key: _GraphKey) -> _Graph | None:
        assert self.graphs is not None
        bucket = key.buckets[0]
        failure = None
        try:
            buffers = self._buffers(step, bucket.tokens, self._shared_buffer)
            inputs = self._inputs(step.rehearsal(), sampled, buffers, key)  # capturing may run it
            replay = self.graphs.capture(self.model, inputs, bucket)
        except Exception as error:
            failure = describe(error)

        if reason := self.capture_verdict(failure):
            log.warning(
                "graph capture failed, so these steps run eagerly", bucket=bucket, reason=reason
            )
            return None
        self.stats.graph_captures += 1
        return _Graph(key, buffers, replay)

    def _buffers(self, step: Step, rows: int, make: Callable[[str, int], Tensor]) -> _Buffers:
        return _Buffers(
            tokens_and_positions=torch.empty(2, rows, dtype=torch.int32, device=self.device),
            named={name: make(name, rows) for name in step.named},
        )

    def _new_buffer(self, name: str, rows: int) -> Tensor:
        width, dtype = self.model.named_inputs[name]
        return torch.empty(rows, width, dtype=dtype, device=self.device)

    def _shared_buffer(self, name: str, rows: int) -> Tensor:
        """Only a prompt that is not chunked can outgrow it. Older graphs then keep the old one."""
        shared = self._shared_buffers.get(name)
        if shared is None or len(shared) < rows:
            budget = self.config.max_tokens_per_batch or rows
            usual = min(budget, self.config.max_tokens_for_graph_mode or budget)
            shared = self._new_buffer(name, power_above(max(rows, usual)))
            self._shared_buffers[name] = shared
        return shared[:rows]

    def _inputs(
        self, step: Step, sampled: list[Tensor], buffers: _Buffers, key: _GraphKey | None
    ) -> StepInputs:
        """Fill the buffers. Padding is written each time, so nothing stays of an earlier step."""
        live = len(step.tokens)
        rows = buffers.tokens_and_positions.shape[1]
        values = np.zeros((2, rows), np.int32)
        values[0, :live] = step.tokens
        values[1, :live] = step.positions
        self.stream.upload(buffers.tokens_and_positions, torch.from_numpy(values))

        tokens, positions = buffers.tokens_and_positions.unbind()
        if step.carried.size:
            self._carry(step, sampled, tokens)

        for name, buffer in buffers.named.items():
            if (given := self.on_device.get(name)) is not None:
                buffer.copy_(functional.pad(given, (0, 0, 0, rows - len(given))))
                continue
            given_rows, given_values = map(torch.from_numpy, step.named[name])
            whole = torch.zeros(buffer.shape, dtype=buffer.dtype)
            whole[given_rows] = given_values.to(buffer.dtype)
            self.stream.upload(buffer, whole)

        plan = self._plan(step, key)
        stops_early = self._stops_early(step)
        return StepInputs(tokens, positions, plan, self.caches, live, buffers.named, stops_early)

    def _carry(self, step: Step, sampled: list[Tensor], tokens: Tensor) -> None:
        """Copy tokens that the host has not seen yet into their rows."""
        rows, indices = self.stream.to_device(torch.from_numpy(step.carried).long(), self.device)
        source = torch.cat(sampled) if len(sampled) > 1 else sampled[0]
        carried = source.index_select(0, indices).clamp_(min=0)  # a failed row has -1
        tokens.index_copy_(0, rows, carried.int())

    def _plan(self, step: Step, key: _GraphKey | None) -> Any:
        plans = []
        for group, layout in enumerate(step.layouts):
            bucket = key.buckets[group] if key else None
            plans.append(self.attentions[group].plan(self._padded(layout, bucket), bucket))
        return plans[0] if len(plans) == 1 else GroupPlans(tuple(plans))

    def _padded(self, layout: BatchLayout, bucket: Bucket | None) -> BatchLayout:
        """With padding rows, whose slots are in the scratch page."""
        padding = bucket.tokens - len(layout.slots) if bucket and bucket.runs_padding else 0
        if not padding:
            return layout
        scratch_slots = np.arange(padding, dtype=np.int32) % self.limits.page_size
        return evolve(
            layout,
            positions=np.concatenate([layout.positions, np.zeros(padding, np.int32)]),
            slots=np.concatenate([layout.slots, scratch_slots]),
        )
