"""The one form that quantized weights take between a checkpoint and a backend."""

from __future__ import annotations

from typing import TYPE_CHECKING, Literal

from attrs import frozen

if TYPE_CHECKING:
    from torch import Tensor

Code = Literal["int4", "int8", "fp8", "mxfp4"]
"""Each is also the feature that a plugin lists to be offered such weights."""

_E2M1_MAGNITUDES = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)
E2M1_VALUES = (*_E2M1_MAGNITUDES, *(-magnitude for magnitude in _E2M1_MAGNITUDES))
"""The 4-bit float that each code of `mxfp4` stands for."""


@frozen(kw_only=True, eq=False)
class Quantized:
    """A quantized matrix, in which a weight is `(code - zero) * scale`.

    A group of neighbouring inputs shares its zero and its scale. Codes of `mxfp4` stand for
    `E2M1_VALUES`; its zeros are 0, and its scales are powers of two.
    """

    kind: Code
    codes: Tensor
    """`[..., outputs, inputs]`, a byte each: uint8, or float8_e4m3fn."""
    scales: Tensor
    """`[..., outputs, groups]`, float32. The last group may be short."""
    zeros: Tensor
    """Likewise, uint8."""
    group: int
    order: Tensor | None = None
    """int32. Column `i` of `codes` multiplies input `order[i]`."""

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(self.codes.shape)

    @property
    def bits(self) -> int:
        return 4 if self.kind in ("int4", "mxfp4") else 8

    @property
    def nbytes(self) -> int:
        """Once packed, with a word for each group."""
        return self.codes.numel() * self.bits // 8 + self.scales.nbytes

    def widened(self) -> Tensor:
        """In float32, with the columns in the inputs' order."""
        inputs = self.shape[-1]
        zeros = self.zeros.repeat_interleave(self.group, -1)[..., :inputs]
        scales = self.scales.repeat_interleave(self.group, -1)[..., :inputs]
        weight = (self.decoded(self.codes) - zeros) * scales
        return weight if self.order is None else weight[..., self.order.argsort()]

    def decoded(self, codes: Tensor) -> Tensor:
        """The numbers that some of its codes stand for, in float32."""
        if self.kind == "mxfp4":
            return self.scales.new_tensor(E2M1_VALUES)[codes.int()]
        return codes.float()
