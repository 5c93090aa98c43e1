"""Quantizing a matrix as it loads. It runs on the host, and its arguments and results lie there."""

from typing import Protocol

import torch
from attrs import frozen
from torch import Tensor
from torch.nn import functional

from xllm.backend.arithmetic import ceil_div
from xllm.backend.device import Target
from xllm.backend.op import OpSpec
from xllm.backend.quantized import Code, Quantized

LEAST_SCALE = 1e-30
SCALE_MASK = -256  # keeps 16 significant bits of a float32, which suffice

_VALUES_AT_ONCE = 1 << 18  # so that the passes stay in the cache


class Quantizer(Protocol):
    """Rounds `[outputs, inputs]` matrices of floats to integers."""

    def column_squares(self, weight: Tensor, /) -> Tensor:
        """The sum of each column's squares, in float32."""

    def __call__(self, weight: Tensor, multipliers: Tensor, importance: Tensor, /) -> Quantized:
        """`weight * multipliers`, quantized. Those and `importance` have a float32 for each column.

        A group is rounded to the nearest of evenly spaced levels, which include 0 and span
        `range_share` of it. Its scale is then the one that fits these codes best, by least squares
        in which each column counts by its importance.
        """


@frozen(kw_only=True)
class QuantizerSpec(OpSpec[Quantizer]):
    """For `int8` or `int4`."""

    name = "quantizer"
    methods = ()
    in_graphs = False
    optional = True

    kind: Code

    @property
    def group(self) -> int:
        return 32 if self.kind == "int4" else 64

    @property
    def top_code(self) -> int:
        return 15 if self.kind == "int4" else 255

    @property
    def range_share(self) -> float:
        """With only 16 levels, clipping pays."""
        return 0.96 if self.kind == "int4" else 1.0

    def reference(self, target: Target) -> Quantizer:
        return TorchQuantizer(self)


@frozen
class TorchQuantizer:
    """The reference's `Quantizer`."""

    spec: QuantizerSpec

    def column_squares(self, weight: Tensor) -> Tensor:
        return torch.stack([part.float().square().sum(0) for part in _in_parts(weight)]).sum(0)

    def __call__(self, weight: Tensor, multipliers: Tensor, importance: Tensor) -> Quantized:
        inputs = weight.shape[-1]
        importance = self._grouped(importance)
        fits = [
            self._fit(self._grouped(part * multipliers), importance) for part in _in_parts(weight)
        ]
        codes, scales, zeros = map(torch.cat, zip(*fits, strict=True))
        return Quantized(
            kind=self.spec.kind,
            codes=codes.flatten(1)[:, :inputs],
            scales=scales,
            zeros=zeros,
            group=self.spec.group,
        )

    def _grouped(self, values: Tensor) -> Tensor:
        """With the last axis padded, and cut into groups."""
        group = self.spec.group
        if padding := -values.shape[-1] % group:
            values = functional.pad(values, (0, padding))
        return values.reshape(*values.shape[:-1], -1, group)

    def _fit(self, values: Tensor, importance: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """The codes, scales and zeros of groups that lie along the last axis."""
        top_code = self.spec.top_code
        low = values.amin(-1, keepdim=True).clamp_(max=0)
        high = values.amax(-1, keepdim=True).clamp_(min=0)
        per_unit = top_code / (high - low).clamp_(min=LEAST_SCALE)
        zeros = (-low * per_unit).round_()

        steps = (values * (per_unit / self.spec.range_share)).round_()
        steps.clamp_(-zeros, top_code - zeros)

        weighted = steps * importance
        squares = (weighted * steps).sum(-1).clamp_(min=LEAST_SCALE)
        scales = (weighted.mul_(values).sum(-1) / squares).clamp_(min=LEAST_SCALE)
        scales = (scales.view(torch.int32) & SCALE_MASK).view(torch.float32)

        codes = steps.add_(zeros).short()  # torch converts floats straight to bytes slowly
        return codes.byte(), scales, zeros[..., 0].byte()


def _in_parts(weight: Tensor) -> list[Tensor]:
    rows = ceil_div(_VALUES_AT_ONCE, weight.shape[-1])
    return [weight[first : first + rows] for first in range(0, len(weight), rows)]
