"""The ways in which published checkpoints store quantized matrices, each read into `Quantized`.

Only weights are read. Activations and the KV cache stay unquantized, so their scales are left out.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from xllm.backend import Code, Quantized, ceil_div
from xllm.errors import CheckpointError

Fetch = Callable[[str], Tensor | None]
"""One of a projection's tensors by the last part of its name, if it is there."""

_INTEGERS: dict[int, Code] = {4: "int4", 8: "int8"}
_AWQ_ORDER = [0, 4, 1, 5, 2, 6, 3, 7]  # where a word keeps each of eight neighbouring outputs
_MXFP4_BLOCK = 32
_E8M0_BIAS = 127
_LAYOUTS = {
    "awq": ("gemm",),
    "gptq": ("gptq", "gptq_v2"),
    "fp8": ("e4m3",),
    "mxfp4": ("blocks",),
    "compressed-tensors": (
        "pack-quantized",
        "int-quantized",
        "float-quantized",
        "naive-quantized",
        "mixed-precision",
        "dense",
    ),
}
"""Those that can be read, of each method. The first is its default."""


class _Stored(NamedTuple):
    """An unpacked matrix, with outputs on the first axis. A scale or zero may serve many rows."""

    kind: Code
    codes: Tensor
    scales: Tensor
    zeros: Tensor
    groups: Tensor | None
    """The group of each input."""


class Scheme:
    """A checkpoint's `quantization_config`. Making one refuses what cannot be read."""

    def __init__(self, checkpoint: str, settings: dict[str, Any]) -> None:
        self._method = settings.get("quant_method", "an unnamed scheme")
        self._settings = settings
        groups = (settings.get("config_groups") or {}).values()
        self._weight_settings = [group.get("weights") or {} for group in groups] or [settings]

        if problem := self._problem():
            raise CheckpointError(
                f"{checkpoint} is quantized with {problem}; xllm reads awq, gptq, fp8 and "
                "compressed-tensors, with weights in 4-bit or 8-bit integers or in FP8, and mxfp4"
            )

    def read(self, fetch: Fetch, outputs: int, inputs: int) -> Quantized | None:
        """A projection's matrix, or `None` if the checkpoint has left it unquantized."""
        stored = self._unpack(fetch, outputs, inputs)
        if stored is None:
            return None

        codes = stored.codes
        readable = codes.dtype in (torch.uint8, torch.float8_e4m3fn)
        if codes.shape != (outputs, inputs) or not readable:
            raise ValueError(
                f"it is {tuple(codes.shape)} of {codes.dtype}, "
                f"but config.json implies {outputs, inputs}"
            )

        scales = stored.scales.float()
        if scales.ndim < 2:
            scales = scales.reshape(-1, 1)
        zeros = stored.zeros.to(torch.uint8)
        zeros = zeros.reshape(scales.shape if zeros.numel() > 1 else ()).expand(scales.shape)

        height = self._block_size(outputs, scales.shape[0])
        group = self._block_size(inputs, scales.shape[1])
        order = None if stored.groups is None else _input_order(stored.groups, group)
        return Quantized(
            kind=stored.kind,
            codes=codes if order is None else codes[:, order],
            scales=scales.repeat_interleave(height, 0)[:outputs],
            zeros=zeros.repeat_interleave(height, 0)[:outputs],
            group=group,
            order=order,
        )

    def _unpack(self, fetch: Fetch, outputs: int, inputs: int) -> _Stored | None:
        if (words := fetch("qweight")) is not None:
            return _awq(fetch, words) if self._method == "awq" else self._gptq(fetch, words)
        if (words := fetch("weight_packed")) is not None:
            return _packed(fetch, words, outputs, inputs)
        weight = _needed(fetch, "weight")
        return _bytes(fetch, weight) if weight.itemsize == 1 else None

    def _gptq(self, fetch: Fetch, words: Tensor) -> _Stored:
        bits = self._settings.get("bits", 4)
        mask = (1 << bits) - 1
        offset = 1 if self._layout == "gptq" else 0  # the first version stores each zero less one
        zeros = (_fields(_needed(fetch, "qzeros"), bits).T + offset) & mask
        codes = _fields(words.T, bits)
        return _Stored(_INTEGERS[bits], codes, _needed(fetch, "scales").T, zeros, fetch("g_idx"))

    @property
    def _layout(self) -> str:
        for name in ("checkpoint_format", "format", "version" if self._method == "awq" else "fmt"):
            if layout := self._settings.get(name):
                return str(layout).lower()
        return _LAYOUTS[self._method][0]

    def _problem(self) -> str | None:
        method = self._method
        if method not in _LAYOUTS:
            return str(method)
        if self._layout not in _LAYOUTS[method]:
            return f"{method} in the layout {self._layout}"

        sparsity = self._settings.get("sparsity_config") or {}
        if sparsity.get("format", "dense") != "dense" or self._settings.get("transform_config"):
            return f"{method}, with transforms or sparsity"
        if self._settings.get("dynamic"):
            return f"{method}, with settings that vary by layer"

        integer_widths = (4,) if method == "awq" else (4, 8)
        for weights in self._weight_settings:
            bits = weights.get("num_bits") or weights.get("bits")
            floats = weights.get("type") == "float"
            widths = (8,) if floats else integer_widths
            if bits is not None and bits not in widths:
                return f"{method} in {bits}-bit {'floats' if floats else 'integers'}"
        return None

    def _block_size(self, length: int, scales: int) -> int:
        """How many of `length` rows or columns share each of so many scales."""
        sizes = [length, 1]
        for weights in self._weight_settings:
            block = weights.get("block_structure") or weights.get("weight_block_size") or ()
            sizes += [weights.get("group_size") or 1, *block]

        for size in sizes:
            if size > 0 and ceil_div(length, size) == scales:
                return size
        raise ValueError(
            f"it has {scales} scales along {length} weights, "
            "which fits no group size in config.json"
        )


