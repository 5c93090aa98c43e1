"""Tensor and expert parallelism, applied from outside: a model asks for its tensors by name, and gets one rank's part.

A rank has some of the heads, of each MLP's width, of the experts and of the vocabulary. What a layer's
last projection gives is therefore one term of a sum over the ranks. Tensors with other names are whole on each.
"""

from typing import Any, NamedTuple

from attrs import evolve, field, frozen
from torch import Tensor

from xllm.backend import Collectives, Embedding, Linear, Router, RouterSpec
from xllm.checkpoint.weights import Part
from xllm.errors import ConfigError
from xllm.models.builder import Builder
from xllm.models.design import Design

_BY_QUERY_HEADS, _BY_KV_HEADS = {"q_proj", "q_b_proj", "kv_b_proj"}, {"k_proj", "v_proj"}
_WIDENING, _FUSED_WIDENING = {"gate_proj", "up_proj", "w1", "w3"}, {"gate_up_proj", "input_linear"}
_NARROWING = {"down_proj", "w2", "output_linear"}
_TABLES = {"embed_tokens", "lm_head"}


def share(length: int, place: int, places: int, units: tuple[int, ...] = ()) -> range:
    """One of nearly equal parts, cut at multiples of the first of `units` that leaves them within a tenth of that."""
    unit = next(
        (unit for unit in units if length % (unit * places) == 0 or length >= 10 * unit * places), 1
    )
    count = -(-length // unit)
    return range(count * place // places * unit, min(count * (place + 1) // places * unit, length))


def team_of(place: int, places: int, teams: int) -> tuple[int, int, int]:
    """With places dealt to fewer teams: this one's team, its place in that, and the team's size."""
    dealt = (share(places, team, teams) for team in range(teams))
    return next(
        (team, place - members.start, len(members))
        for team, members in enumerate(dealt)
        if place in members
    )


class Shard(NamedTuple):
    rank: int
    size: int
    ep_size: int
    """The experts are dealt to so many sets of ranks. Within a set, each expert is cut as an MLP is."""

    def heads(self, design: Design) -> tuple[range, range]:
        """Its query heads and its KV heads. With more ranks than KV heads, those are repeated."""
        group = design.heads // design.kv_heads
        if design.kv_heads >= self.size:
            kv = share(design.kv_heads, self.rank, self.size)
            return range(kv.start * group, kv.stop * group), kv
        if self.size > design.heads:
            raise ConfigError(
                f"tp_size is {self.size}, but the model has only {design.heads} attention heads"
            )
        head, place, places = team_of(self.rank, self.size, design.kv_heads)
        own = share(group, place, places)
        return range(head * group + own.start, head * group + own.stop), range(head, head + 1)

    def design(self, whole: Design) -> Design:
        heads, kv_heads = self.heads(whole)
        return evolve(whole, heads=len(heads), kv_heads=len(kv_heads))


@frozen
class ShardBuilder(Builder):
    """For `shard.design(whole)`, so attention asks for its own heads' sizes, and all else for the whole's."""

    shard: Shard = field(kw_only=True)
    whole: Design = field(kw_only=True)
    collectives: Collectives = field(kw_only=True)

    def embedding(self, name: str, vocab_size: int, width: int) -> Embedding:
        return _Table(
            super().embedding(name, vocab_size, width), self._vocabulary(vocab_size), self
        )

    def head(self, name: str, vocab_size: int, width: int) -> Linear:
        return _Table(super().head(name, vocab_size, width), self._vocabulary(vocab_size), self)

    def linear(
        self,
        inputs: int,
        outputs: dict[str, int],
        *,
        bias: bool = False,
        order: Tensor | None = None,
    ) -> Linear:
        if not outputs.keys() & {"o_proj", *_NARROWING}:
            return super().linear(inputs, outputs, bias=bias, order=order)
        term, total = (
            super().linear(inputs, outputs, bias=bias and self.shard.rank == 0, order=order),
            self.collectives.sum,
        )
        return lambda x: total(term(x))

    def router(self, spec: RouterSpec, bias: str | None) -> Router:
        held = self.held(spec.experts) if self.shard.ep_size > 1 else None
        return _Router(super().router(evolve(spec, held=held), bias), self.collectives)

    def held(self, experts: int) -> range:
        rank, size, sets = self.shard
        if sets > experts:
            raise ConfigError(f"ep_size is {sets}, but the model has only {experts} experts")
        return share(experts, rank // (size // sets), sets)

    def parts(self, name: str, shape: tuple[int, ...]) -> list[Part]:
        module, (rank, size, sets) = name.split(".")[-2], self.shard
        rows = max(len(shape) - 2, 0)
        if ".self_attn." in name:
            return self._attention_parts(name, module, shape)
        if module in _TABLES:
            return [_part(name, shape, 0, shape[0], self._vocabulary(shape[0])[rank])]
        if module not in _WIDENING | _FUSED_WIDENING | _NARROWING or (
            module in _NARROWING and len(shape) == 1
        ):
            return [Part(name, shape)]
        places = size // sets if len(shape) == 3 or ".experts." in name else size
        axis, copies = rows + (module in _NARROWING), 1 + (module in _FUSED_WIDENING)
        inner = shape[axis] // copies
        own = share(
            inner, rank % places, places, (128, 32)
        )  # so that groups of quantized weights stay whole
        parts = [
            _part(name, shape, axis, shape[axis], own, start)
            for start in range(0, shape[axis], inner)
        ]
        if len(shape) == 3:
            held = self.held(shape[0])
            parts = [
                part._replace(kept=(slice(held.start, held.stop), *part.kept[1:])) for part in parts
            ]
        return parts

    def _attention_parts(self, name: str, module: str, shape: tuple[int, ...]) -> list[Part]:
        whole, (queries, keys) = self.whole, self.shard.heads(self.whole)
        if module == "qkv_proj":
            runs = [(queries, 0), (keys, whole.heads), (keys, whole.heads + whole.kv_heads)]
            total = whole.heads + 2 * whole.kv_heads
        elif module in _BY_QUERY_HEADS or (module == "o_proj" and len(shape) == 2):
            runs, total = [(queries, 0)], whole.heads
        elif module in _BY_KV_HEADS:
            runs, total = [(keys, 0)], whole.kv_heads
        else:
            return [Part(name, shape)]
        axis = int(module == "o_proj")
        size = shape[axis] // sum(len(heads) for heads, _ in runs)
        return [
            _part(
                name,
                shape,
                axis,
                total * size,
                range(heads.start * size, heads.stop * size),
                first * size,
            )
            for heads, first in runs
        ]

    def _vocabulary(self, size: int) -> list[range]:
        return [share(size, rank, self.shard.size) for rank in range(self.shard.size)]


def _part(
    name: str, shape: tuple[int, ...], axis: int, length: int, kept: range, offset: int = 0
) -> Part:
    """Of a tensor that is `length` long on `axis`."""
    index = [
        slice(offset + kept.start, offset + kept.stop) if i == axis else slice(None)
        for i in range(len(shape))
    ]
    return Part(name, (*shape[:axis], length, *shape[axis + 1 :]), tuple(index))


class _Table:
    def __init__(self, part: Any, vocabulary: list[range], build: ShardBuilder) -> None:
        self._part, self._collectives = part, build.collectives
        self._own, self._widths = vocabulary[build.shard.rank], list(map(len, vocabulary))

    def __call__(self, x: Tensor) -> Tensor:
        return self._collectives.gather(self._part(x), self._widths)

    def lookup(self, tokens: Tensor) -> Tensor:
        return self._collectives.look_up(self._part, tokens, self._own)


class _Router:
    def __init__(self, router: Router, collectives: Collectives) -> None:
        self.dispatch, self._combine, self._total = router.dispatch, router.combine, collectives.sum

    def combine(self, y: Tensor, routes: Any) -> Tensor:
        return self._total(self._combine(y, routes))
