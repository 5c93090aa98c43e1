"""LoRA adapters beside a base model, so that each row of a step can have another."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from xllm.backend import Embedding, Linear
from xllm.backend.active import Backend
from xllm.backend.ops.lora import Lora, LoraSpec
from xllm.checkpoint import adapter
from xllm.checkpoint.names import EMBEDDING, HEAD, tensor_key
from xllm.errors import CheckpointError
from xllm.models.sharding import Size, held_part, held_size, whole_size


class _Target(NamedTuple):
    """The matrices behind one op, as `Builder.linear` was told of them."""

    op: Lora
    inputs: Size
    outputs: dict[str, Size]
    """By the key of each matrix."""
    order: Tensor | None


class Adapters:
    """A model's LoRA ops, and the adapter of each row that is going through them.

    A quantized copy of the model shares them.
    """

    def __init__(self, backend: Backend, slots: int, most_rank: int) -> None:
        self.row_slots: Tensor | None = None
        """`None` while no row has an adapter."""
        self.changes_head = False
        """Whether any adapter so far has."""
        self._backend = backend
        self._slots = slots
        self._most_rank = most_rank
        self._targets: dict[tuple[str, ...], _Target] = {}

    @property
    def parameters(self) -> int:
        """How many there is room for."""
        return sum(
            self._slots
            * self._most_rank
            * len(target.outputs)
            * sum(map(held_size, [target.inputs, *target.outputs.values()]))
            for target in self._targets.values()
        )

    def linear(
        self, base: Linear, inputs: Size, outputs: Mapping[str, Size], order: Tensor | None = None
    ) -> Linear:
        """`base` with the updates of the named projections."""
        return _Adapted(self, base, product=self._op(inputs, outputs, order))

    def table(self, base: Embedding, name: str, shape: tuple[int, int], tied: bool) -> Embedding:
        """`base` with the updates of its lookups, and if it is tied, with those of the head."""
        vocab_size, width = shape
        lookup = self._op(vocab_size, {name: width}, looks_up=True)
        is_head = tied and tensor_key(f"{name}.weight") == EMBEDDING
        product = self._op(width, {"lm_head": vocab_size}) if is_head else None
        return _Adapted(self, base, product=product, lookup=lookup)

    def install(self, slot: int, name: str, updates: Mapping[str, adapter.Lora]) -> None:
        """Put an adapter's updates, by the key of the matrix that each changes, into a slot."""
        for key, update in updates.items():
            self._check(name, key, update)
        self.changes_head |= HEAD in updates

        for target in self._targets.values():
            a, b = _fused(target, updates)
            with self._backend.stream.scope():
                target.op.install(slot, a, b)

    def _op(
        self,
        inputs: Size,
        outputs: Mapping[str, Size],
        order: Tensor | None = None,
        *,
        looks_up: bool = False,
    ) -> Lora:
        by_key = {tensor_key(f"{name}.weight"): size for name, size in outputs.items()}
        keys = tuple(by_key)
        if keys not in self._targets:
            spec = LoraSpec(
                inputs=held_size(inputs),
                outputs=sum(map(held_size, outputs.values())) if order is None else len(order),
                slots=self._slots,
                rank=self._most_rank * len(keys),
                looks_up=looks_up,
            )
            self._targets[keys] = _Target(self._backend.make(spec), inputs, by_key, order)
        return self._targets[keys].op

    def _check(self, name: str, key: str, update: adapter.Lora) -> None:
        target = next((each for keys, each in self._targets.items() if key in keys), None)
        if target is None:
            change = f"changes {key}, which is no plain projection of the model"
            raise adapter.only_merged(name, change)

        rank = len(update.a)
        if rank > self._most_rank:
            raise CheckpointError(
                f"the adapter {name} has rank {rank}, but max_lora_rank is {self._most_rank}"
            )
        shapes = tuple(update.b.shape), tuple(update.a.shape)
        wanted = (whole_size(target.outputs[key]), rank), (rank, whole_size(target.inputs))
        if shapes != wanted:
            raise CheckpointError(
                f"the adapter {name} does not fit {key} of this model: "
                f"its matrices have the shapes {shapes}, and not {wanted}"
            )
        if not (update.a.isfinite().all() and update.b.isfinite().all()):
            raise CheckpointError(f"the adapter {name} has values for {key} that are not finite")


@contextmanager
def applying(adapters: Adapters | None, row_slots: Tensor | None) -> Iterator[None]:
    """Within this, the rows that go through a model get the adapters in these slots."""
    if adapters is None:
        yield
        return

    adapters.row_slots = row_slots
    try:
        yield
    finally:
        adapters.row_slots = None


class _Adapted(nn.Module):
    """A projection or a token table, with the update of each row's adapter."""

    def __init__(
        self, adapters: Adapters, base: Any, product: Lora | None, lookup: Lora | None = None
    ) -> None:
        super().__init__()
        self.adapters = adapters
        self.base = base
        self.product_update = product
        self.lookup_update = lookup

    def forward(self, x: Tensor) -> Tensor:
        return self._updated(self.product_update, self.base(x), x)

    def lookup(self, tokens: Tensor) -> Tensor:
        return self._updated(self.lookup_update, self.base.lookup(tokens), tokens)

    def _updated(self, update: Lora | None, base: Tensor, x: Tensor) -> Tensor:
        slots = self.adapters.row_slots
        return base if update is None or slots is None else update(base, x, slots)


def _fused(target: _Target, updates: Mapping[str, adapter.Lora]) -> tuple[Tensor, Tensor]:
    """This rank's `a` and `b` for a whole op. Each projection has its own components."""
    a_parts = []
    b_parts = []
    for key, outputs in target.outputs.items():
        if update := updates.get(key):
            a_parts.append(held_part(update.a.T, target.inputs).T.float())
            b_parts.append(held_part(update.b, outputs).T.float() * update.scale)
        else:
            a_parts.append(torch.zeros(0, held_size(target.inputs)))
            b_parts.append(torch.zeros(0, held_size(outputs)))

    b = torch.block_diag(*b_parts)  # type: ignore[no-untyped-call]
    return torch.cat(a_parts), b if target.order is None else b[:, target.order]
