"""The ways in which published checkpoints store quantized matrices, each read into `Quantized`.

Only weights are read. Scales for activations or the KV cache are left aside, and those stay unquantized.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from xllm.backend import Code, Quantized
from xllm.errors import CheckpointError

Fetch = Callable[[str], Tensor | None]
"""One of a projection's tensors by the last part of its name, if it is there."""

_INTEGERS: dict[int, Code] = {4: "int4", 8: "int8"}
_AWQ_PLACES = [0, 4, 1, 5, 2, 6, 3, 7]  # where a word keeps each of eight neighbouring outputs
_COMPRESSED = (
    "pack-quantized",
    "int-quantized",
    "float-quantized",
    "naive-quantized",
    "mixed-precision",
    "dense",
)


class _Stored(NamedTuple):
    """With outputs on the first axis. Scales and zeros may each serve several rows."""

    kind: Code
    codes: Tensor
    scales: Tensor
    zeros: Tensor
    groups: Tensor | None
    """Of each input."""


class Scheme:
    """A checkpoint's `quantization_config`. Making one refuses what cannot be read."""

    def __init__(self, checkpoint: str, settings: dict[str, Any]) -> None:
        self._method, self._settings = settings.get("quant_method", "an unnamed scheme"), settings
        groups = (settings.get("config_groups") or {}).values()
        self._weights = [group.get("weights") or {} for group in groups] or [settings]
        if problem := self._problem():
            raise CheckpointError(
                f"{checkpoint} is quantized with {problem}; xllm reads awq, gptq, fp8 and compressed-tensors, "
                "with weights in 4-bit or 8-bit integers or in FP8"
            )

    def read(self, fetch: Fetch, outputs: int, inputs: int) -> Quantized | None:
        """`None` for a projection that the checkpoint has left unquantized."""
        if (words := fetch("qweight")) is not None:
            stored = _awq(fetch, words) if self._method == "awq" else self._gptq(fetch, words)
        elif (words := fetch("weight_packed")) is not None:
            stored = _packed(fetch, words, outputs, inputs)
        elif (weight := _needed(fetch, "weight")).itemsize == 1:
            stored = _bytes(fetch, weight)
        else:
            return None
        kind, codes, scales, zeros, groups = stored
        if codes.shape != (outputs, inputs) or codes.dtype not in (
            torch.uint8,
            torch.float8_e4m3fn,
        ):
            raise ValueError(
                f"it is {tuple(codes.shape)} of {codes.dtype}, but config.json implies {outputs, inputs}"
            )
        scales = scales.float().reshape(-1, 1) if scales.ndim < 2 else scales.float()
        zeros = (
            zeros.to(torch.uint8)
            .reshape(scales.shape if zeros.numel() > 1 else ())
            .expand(scales.shape)
        )
        height, group = self._block(outputs, len(scales)), self._block(inputs, scales.shape[1])
        scales, zeros = (x.repeat_interleave(height, 0)[:outputs] for x in (scales, zeros))
        order = None if groups is None else _input_order(groups, group)
        codes = codes if order is None else codes[:, order]
        return Quantized(
            kind=kind, codes=codes, scales=scales, zeros=zeros, group=group, order=order
        )

    def _gptq(self, fetch: Fetch, words: Tensor) -> _Stored:
        """The first version of its files stores each zero less one."""
        bits, less = self._settings.get("bits", 4), self._layout("gptq") == "gptq"
        zeros = (_unpack(_needed(fetch, "qzeros"), bits).T + less) & 2**bits - 1
        return _Stored(
            _INTEGERS[bits],
            _unpack(words.T, bits),
            _needed(fetch, "scales").T,
            zeros,
            fetch("g_idx"),
        )

    def _layout(self, default: str) -> str:
        names = "checkpoint_format", "format", "version" if self._method == "awq" else "fmt"
        return str(
            next((self._settings[name] for name in names if self._settings.get(name)), default)
        ).lower()

    def _problem(self) -> str | None:
        method, settings = self._method, self._settings
        layouts = {
            "awq": ("gemm",),
            "gptq": ("gptq", "gptq_v2"),
            "fp8": ("e4m3",),
            "compressed-tensors": _COMPRESSED,
        }
        if method not in layouts:
            return str(method)
        if (layout := self._layout(layouts[method][0])) not in layouts[method]:
            return f"{method} in the layout {layout}"
        sparse = (settings.get("sparsity_config") or {}).get("format", "dense") != "dense"
        if sparse or settings.get("transform_config"):
            return f"{method}, with transforms or sparsity"
        if settings.get("dynamic"):
            return f"{method}, with settings that vary by layer"
        for weights in self._weights:
            bits, floats = (
                weights.get("num_bits") or weights.get("bits"),
                weights.get("type") == "float",
            )
            if bits not in (None, *((8,) if floats else (4,) if method == "awq" else (4, 8))):
                return f"{method} in {bits}-bit {'floats' if floats else 'integers'}"
        return None

    def _block(self, length: int, scales: int) -> int:
        """How many of `length` rows or columns share each of so many scales."""
        sizes = [length, 1]
        for weights in self._weights:
            block = weights.get("block_structure") or weights.get("weight_block_size") or ()
            sizes += [weights.get("group_size") or 1, *block]
        if fitting := [size for size in sizes if size > 0 and -(-length // size) == scales]:
            return fitting[0]
        raise ValueError(
            f"it has {scales} scales along {length} weights, which fits no group size in config.json"
        )


def _awq(fetch: Fetch, words: Tensor) -> _Stored:
    both = words, _needed(fetch, "qzeros")
    codes, zeros = (_unpack(x, 4).view(len(x), -1, 8)[..., _AWQ_PLACES].flatten(1).T for x in both)
    return _Stored("int4", codes, _needed(fetch, "scales").T, zeros, None)


def _packed(fetch: Fetch, words: Tensor, outputs: int, inputs: int) -> _Stored:
    """compressed-tensors' words. One checkpoint may have both widths."""
    bits, points = 4 if words.shape[1] == -(-inputs // 8) else 8, fetch("weight_zero_point")
    zeros = torch.tensor(2 ** (bits - 1)) if points is None else _unpack(points.T, bits).T[:outputs]
    codes = _unpack(words, bits)[:, :inputs]
    return _Stored(
        _INTEGERS[bits], codes, _needed(fetch, "weight_scale"), zeros, fetch("weight_g_idx")
    )


def _bytes(fetch: Fetch, weight: Tensor) -> _Stored:
    scales = _needed(
        fetch, "weight_scale" if fetch("weight_scale_inv") is None else "weight_scale_inv"
    )
    groups, points = fetch("weight_g_idx"), fetch("weight_zero_point")
    if weight.is_floating_point():
        return _Stored("fp8", weight, scales, torch.tensor(0), groups)
    zeros, shift = (
        torch.tensor(0) if points is None else points.int(),
        128 if weight.dtype == torch.int8 else 0,
    )
    return _Stored("int8", weight.view(torch.uint8) ^ shift, scales, zeros + shift, groups)


def _needed(fetch: Fetch, name: str) -> Tensor:
    if (tensor := fetch(name)) is None:
        raise ValueError(f"it has no {name}")
    return tensor


def _unpack(words: Tensor, bits: int) -> Tensor:
    """The fields of each int32 side by side, from the lowest."""
    pairs = words.contiguous().view(torch.uint8)
    return torch.stack([pairs & 15, pairs >> 4], -1).flatten(-2) if bits == 4 else pairs


def _input_order(groups: Tensor, size: int) -> Tensor | None:
    """GPTQ may group inputs by importance instead of by place. This order brings each group together."""
    usual = torch.arange(len(groups), dtype=groups.dtype) // size
    if groups.equal(usual) or groups.max() < 0:
        return None
    ranked, order = groups.sort(stable=True)
    if not ranked.equal(usual):
        raise ValueError("its g_idx makes groups of unequal sizes")
    return order.int()
