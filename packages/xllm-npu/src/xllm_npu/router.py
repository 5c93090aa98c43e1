"""Routing to experts on three kernels: gating, the sort by expert, and the weighted sum."""

from typing import NamedTuple

import torch
import torch_npu
from torch import Tensor

from xllm.backend import RouterSpec, ceil_div

_MAX_EXPERTS = 2048
_GROUP_ALIGNMENT = 32
_NORM_TYPES = {"softmax": 0, "sigmoid": 1}


class Routes(NamedTuple):
    """For each row and each of its experts, its index among the sorted rows, and its weight."""

    indices: Tensor
    """-1 for an expert on another device."""
    weights: Tensor


class TopKRouter:
    """The `Router` on torch_npu."""

    def __init__(self, spec: RouterSpec, bias: Tensor) -> None:
        self._spec = spec
        self._bias = bias

    @staticmethod
    def supports(spec: RouterSpec) -> bool:
        group_size = spec.experts // spec.groups
        aligned_size = ceil_div(group_size, _GROUP_ALIGNMENT) * _GROUP_ALIGNMENT
        return (
            group_size > 2
            and aligned_size * spec.groups <= _MAX_EXPERTS
            and spec.group_judges <= 2
            and (spec.normalize or spec.scoring == "softmax")
        )

    def dispatch(self, x: Tensor, logits: Tensor) -> tuple[Tensor, Tensor, Routes]:
        spec = self._spec
        held = spec.held or range(spec.experts)
        weights, chosen = self._gate(logits)
        rows, indices, counts, _ = torch_npu.npu_moe_init_routing_v2(
            x.contiguous(),
            chosen,
            active_num=chosen.numel(),
            expert_num=spec.experts,
            expert_tokens_num_type=1,  # counts, and not their running sum
            expert_tokens_num_flag=True,
            active_expert_range=[held.start, held.stop],
        )
        return rows, counts.to(torch.int32), Routes(indices.view(chosen.shape), weights)

    def combine(self, y: Tensor, routes: Routes) -> Tensor:
        if self._spec.held is None:
            return _weighted_sum(y, *routes)

        # Other devices' rows may hold NaN, so their terms read an own row, with weight 0.
        is_held = routes.indices >= 0
        own_index = routes.indices.amax(1, keepdim=True)
        indices = torch.where(is_held, routes.indices, own_index.clamp(min=0))
        total = _weighted_sum(y, indices, routes.weights * is_held)
        return torch.where(own_index >= 0, total, 0)

    def _gate(self, logits: Tensor) -> tuple[Tensor, Tensor]:
        """The kernel always normalizes sigmoids, and never a softmax."""
        spec = self._spec
        must_normalize = spec.normalize and spec.scoring == "softmax"
        weights, chosen, _ = torch_npu.npu_moe_gating_top_k(
            logits.float(),
            spec.chosen,
            bias=self._bias,
            k_group=spec.chosen_groups,
            group_count=spec.groups,
            group_select_mode=spec.group_judges - 1,
            norm_type=_NORM_TYPES[spec.scoring],
            routed_scaling_factor=1.0 if must_normalize else spec.scale,
        )
        if must_normalize:
            weights = weights * (spec.scale / weights.sum(-1, keepdim=True))
        return weights, chosen


def _weighted_sum(y: Tensor, indices: Tensor, weights: Tensor) -> Tensor:
    total: Tensor = torch_npu.npu_moe_token_unpermute(y, indices.flatten(), weights.to(y.dtype))
    return total
