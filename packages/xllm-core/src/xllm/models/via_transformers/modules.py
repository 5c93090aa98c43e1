"""The modules that take the place of Transformers' own, each around ops of the backend."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from xllm.backend import Collectives, Embedding, GroupedMatmul, Norm, Router, StepInputs, Target
from xllm.models.kv_cache import LayerCache
from xllm.models.via_transformers.attention import AttentionCall


class Swapped(nn.Module):
    """A module whose work every backend can capture, and which is as batch-invariant as its ops."""

    def __init__(self, target: Target) -> None:
        super().__init__()
        self._dtype = target.activation_dtype
        self.weight = torch.empty(0, dtype=target.activation_dtype, device=target.device)
        """Models ask a module's weight for its dtype and device."""

    def as_rows(self, x: Tensor, width: int) -> Tensor:
        """As ops take their inputs."""
        rows = x.reshape(-1, width).to(self._dtype)
        return rows if rows.stride(1) == 1 else rows.contiguous()


class RowWise(Swapped):
    """Ops that are applied in turn along the last axis: a projection, or a whole MLP."""

    def __init__(self, target: Target, *ops: Callable[[Tensor], Tensor]) -> None:
        super().__init__(target)
        self._ops = ops
        self.with_weights = nn.ModuleList(op for op in ops if isinstance(op, nn.Module))

    def forward(self, x: Tensor) -> Tensor:
        rows = self.as_rows(x, x.shape[-1])
        for op in self._ops:
            rows = op(rows)
        return rows.view(*x.shape[:-1], rows.shape[1]).to(x.dtype)


class RouterLogits(RowWise):
    """A router's projection. Each of the results that the router had is the logits."""

    def __init__(self, target: Target, projection: Callable[[Tensor], Tensor], count: int) -> None:
        super().__init__(target, projection)
        self._count = count

    def forward(self, x: Tensor) -> tuple[Tensor, ...]:  # type: ignore[override]
        return (super().forward(x),) * self._count


class RowNorm(Swapped):
    """An RMSNorm or a LayerNorm along the last axis."""

    def __init__(self, target: Target, norm: Norm) -> None:
        super().__init__(target)
        self.norm = norm

    def forward(self, x: Tensor) -> Tensor:
        normed, _ = self.norm(self.as_rows(x, x.shape[-1]), None)
        return normed.view(x.shape).to(x.dtype)


class TokenTable(Swapped):
    """The embedding of the tokens, or of their positions."""

    def __init__(self, target: Target, table: Embedding, scale: float) -> None:
        super().__init__(target)
        self.table = table
        self._scale = scale

    def forward(self, tokens: Tensor) -> Tensor:
        rows = self.table.lookup(tokens.flatten().int())
        if self._scale != 1:
            rows = rows * self._scale
        return rows.view(*tokens.shape, -1)


class RotaryTable(Swapped):
    """A rotary embedding's results for every position, computed once.

    So they cannot depend on the longest sequence in a batch, as those of LongRoPE otherwise do.
    """

    def __init__(
        self, target: Target, rotary: nn.Module, calls: list[dict[str, Any]], positions: int
    ) -> None:
        super().__init__(target)
        self._tables: dict[tuple[Any, ...], list[str]] = {}
        """The buffers for each set of further arguments, such as the type of a layer."""
        x = torch.zeros(1, 1, 1, dtype=target.activation_dtype)

        for call in calls:
            further = dict(list(call.items())[2:])
            key = tuple(further.values())
            if key in self._tables:
                continue
            axes = call["position_ids"].shape[:-2]  # M-RoPE's, which are all alike for text
            results = rotary(x, torch.arange(positions)[:, None].expand(*axes, -1, 1), **further)
            self._is_tuple = isinstance(results, tuple)

            self._tables[key] = []
            for result in results if self._is_tuple else [results]:
                name = f"table_{len(self._buffers)}"
                self.register_buffer(name, result.contiguous().to(target.device))
                self._tables[key].append(name)

    def forward(self, x: Tensor, position_ids: Tensor, *args: Any, **kwargs: Any) -> Any:
        positions = position_ids.reshape(-1, position_ids.shape[-2])[0]
        names = self._tables[(*args, *kwargs.values())]
        results = tuple(getattr(self, name).index_select(0, positions) for name in names)
        return results if self._is_tuple else results[0]