def mxfp4(blocks: Tensor, exponents: Tensor) -> Quantized:
    """From `[outputs, groups, 16]` bytes of two codes each, and a byte for each group's scale."""
    are_bytes = blocks.dtype == exponents.dtype == torch.uint8
    if not are_bytes or blocks.shape != (*exponents.shape, _MXFP4_BLOCK // 2):
        raise ValueError(f"its blocks and scales are not MXFP4's, in groups of {_MXFP4_BLOCK}")
    return Quantized(
        kind="mxfp4",
        codes=_fields(blocks.flatten(1), 4),
        scales=(exponents.float() - _E8M0_BIAS).exp2(),
        zeros=torch.zeros(exponents.shape, dtype=torch.uint8),
        group=_MXFP4_BLOCK,
    )


def _awq(fetch: Fetch, words: Tensor) -> _Stored:
    def by_output(packed: Tensor) -> Tensor:
        return _fields(packed, 4).view(len(packed), -1, 8)[..., _AWQ_ORDER].flatten(1).T

    zeros = by_output(_needed(fetch, "qzeros"))
    return _Stored("int4", by_output(words), _needed(fetch, "scales").T, zeros, None)


def _packed(fetch: Fetch, words: Tensor, outputs: int, inputs: int) -> _Stored:
    """compressed-tensors' words. One checkpoint may have both widths."""
    bits = 4 if words.shape[1] == ceil_div(inputs, 8) else 8
    codes = _fields(words, bits)[:, :inputs]

    middle = torch.tensor(1 << (bits - 1))
    zero_points = fetch("weight_zero_point")
    zeros = middle if zero_points is None else _fields(zero_points.T, bits).T[:outputs]

    scales = _needed(fetch, "weight_scale")
    return _Stored(_INTEGERS[bits], codes, scales, zeros, fetch("weight_g_idx"))


def _bytes(fetch: Fetch, weight: Tensor) -> _Stored:
    """FP8 or 8-bit integers, a byte to a weight."""
    scales = fetch("weight_scale_inv")
    if scales is None:
        scales = _needed(fetch, "weight_scale")
    groups = fetch("weight_g_idx")
    if weight.is_floating_point():
        return _Stored("fp8", weight, scales, torch.tensor(0), groups)

    zero_points = fetch("weight_zero_point")
    zeros = torch.tensor(0) if zero_points is None else zero_points.int()
    to_unsigned = 128 if weight.dtype == torch.int8 else 0
    codes = weight.view(torch.uint8) ^ to_unsigned
    return _Stored("int8", codes, scales, zeros + to_unsigned, groups)


def _needed(fetch: Fetch, name: str) -> Tensor:
    if (tensor := fetch(name)) is None:
        raise ValueError(f"it has no {name}")
    return tensor


def _fields(words: Tensor, bits: int) -> Tensor:
    """The fields of each int32 side by side, from the lowest."""
    pairs = words.contiguous().view(torch.uint8)
    return torch.stack([pairs & 15, pairs >> 4], -1).flatten(-2) if bits == 4 else pairs


def _input_order(groups: Tensor, size: int) -> Tensor | None:
    """The order that brings each group's inputs together, if GPTQ grouped them by importance."""
    usual = torch.arange(len(groups), dtype=groups.dtype) // size
    if groups.equal(usual) or groups.max() < 0:
        return None
    sorted_groups, order = groups.sort(stable=True)
    if not sorted_groups.equal(usual):
        raise ValueError("its g_idx makes groups of unequal sizes")
    return order.int()
