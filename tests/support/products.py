"""A check of the CPU's integer products, for whatever tiles the process has."""

import torch

from xllm.backend import BLOCK_FORMATS
from xllm.backend.cases import CaseData

KINDS = ("bfloat16", "int8", "int4", "mxfp4")
ROWS = 37  # two of AMX's tiles, and a rest
OUTPUTS = 41


def weight_of(data, kind, inputs):
    if kind == "bfloat16":
        return data.weight(OUTPUTS, inputs)
    if kind in BLOCK_FORMATS:
        return data.blocks(kind, 256, OUTPUTS, inputs)
    group = {"int8": 64, "int4": inputs, "mxfp4": 32}[kind]
    return data.quantized(kind, group, OUTPUTS, inputs)


def check_product(backend, kind, inputs):
    """It is right, and a row has the bits that it has alone, which AMX never computes."""
    data = CaseData(backend.target)
    weight = weight_of(data, kind, inputs)
    x = data.rows_for(weight, ROWS)
    bias = data.weight(OUTPUTS)

    product = backend.linear(weight, bias)
    together = product(x)
    alone = torch.cat([product(row) for row in x.split(1)])

    exact = weight if kind == "bfloat16" else weight.widened()
    expected = x.double() @ exact.double().T + bias
    assert (together - expected).abs().max() < 1e-3 * expected.std()
    assert together.equal(alone)
