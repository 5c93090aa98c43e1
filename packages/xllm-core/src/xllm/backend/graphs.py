"""Graph capture: record a step once, then replay it with new inputs."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from types import MappingProxyType
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol, runtime_checkable

from attrs import frozen

if TYPE_CHECKING:
    from torch import Tensor

    from xllm.backend.attention import BatchLayout
    from xllm.backend.ops.linear import Linear

# The names in `StepInputs.named`.
IMAGE_MASK = "image_mask"
"""1 in the row of an image token, and otherwise 0."""
IMAGE_FEATURES = "image_features"
"""Comes with the mask: an image token's embedding, then its DeepStack features."""
MROPE_POSITIONS = "mrope_positions"
"""A token's position in time, in rows and in columns."""
ADAPTER_SLOTS = "adapter_slots"
"""Each row's LoRA adapter: a slot from 1 up, or 0 for the base model."""
TARGET_STATES = "target_states"
"""For a draft head: the hidden states that the model has just computed."""
DRAFT_STATES = "draft_states"
"""For a draft head: the hidden states that a round of drafting goes on from."""


class CaptureError(Exception):
    """A capture has met work that a graph cannot hold. The step runs eagerly."""


@frozen
class Bucket:
    """A class of steps that one graph serves."""

    tokens: int
    """Steps are padded to this many rows."""
    variant: tuple[int, ...] = ()
    """Whatever else tells the backend's graphs apart, such as a bound on the context."""
    runs_padding: bool = True
    """If a replay skips the padding rows, attention is planned without them."""


class StepLimits(NamedTuple):
    """The largest steps that an engine's settings allow."""

    tokens: int
    sequences: int
    context: int
    page_size: int


class StepShape(NamedTuple):
    """A made-up step, which an engine runs before it serves."""

    decodes: int
    """How many sequences have one new token."""
    prefills: tuple[int, ...] = ()
    """The new tokens of each other sequence."""
    context: int = 0
    """The length of the first sequence, if that is more than its new tokens."""

    @property
    def tokens(self) -> int:
        return self.decodes + sum(self.prefills)


class GroupPlans(NamedTuple):
    """The plans of a model that has several cache groups."""

    plans: tuple[Any, ...]


class StepInputs(NamedTuple):
    """What a model's forward pass takes."""

    tokens: Tensor
    """int32. For one bucket this is always the same buffer, and so is `positions`."""
    positions: Tensor
    plan: Any
    """Fresh from `Attention.plan` on every replay. With several cache groups, `GroupPlans`."""
    caches: list[Any]
    live: int
    """How many leading rows are not padding. The output of the others is never read."""
    named: Mapping[str, Tensor] = MappingProxyType({})
    """More arrays, each `[rows, width]`, which only some models and steps have, such as images.

    A graph always gets the same names in the same buffers. One bucket may have several graphs.
    """
    stops_early: bool = False
    """Whether the model returns the last layer's input, for that layer to run outside the graph."""

    @property
    def plans(self) -> tuple[Any, ...]:
        """The plan of each cache group."""
        return self.plan.plans if isinstance(self.plan, GroupPlans) else (self.plan,)


class StepOutputs(NamedTuple):
    """What a model's forward pass returns."""

    hidden: Tensor
    """Valid until the next replay of any graph."""
    caches: list[Any]


StepFunction = Callable[[StepInputs], StepOutputs]


class Graphs(Protocol):
    """A backend's way to capture steps.

    It may also have these:

    - `takes_named_inputs = True`. Without it, steps with named inputs run eagerly.
    - `takes_encoders = True`, if it can capture a text encoder's step. That has no plan and no
      caches, its named inputs are int32 vectors, and the core picks the bucket.
    - `max_graphs`: how many the device can hold. Further buckets run eagerly.
    - `held_bytes`: the device memory of its graphs so far, which `max_graph_memory` bounds.
    - `warm_up_shapes(limits: StepLimits) -> Iterable[StepShape]`: steps to run in this order before
      serving. Together they should reach every usual bucket, and every kernel that an eager step
      can launch. Other buckets are captured on first use.
    """

    def bucket(self, layout: BatchLayout) -> Bucket | None:
        """The bucket for an unpadded step, or `None` to run it eagerly.

        It is asked for each cache group, and each group's plan is made for its own bucket.
        """

    def capture(self, step: StepFunction, inputs: StepInputs, bucket: Bucket) -> StepFunction:
        """A function that does what `step` does for any inputs of the bucket.

        `step` is a `torch.nn.Module`, whose buffers are those of the ops that are modules too.
        The core calls the result at once with `inputs`, so capturing need not run the step.
        If this raises, the caches must still be usable: the bucket runs eagerly from then on.
        """


@runtime_checkable
class HeadGraphs(Protocol):
    """`Graphs` that can hold the output head too."""

    def head_graph(self, head: Linear) -> Linear:
        """A function that does what `head` does. Its logits need last only until its next call."""
