"""Routing to experts on four kernels: gating, the sort by expert, a gather and the weighted sum."""

from typing import NamedTuple

import torch_mlu_ops
from torch import Tensor

from xllm.backend import RouterSpec

_NO_GROUPS = (-1, 0)


class Routes(NamedTuple):
    """For each row and each of its experts, its index among the sorted rows, and its weight."""

    indices: Tensor
    weights: Tensor
    expert_starts: Tensor


class TopKRouter:
    """The `Router` on torch_mlu_ops."""

    def __init__(self, spec: RouterSpec, bias: Tensor) -> None:
        self._spec = spec
        self._bias = bias
        self._held = spec.held or range(spec.experts)

    @staticmethod
    def supports(spec: RouterSpec, bias: Tensor) -> bool:
        """Its softmax routes as DeepSeek-V2 does, or without groups, and its sigmoid as V3 does."""
        if spec.scoring == "softmax":
            return not bias.any() and (spec.groups == 1 or spec.group_judges == 1)
        return spec.groups > 1 and spec.group_judges == 2

    def dispatch(self, x: Tensor, logits: Tensor) -> tuple[Tensor, Tensor, Routes]:
        held = self._held
        weights, chosen = self._gate(logits.float().contiguous())
        sources, indices, counts, starts = torch_mlu_ops.moe_gen_idx(chosen, self._spec.experts)
        rows = torch_mlu_ops.moe_expand_input(
            x.contiguous(), sources, starts, held.start, len(held)
        )
        return rows, counts[held.start : held.stop], Routes(indices, weights, starts)

    def combine(self, y: Tensor, routes: Routes) -> Tensor:
        total: Tensor = torch_mlu_ops.moe_combine_result(
            y.contiguous(),
            routes.weights,
            routes.indices,
            None,  # a residual
            routes.expert_starts,
            self._held.start,
            len(self._held),
        )
        return total

    def _gate(self, logits: Tensor) -> tuple[Tensor, Tensor]:
        spec = self._spec
        groups = (spec.groups, spec.chosen_groups) if spec.groups > 1 else _NO_GROUPS
        choice = (logits, spec.chosen, spec.normalize, *groups)
        if spec.scoring == "softmax":
            weights, chosen = torch_mlu_ops.moe_softmax_topk(
                *choice,
                None,  # a mask
                "topk_logit",  # what it normalizes by: the sum of the chosen scores
                spec.scale,
            )
        else:
            weights, chosen = torch_mlu_ops.moe_sigmoid_topk(
                *choice, route_scale=spec.scale, score_bias=self._bias
            )
        return weights, chosen
