"""The one form that quantized weights take between a checkpoint and a backend."""

from __future__ import annotations

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, Literal, NamedTuple

from attrs import evolve, frozen

if TYPE_CHECKING:
    from torch import Tensor

Code = Literal["int4", "int8", "fp8", "mxfp4"]
"""Each is also the feature that a plugin lists to be offered such weights."""

BlockCode = Literal["q5_0", "q2_k", "q3_k", "q4_k", "q5_k", "q6_k"]
"""Likewise, for those of GGUF's types that no `Code` holds exactly."""

BLOCK = 32
"""With a `BlockCode`, the inputs and a group are multiples of this."""


class BlockFormat(NamedTuple):
    """What all matrices of a `BlockCode` have in common. Their scales and minimums fit float16."""

    bits: int
    sub_block: int | None = None
    """The inputs that share a sub-scale. Without sub-scales, a group is one `BLOCK`."""
    has_minimums: bool = False

    @property
    def zero(self) -> int:
        return 0 if self.has_minimums else 1 << (self.bits - 1)

    @property
    def sub_scale_bits(self) -> int:
        """The sub-scales and sub-minimums of a `BLOCK` share 16 bits."""
        per_sub_block = 2 if self.has_minimums else 1
        return 16 * (self.sub_block or BLOCK) // (BLOCK * per_sub_block)


BLOCK_FORMATS: dict[str, BlockFormat] = {
    "q5_0": BlockFormat(bits=5),
    "q2_k": BlockFormat(bits=2, sub_block=16, has_minimums=True),
    "q3_k": BlockFormat(bits=3, sub_block=16),
    "q4_k": BlockFormat(bits=4, sub_block=32, has_minimums=True),
    "q5_k": BlockFormat(bits=5, sub_block=32, has_minimums=True),
    "q6_k": BlockFormat(bits=6, sub_block=16),
}

_E2M1_MAGNITUDES = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)
E2M1_VALUES = (*_E2M1_MAGNITUDES, *(-magnitude for magnitude in _E2M1_MAGNITUDES))
"""The 4-bit float that each code of `mxfp4` stands for."""


@frozen(kw_only=True, eq=False)
class Quantized:
    """A quantized matrix, in which a weight is `(code - zero) * scale`.

    A group of neighbouring inputs shares its zero and its scale. Codes of `mxfp4` stand for
    `E2M1_VALUES`; its zeros are 0, and its scales are powers of two.

    GGUF's K-quants cut a group into sub-blocks. There a weight is
    `(code - zero) * scale * sub_scale - minimum * sub_minimum`.
    """

    kind: Code | BlockCode
    codes: Tensor
    """`[..., outputs, inputs]`, a byte each: uint8, or float8_e4m3fn."""
    scales: Tensor
    """`[..., outputs, groups]`, float32. The last group may be short."""
    zeros: Tensor
    """Likewise, uint8."""
    group: int
    order: Tensor | None = None
    """int32. Column `i` of `codes` multiplies input `order[i]`."""
    sub_scales: Tensor | None = None
    """`[..., outputs, sub-blocks]`, int8."""
    sub_minimums: Tensor | None = None
    """Likewise, uint8."""
    minimums: Tensor | None = None
    """Like `scales`."""

    @property
    def by_output(self) -> dict[str, Tensor]:
        """Its fields that have a row for each output."""
        names = "codes", "scales", "zeros", "sub_scales", "sub_minimums", "minimums"
        return {name: getattr(self, name) for name in names if getattr(self, name) is not None}

    def with_fields(self, fields: Mapping[str, Any]) -> Quantized:
        return evolve(self, **fields)

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(self.codes.shape)

    @property
    def bits(self) -> int:
        if self.kind in BLOCK_FORMATS:
            return BLOCK_FORMATS[self.kind].bits
        return 4 if self.kind in ("int4", "mxfp4") else 8

    @property
    def nbytes(self) -> int:
        """Once packed, with a word for each group, or with 16 bits for each float or `BLOCK`."""
        code_bytes = self.codes.numel() * self.bits // 8
        if self.kind not in BLOCK_FORMATS:
            return code_bytes + self.scales.nbytes
        floats = self.scales.numel() * (1 if self.minimums is None else 2)
        blocks = 0 if self.sub_scales is None else self.codes.numel() // BLOCK
        return code_bytes + 2 * (floats + blocks)

    @property
    def least_nbytes(self) -> int:
        """As `nbytes`, but with a byte for each of MXFP4's scales, which is all that they need."""
        return self.nbytes - (3 * self.scales.numel() if self.kind == "mxfp4" else 0)

    def widened(self) -> Tensor:
        """In float32, with the columns in the inputs' order."""
        inputs = self.shape[-1]

        def of_groups(values: Tensor) -> Tensor:
            return values.repeat_interleave(self.group, -1)[..., :inputs]

        def of_sub_blocks(values: Tensor) -> Tensor:
            return values.repeat_interleave(inputs // values.shape[-1], -1)

        scales = of_groups(self.scales)
        if self.sub_scales is not None:
            scales = scales * of_sub_blocks(self.sub_scales)
        weight = (self.decoded(self.codes) - of_groups(self.zeros)) * scales
        if self.minimums is not None and self.sub_minimums is not None:
            weight -= of_groups(self.minimums) * of_sub_blocks(self.sub_minimums)
        return weight if self.order is None else weight[..., self.order.argsort()]

    def decoded(self, codes: Tensor) -> Tensor:
        """The numbers that some of its codes stand for, in float32."""
        if self.kind == "mxfp4":
            return self.scales.new_tensor(E2M1_VALUES)[codes.int()]
        return codes.float()
