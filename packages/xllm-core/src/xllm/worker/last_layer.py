"""A prompt's last layer, run by itself for only the rows that are read."""

from collections.abc import Sequence
from typing import TypeGuard

import torch
from attrs import frozen
from torch import Tensor

from xllm.backend import Attention, StepInputs, StepOutputs
from xllm.backend.attention import SelectiveAttention
from xllm.backend.graphs import GroupPlans
from xllm.engine.commands import Step
from xllm.models.model import EarlyStoppingModel, Model
from xllm.worker.stream import CheckedStream


@frozen
class LastLayer:
    """Finishes a step that has stopped early. It runs eagerly, and without the padding."""

    model: EarlyStoppingModel
    attentions: Sequence[SelectiveAttention]
    stream: CheckedStream

    @classmethod
    def of(
        cls, model: Model, attentions: Sequence[Attention], stream: CheckedStream
    ) -> "LastLayer | None":
        """`None` unless the model and all its attentions allow it."""
        if isinstance(model, EarlyStoppingModel) and model.can_stop_early:
            selective = [each for each in attentions if _is_selective(each)]
            if len(selective) == len(attentions):
                return cls(model, selective, stream)
        return None

    def __call__(self, hidden: Tensor, inputs: StepInputs, step: Step) -> StepOutputs:
        read_rows = step.read_rows
        assert read_rows is not None
        groups = zip(self.attentions, step.layouts, strict=True)
        plans = [attention.plan_for_rows(layout, read_rows) for attention, layout in groups]

        live = inputs.live
        unpadded = inputs._replace(
            tokens=inputs.tokens[:live],
            positions=inputs.positions[:live],
            plan=GroupPlans(tuple(plans)),
            named={name: rows[:live] for name, rows in inputs.named.items()},
        )
        rows = self.stream.to_device(torch.tensor(read_rows).long(), hidden.device)
        return self.model.finish(hidden[:live], unpadded, rows)


def _is_selective(attention: Attention) -> TypeGuard[SelectiveAttention]:
    return hasattr(attention, "plan_for_rows")  # `isinstance` would not see through a `WrappedOp`
