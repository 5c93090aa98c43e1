"""The base of every op's spec."""

from __future__ import annotations

from abc import ABC, abstractmethod
from typing import TYPE_CHECKING, Any, ClassVar, Generic, TypeVar

if TYPE_CHECKING:
    from collections.abc import Iterable

    from xllm.backend.cases import Call, Case, CaseData
    from xllm.backend.device import Target

Op = TypeVar("Op")


class OpSpec(ABC, Generic[Op]):
    """What an op must compute, apart from its weights. A subclass defines a kind of op.

    An op may say whether a graph can hold it, in an attribute `capturable`. Steps that use one
    which cannot be captured run eagerly. Without the attribute, a backend's ops count as
    capturable, and an extension's do not, since the backend's graphs may not see their work.

    An op that rounds more by design, such as a product with FP8 activations, states the relative
    error that checks must allow it in an attribute `tolerance`.
    """

    name: ClassVar[str]
    """If there is a hook `xllm_NAME`, a plugin is asked there first, and then at `xllm_op`."""
    methods: ClassVar[tuple[str, ...]] = ("__call__",)
    """Those of the op that compute, which `xllm_wrap_op` is offered."""
    in_graphs: ClassVar[bool] = True
    """Whether it runs within the model's forward pass, which is what a graph holds."""
    optional: ClassVar[bool] = False
    """Whether its reference only calls the backend's own ops, so that using it is no fallback."""

    @property
    def features(self) -> frozenset[str]:
        """The optional features that it needs. A plugin that does not list them is not asked."""
        return frozenset()

    @abstractmethod
    def reference(self, target: Target, /, *args: Any, **weights: Any) -> Op:
        """The op in plain torch. It defines the right result, and serves where plugins decline."""

    def probe(self, data: CaseData, rows: int, /, *args: Any, **weights: Any) -> Iterable[Call]:
        """What the start-up check tries on the op that a model has asked for, with so many rows.

        The first call is also timed. An op without any is checked on `cases` instead.
        """
        return ()

    @classmethod
    def cases(cls, data: CaseData) -> Iterable[Case]:
        """What the conformance kit compares with the reference: shapes that fit no tile."""
        return ()

    @classmethod
    def benchmark(cls, data: CaseData) -> Case | None:
        """What the conformance kit times: a shape that real models have."""
        return None
