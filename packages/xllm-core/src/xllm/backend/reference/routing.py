"""Routing to experts in plain torch. No shape depends on data and the host reads nothing, so a graph can hold it."""

import torch
from torch import Tensor, nn

from xllm.backend.device import Target
from xllm.backend.ops import RouterSpec


class Routes(nn.Module):
    def __init__(self, target: Target, spec: RouterSpec, bias: Tensor) -> None:
        super().__init__()
        self.spec, self.bias = spec, nn.Buffer(bias.clone().to(target.device))

    def dispatch(self, x: Tensor, logits: Tensor) -> tuple[Tensor, Tensor, tuple[Tensor, Tensor]]:
        spec = self.spec
        scores = (
            logits.float().softmax(-1) if spec.scoring == "softmax" else logits.float().sigmoid()
        )
        merits = scores + self.bias
        if spec.groups > 1:
            grouped = merits.reshape(len(x), spec.groups, -1)
            best = grouped.topk(spec.group_judges).values.sum(-1).topk(spec.chosen_groups).indices
            kept = (best[..., None] == torch.arange(spec.groups, device=x.device)).any(1)
            merits = torch.where(kept[..., None], grouped, -torch.inf).flatten(1)
        chosen = merits.topk(spec.chosen).indices
        weights = scores.gather(1, chosen)
        if spec.normalize:
            weights = weights / (weights.sum(-1, keepdim=True) + 1e-20)
        held = spec.held or range(spec.experts)
        if spec.held:  # renumbered so that they come first
            chosen = (chosen - held.start) % spec.experts
            weights = weights * (chosen < len(held))
        order = chosen.flatten().argsort()
        counts = (
            (chosen.reshape(-1, 1) == torch.arange(len(held), device=x.device))
            .sum(0)
            .to(torch.int32)
        )
        return (
            x.index_select(0, order // spec.chosen),
            counts,
            (order.argsort(), weights * spec.scale),
        )

    def combine(self, y: Tensor, routes: tuple[Tensor, Tensor]) -> Tensor:
        places, weights = routes
        terms = y.index_select(0, places).reshape(*weights.shape, -1) * weights[..., None]
        return (
            (torch.where(weights[..., None] != 0, terms, 0) if self.spec.held else terms)
            .sum(1)
            .to(y.dtype)
        )