class PagedLayer(Swapped):
    """One call of the attention interface, over its layer of the paged cache."""

    def __init__(self, target: Target, cache: LayerCache, sinks: Tensor | None) -> None:
        super().__init__(target)
        self.cache = cache
        self.sinks = None if sinks is None else nn.Buffer(sinks.float().to(target.device))

    def forward(self, call: AttentionCall, step: StepInputs) -> Tensor:
        rows, heads, _, key_size = call.query.shape
        value_size = call.value.shape[-1]
        size = max(key_size, value_size)
        q, k, v = (
            self.as_rows(_padded(x, size), x.shape[1] * size)
            for x in (call.query, call.key, call.value)
        )

        sinks = () if self.sinks is None else (self.sinks,)
        mixed = self.cache.attend(q, k, v, step, *sinks).view(rows, 1, heads, size)
        return mixed[..., :value_size].contiguous().to(call.query.dtype)


def _padded(x: Tensor, size: int) -> Tensor:
    """With zeros, since the cache has one size for keys and values."""
    while x.shape[-1] < size:
        x = torch.cat([x, x[..., : size - x.shape[-1]] * 0.0], dim=-1)
    return x


class RoutedExperts(Swapped):
    """A layer's experts with the backend's router, for the results of a `RouterLogits`."""

    def __init__(
        self,
        target: Target,
        router: Router,
        products: tuple[GroupedMatmul, GroupedMatmul],
        collectives: Collectives | None,
    ) -> None:
        super().__init__(target)
        self.router = router
        self.up, self.down = products
        self.collectives = collectives

    def forward(self, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
        x, logits = (self.as_rows(each, each.shape[-1]) for each in (hidden_states, top_k_weights))
        rows, counts, routes = self.router.dispatch(x, logits)
        mixed = self.router.combine(self.down(self.up(rows, counts), counts), routes)
        if self.collectives:
            mixed = self.collectives.sum(mixed)
        return mixed.view(hidden_states.shape).to(hidden_states.dtype)


class Experts(nn.Module):
    """A layer's experts as two grouped products, for the routes that the model's router chose.

    `original` has lost its matrices. It has any biases, and the activation unless `up` applies it.
    """

    def __init__(
        self,
        target: Target,
        original: Any,
        products: tuple[GroupedMatmul, GroupedMatmul],
        collectives: Collectives | None,
        *,
        count: int,
        is_activated: bool,
    ) -> None:
        super().__init__()
        self.original = original
        self.up, self.down = products
        self.collectives = collectives
        self._dtype = target.activation_dtype
        self._count = count
        self._is_activated = is_activated

    def forward(self, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
        chosen = top_k_index.shape[-1]
        experts, order = top_k_index.flatten().sort(stable=True)
        one_hot = experts[:, None] == torch.arange(self._count, device=experts.device)
        counts = one_hot.sum(0).to(torch.int32)

        rows = hidden_states.index_select(0, order // chosen).to(self._dtype)
        rows = self.up(rows, counts)
        if not self._is_activated:
            rows = self._activate(rows, experts)
        rows = self._finish(self.down(rows, counts), experts)

        terms = rows.index_select(0, order.argsort()).view(-1, chosen, rows.shape[-1])
        mixed = (terms * top_k_weights.reshape(-1, chosen, 1)).sum(1).to(self._dtype)
        if self.collectives:
            mixed = self.collectives.sum(mixed)
        return mixed.to(hidden_states.dtype)

    def _activate(self, rows: Tensor, experts: Tensor) -> Tensor:
        original = self.original
        if original.has_bias:
            biases = original.gate_up_proj_bias if original.has_gate else original.up_proj_bias
            rows = rows + biases[experts]
        activated: Tensor = (original._apply_gate if original.has_gate else original.act_fn)(rows)
        return activated.to(self._dtype).contiguous()

    def _finish(self, rows: Tensor, experts: Tensor) -> Tensor:
        original = self.original
        if original.has_bias:
            rows = rows + original.down_proj_bias[experts]
        if getattr(original, "has_post_expert_norm", False):
            rows = original._apply_post_expert_norm(rows, experts)
        return rows
