"""The forward pass of a step: as a graph where that is possible, and otherwise eagerly."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch
from attrs import define, evolve, field
from torch import Tensor

from xllm.backend import (
    Attention,
    BatchLayout,
    Bucket,
    Graphs,
    StepFunction,
    StepInputs,
    StepOutputs,
)
from xllm.backend.graphs import GroupPlans
from xllm.config import EngineConfig
from xllm.console import log
from xllm.engine.stats import DeviceStats
from xllm.engine.step import Step
from xllm.errors import describe
from xllm.models.model import IMAGE_FEATURES, IMAGE_MASK, MROPE_POSITIONS
from xllm.worker.stream import CheckedStream

CaptureVerdict = Callable[[str | None], str | None]
"""From why a capture has failed here, if it has, to why its graph may not be used, if at all."""


class _Graph(NamedTuple):
    buffers: Tensor
    """Its tokens and its positions."""
    replay: StepFunction


@define(kw_only=True)
class GraphRunner:
    model: StepFunction
    attentions: list[Attention]
    """One for each cache group."""
    caches: list[Any]
    """Updated in place, so that two models can share them."""
    graphs: Graphs | None
    stream: CheckedStream
    device: torch.device
    activation_dtype: torch.dtype
    config: EngineConfig
    page_size: int
    stats: DeviceStats
    capture_verdict: CaptureVerdict
    _captured: dict[tuple[Bucket, ...], _Graph | None] = field(factory=dict, init=False)
    """`None` where capture has failed, which is not tried again."""
    _sampled: list[Tensor] = field(init=False)
    """The tokens last sampled, on the device."""

    def __call__(self, step: Step, sampled: list[Tensor]) -> Tensor:
        """The hidden state of each row. More rows may follow, which mean nothing."""
        self._sampled = sampled
        outputs = self._replay(step)
        if isinstance(outputs, str):
            self.stats.eager_steps[outputs] += 1
            outputs = self.model(self._inputs(step, self._buffers(len(step.tokens)), None))
        hidden, self.caches[:] = outputs
        return hidden

    def free_graphs(self) -> None:
        self._captured.clear()

    def _replay(self, step: Step) -> StepOutputs | str:
        """The outputs, or the reason to run eagerly."""
        if not self.config.enable_graph:
            return "disabled"
        if self.graphs is None:
            return "unsupported"
        if step.images:
            return "images"
        if len(step.tokens) > self.config.max_tokens_for_graph_mode > 0:
            return "too_many_tokens"
        buckets = tuple(filter(None, map(self.graphs.bucket, step.layouts)))
        if len(buckets) < len(step.layouts) or len({each.tokens for each in buckets}) > 1:
            return "no_bucket"
        if buckets not in self._captured:
            self._captured[buckets] = self._capture(self.graphs, step, buckets)
        graph = self._captured[buckets]
        if graph is None:
            return "capture_failed"
        self.stats.graph_replays += 1
        return graph.replay(self._inputs(step, graph.buffers, buckets))

    def _capture(self, graphs: Graphs, step: Step, buckets: tuple[Bucket, ...]) -> _Graph | None:
        bucket = buckets[0]
        failure = None
        try:
            buffers = self._buffers(bucket.tokens)
            replay = graphs.capture(self.model, self._inputs(step, buffers, buckets), bucket)
        except Exception as error:
            failure = describe(error)

        if reason := self.capture_verdict(failure):
            log.warning(
                "graph capture failed, so these steps run eagerly", bucket=bucket, reason=reason
            )
            return None
        self.stats.graph_captures += 1
        return _Graph(buffers, replay)

    def _buffers(self, rows: int) -> Tensor:
        return torch.empty(2, rows, dtype=torch.int32, device=self.device)

    def _inputs(
        self, step: Step, buffers: Tensor, buckets: tuple[Bucket, ...] | None
    ) -> StepInputs:
        """Padding rows are written anew on every step, so none keeps the slot of an earlier one."""
        live, rows = len(step.tokens), buffers.shape[1]
        values = np.zeros((2, rows), np.int32)
        values[:, :live] = step.tokens, step.positions[0]
        plans = tuple(
            attention.plan(self._padded(layout, rows), buckets[group] if buckets else None)
            for group, (attention, layout) in enumerate(
                zip(self.attentions, step.layouts, strict=True)
            )
        )
        tokens, positions = self.stream.upload(buffers, values).unbind()
        if step.carried.size:
            rows_carried, places = self.stream.place(
                torch.from_numpy(step.carried).long(), self.device
            )
            sampled = torch.cat(self._sampled) if len(self._sampled) > 1 else self._sampled[0]
            tokens.index_copy_(0, rows_carried, sampled.index_select(0, places).clamp_(min=0).int())
        return StepInputs(
            tokens,
            positions,
            plans[0] if len(plans) == 1 else GroupPlans(plans),
            self.caches,
            live,
            self._named(step),
        )

    def _padded(self, layout: BatchLayout, rows: int) -> BatchLayout:
        padding = rows - len(layout.slots)
        if not padding:
            return layout
        scratch = np.arange(padding, dtype=np.int32) % self.page_size
        return evolve(
            layout,
            positions=np.pad(layout.positions, (0, padding)),
            slots=np.concatenate([layout.slots, scratch]),
        )

    def _named(self, step: Step) -> dict[str, Tensor]:
        if step.images is None:
            return {}
        rows, features = map(torch.from_numpy, step.images)
        mask = torch.zeros(len(step.tokens), 1, dtype=torch.int32)
        mask[rows] = 1
        spread = torch.empty(len(mask), features[0].numel(), dtype=self.activation_dtype)
        spread[rows] = features.flatten(1).to(self.activation_dtype)

        named = {IMAGE_MASK: mask, IMAGE_FEATURES: spread}
        if len(step.positions) > 1:
            named[MROPE_POSITIONS] = torch.from_numpy(step.positions).T.contiguous()
        return {name: self.stream.place(values, self.device) for name, values in named.items()}
