"""Rewrite a checkpoint as the quantizing tools store theirs, and beside it the weights that those stand for."""

import json
import shutil

import torch
from safetensors.torch import load_file, save_file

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


def pack(codes, bits, places=None):
    """Along the last axis, into int32, from the low bits up."""
    fields = codes.long().unflatten(-1, (-1, 32 // bits))
    return (fields[..., places or slice(None)] << torch.arange(0, 32, bits)).sum(-1).int()


def store(name, outputs, inputs):
    """A random matrix: its tensors, and its values."""
    bits = 8 if name in ("gptq reordered", "W8A8") else 4
    groups = torch.arange(inputs) // (inputs if name == "W8A8" else GROUP)
    if name == "gptq reordered":
        groups = groups[torch.randperm(inputs, generator=torch.Generator().manual_seed(0))]
    scales = ((torch.rand(outputs, groups.max() + 1) + 0.5) * 3 / 2**bits / inputs**0.5).half()
    codes, zeros = (
        torch.randint(2**bits, (outputs, inputs)),
        torch.randint(-2, 3, scales.shape) + 2 ** (bits - 1),
    )
    if name in ("W4A16", "W8A8"):
        zeros.fill_(2 ** (bits - 1))
    values = (codes - zeros[:, groups]) * scales.float()[:, groups]
    if name == "awq":
        places = [0, 2, 4, 6, 1, 3, 5, 7]
        return {
            "qweight": pack(codes.T, 4, places),
            "qzeros": pack(zeros.T, 4, places),
            "scales": scales.T,
        }, values
    if name.startswith("gptq"):
        stored = {
            "qweight": pack(codes, bits).T,
            "qzeros": pack(zeros.T - int(name == "gptq"), bits),
        }
        return stored | {"scales": scales.T, "g_idx": groups.int()}, values
    if name.startswith("W4A16"):
        points = {"weight_zero_point": pack(zeros.T, 4).T} if "asymmetric" in name else {}
        return {"weight_packed": pack(codes, 4), "weight_scale": scales, **points}, values
    if name == "W8A8":
        return {
            "weight": (codes - 128).to(torch.int8),
            "weight_scale": scales,
            "input_scale": torch.ones(1),
        }, values
    codes = (torch.randn(outputs, inputs) * 4).to(torch.float8_e4m3fn)
    if name == "FP8":
        return {"weight": codes, "weight_scale": scales[0, :1]}, codes.float() * scales[
            0, 0
        ].float()
    blocks = scales[::GROUP].float()
    return {"weight": codes, "weight_scale_inv": blocks}, codes.float() * blocks.kron(
        torch.ones(GROUP, GROUP)
    )


def quantize_checkpoint(plain, folder, name):
    """`plain` is left with the values that `folder` holds in quantized form."""
    torch.manual_seed(0)
    shutil.copytree(plain, folder)
    values, stored = load_file(plain / "model.safetensors"), {}
    for key, tensor in values.items():
        if key.endswith("proj.weight"):
            tensors, values[key] = store(name, *tensor.shape)
            stored |= {
                key.removesuffix("weight") + last: each.contiguous()
                for last, each in tensors.items()
            }
        else:
            stored[key] = tensor
    save_file(stored, folder / "model.safetensors")
    save_file({key: tensor.clone() for key, tensor in values.items()}, plain / "model.safetensors")
    config = json.loads((plain / "config.json").read_text()) | {
        "quantization_config": SCHEMES[name]
    }
    (folder / "config.json").write_text(json.dumps(config))
    return folder
