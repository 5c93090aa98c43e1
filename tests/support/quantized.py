"""Checkpoints as the quantizing tools store them, and the weights that those stand for."""

import shutil

import torch

from support.checkpoints import edit_json, editing_tensors

GROUP = 32


def compressed(layout, **weights):
    return {
        "quant_method": "compressed-tensors",
        "format": layout,
        "config_groups": {"all": {"weights": weights}},
    }


SCHEMES = {
    "awq": {"quant_method": "awq", "bits": 4, "group_size": GROUP, "version": "GEMM"},
    "gptq": {"quant_method": "gptq", "bits": 4, "group_size": GROUP},
    "gptq reordered": {
        "quant_method": "gptq",
        "bits": 8,
        "group_size": GROUP,
        "checkpoint_format": "gptq_v2",
    },
    "W4A16": compressed("pack-quantized", num_bits=4, type="int", group_size=GROUP),
    "W4A16 asymmetric": compressed("pack-quantized", num_bits=4, type="int", group_size=GROUP),
    "W8A8": compressed("int-quantized", num_bits=8, type="int"),
    "FP8": compressed("float-quantized", num_bits=8, type="float"),
    "FP8 in blocks": {"quant_method": "fp8", "weight_block_size": [GROUP, GROUP]},
}
SIZES = {"hidden_size": 96, "intermediate_size": 160, "head_dim": 32}


def pack(codes, bits, order=None):
    """Along the last axis, into int32, from the low bits up."""
    fields = codes.long().unflatten(-1, (-1, 32 // bits))
    if order:
        fields = fields[..., order]
    return (fields << torch.arange(0, 32, bits)).sum(-1).int()


def store(scheme, outputs, inputs):
    """A random matrix: its tensors, and its values."""
    bits = 8 if scheme in ("gptq reordered", "W8A8") else 4
    groups = torch.arange(inputs) // (inputs if scheme == "W8A8" else GROUP)
    if scheme == "gptq reordered":
        groups = groups[torch.randperm(inputs, generator=torch.Generator().manual_seed(0))]

    spread = torch.rand(outputs, groups.max() + 1) + 0.5
    scales = (spread * 3 / 2**bits / inputs**0.5).half()
    if scheme.startswith("FP8"):
        return _store_floats(scheme, scales, inputs)

    middle = 2 ** (bits - 1)
    codes = torch.randint(2**bits, (outputs, inputs))
    zeros = middle + torch.randint(-2, 3, scales.shape)
    if scheme in ("W4A16", "W8A8"):
        zeros.fill_(middle)
    values = (codes - zeros[:, groups]) * scales.float()[:, groups]
    return _store_integers(scheme, bits, codes, zeros, scales, groups), values


def _store_integers(scheme, bits, codes, zeros, scales, groups):
    if scheme == "awq":
        order = [0, 2, 4, 6, 1, 3, 5, 7]
        return {
            "qweight": pack(codes.T, 4, order),
            "qzeros": pack(zeros.T, 4, order),
            "scales": scales.T,
        }
    if scheme.startswith("gptq"):
        offset = 1 if scheme == "gptq" else 0
        return {
            "qweight": pack(codes, bits).T,
            "qzeros": pack(zeros.T - offset, bits),
            "scales": scales.T,
            "g_idx": groups.int(),
        }
    if scheme.startswith("W4A16"):
        points = {"weight_zero_point": pack(zeros.T, 4).T} if "asymmetric" in scheme else {}
        return {"weight_packed": pack(codes, 4), "weight_scale": scales, **points}
    signed = (codes - 128).to(torch.int8)
    return {"weight": signed, "weight_scale": scales, "input_scale": torch.ones(1)}


def _store_floats(scheme, scales, inputs):
    codes = (torch.randn(len(scales), inputs) * 4).to(torch.float8_e4m3fn)
    if scheme == "FP8":
        scale = scales[0, :1]
        return {"weight": codes, "weight_scale": scale}, codes.float() * scale.float()
    blocks = scales[::GROUP].float()
    values = codes.float() * blocks.kron(torch.ones(GROUP, GROUP))
    return {"weight": codes, "weight_scale_inv": blocks}, values


def quantize_checkpoint(plain, folder, scheme):
    """`plain` is left with the values that `folder` holds in quantized form."""
    torch.manual_seed(0)
    shutil.copytree(plain, folder)
    with editing_tensors(plain) as values, editing_tensors(folder) as stored:
        for name in [name for name in values if name.endswith("proj.weight")]:
            tensors, values[name] = store(scheme, *stored.pop(name).shape)
            for suffix, tensor in tensors.items():
                stored[name.removesuffix("weight") + suffix] = tensor.contiguous()
    edit_json(folder / "config.json", quantization_config=SCHEMES[scheme])
    return folder
