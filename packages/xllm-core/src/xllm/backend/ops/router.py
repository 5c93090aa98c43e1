"""Routing rows to their experts, and combining the results."""

from collections.abc import Callable, Iterator
from typing import Any, Literal, NamedTuple, Protocol

import torch
from attrs import frozen
from torch import Tensor, nn

from xllm.backend.cases import Call, Case, CaseData
from xllm.backend.device import Target
from xllm.backend.op import OpSpec

_BFLOAT16_HALF = 0x3F00
_BFLOAT16_THREE_OCTAVES = 3 * 128


class Router(Protocol):
    """The two ends of a mixture of experts."""

    def dispatch(self, x: Tensor, logits: Tensor, /) -> tuple[Tensor, Tensor, Any]:
        """Each row once for each of its experts, sorted by expert; the counts; and the routes."""

    def combine(self, y: Tensor, routes: Any, /) -> Tensor:
        """For each original row, the weighted sum of its experts' results."""


@frozen(kw_only=True)
class RouterSpec(OpSpec[Router]):
    """Top-k routing: a row goes to the experts whose score plus bias is highest.

    Their results are weighted by their scores, without the bias.
    """

    name = "router"
    methods = ("dispatch", "combine")

    experts: int
    chosen: int
    scoring: Literal["softmax", "sigmoid"] = "softmax"
    normalize: bool = True
    """Whether the chosen scores are made to add up to 1, before `scale` multiplies them."""
    scale: float = 1.0
    groups: int = 1
    """Experts come from the best `chosen_groups` of these."""
    chosen_groups: int = 1
    group_judges: int = 1
    """A group counts as the sum of so many of its best experts."""
    held: range | None = None
    """With expert parallelism, the experts on this device. Only they are counted and combined."""

    @property
    def features(self) -> frozenset[str]:
        return frozenset(() if self.held is None else {"expert_parallel"})

    def reference(self, target: Target, bias: Tensor) -> Router:
        return TopKRouter(target, self, bias)

    def probe(self, data: CaseData, rows: int, bias: Tensor) -> Iterator[Call]:
        """Logits are distinct bfloat16 values from 0.5 up, since ties may be broken either way."""
        places = data.integers(2**30, rows, self.experts).argsort()
        bits = _BFLOAT16_HALF + places * max(_BFLOAT16_THREE_OCTAVES // self.experts, 1)
        logits = bits.short().view(torch.bfloat16).float()
        yield Call((data.random(rows, 128), logits), through=_mixture)

    @classmethod
    def cases(cls, data: CaseData) -> Iterator[Case]:
        specs = {
            "softmax": cls(experts=7, chosen=3),
            "groups, scaled": cls(
                experts=12, chosen=3, normalize=False, scale=2.5, groups=4, chosen_groups=2
            ),
            "sigmoid": cls(
                experts=12, chosen=4, scoring="sigmoid", groups=3, chosen_groups=2, group_judges=2
            ),
            "partial experts": cls(experts=7, chosen=3, held=range(2, 6)),
        }
        for name, spec in specs.items():
            calls = [
                Call((data.random(rows, 37), data.random(rows, spec.experts)), through=_mixture)
                for rows in (1, 33)
            ]
            yield Case(name, spec, {"bias": data.random(spec.experts, scale=0.1)}, calls)


class Routes(NamedTuple):
    """For each row and each of its experts, its index among the sorted rows, and its weight."""

    indices: Tensor
    weights: Tensor


class TopKRouter(nn.Module):
    """The reference's `Router`. No shape depends on data, so a graph can hold it."""

    def __init__(self, target: Target, spec: RouterSpec, bias: Tensor) -> None:
        super().__init__()
        self.spec = spec
        self.bias = nn.Buffer(bias.clone().to(target.device))

    def dispatch(self, x: Tensor, logits: Tensor) -> tuple[Tensor, Tensor, Routes]:
        spec = self.spec
        logits = logits.float()
        scores = logits.softmax(-1) if spec.scoring == "softmax" else logits.sigmoid()
        chosen = self._within_best_groups(scores + self.bias).topk(spec.chosen).indices
        weights = scores.gather(1, chosen)
        if spec.normalize:
            weights = weights / (weights.sum(-1, keepdim=True) + 1e-20)

        held = spec.held or range(spec.experts)
        if spec.held:  # renumbered so that they come first
            chosen = (chosen - held.start) % spec.experts
            weights = weights * (chosen < len(held))

        order = chosen.flatten().argsort()
        one_hot = chosen.reshape(-1, 1) == torch.arange(len(held), device=x.device)
        rows = x.index_select(0, order // spec.chosen)
        return rows, one_hot.sum(0).to(torch.int32), Routes(order.argsort(), weights * spec.scale)

    def combine(self, y: Tensor, routes: Routes) -> Tensor:
        weights = routes.weights[..., None]
        terms = y.index_select(0, routes.indices).reshape(*routes.weights.shape, -1) * weights
        if self.spec.held:  # other devices' rows may hold anything, even NaN
            terms = torch.where(weights != 0, terms, 0)
        return terms.sum(1).to(y.dtype)

    def _within_best_groups(self, merits: Tensor) -> Tensor:
        spec = self.spec
        if spec.groups == 1:
            return merits
        grouped = merits.reshape(len(merits), spec.groups, -1)
        group_merits = grouped.topk(spec.group_judges).values.sum(-1)
        best = group_merits.topk(spec.chosen_groups).indices
        kept = (best[..., None] == torch.arange(spec.groups, device=merits.device)).any(1)
        return torch.where(kept[..., None], grouped, -torch.inf).flatten(1)


def _mixture(router: Router) -> Callable[[Tensor, Tensor], Tensor]:
    """The router around experts of which number `i` multiplies by `i + 1`."""

    def mix(x: Tensor, logits: Tensor) -> Tensor:
        rows, counts, routes = router.dispatch(x, logits)
        row_numbers = torch.arange(len(rows), device=x.device)[:, None]
        experts = (row_numbers >= counts.cumsum(0)).sum(1, keepdim=True)
        return router.combine(rows * (experts + 1).to(rows.dtype), routes)

    return mix
