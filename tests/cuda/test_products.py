"""The matmul's paths that the conformance kit's small shapes do not reach."""

import pytest
import torch
from attrs import evolve

from xllm.backend import GroupedSpec, LinearSpec, Quantized


def kernels_of(comparison, spec, **weights):
    offer = comparison.backend.offer(comparison.backend.providers[0], spec, weights)
    return {name: offer.kernel(name) for name in offer.candidates.kernels}


def assert_right(comparison, spec, weights, *inputs):
    """Every candidate is, twice over. Returns them by name."""
    expected = spec.reference(comparison.data.host, **weights)(*inputs)
    kernels = kernels_of(comparison, spec, **weights)
    for op in [*kernels.values()] * 2:
        [got] = comparison.run(op, *inputs)
        comparison.compare(
            got, expected, tolerance=max(comparison.tolerance, getattr(op, "tolerance", 0))
        )
    return kernels


@pytest.mark.parametrize("dtype", ["bfloat16", "float16", "float32"])
@pytest.mark.parametrize("kind", ["int4", "int8", "fp8", "mxfp4"])
def test_every_code_is_dequantized_exactly(comparison_for, kind, dtype):
    comparison = comparison_for(dtype)
    levels = 16 if kind in ("int4", "mxfp4") else 256
    codes = (torch.arange(256) + torch.arange(16)[:, None]) % levels
    zeros = torch.arange(16 * 8).view(16, 8) * 37 % levels * kind.startswith("int")
    codes = codes.to(torch.uint8)
    if kind == "fp8":
        codes = torch.where(codes % 128 == 127, 0, codes).view(torch.float8_e4m3fn)  # no NaN
    scales = 2.0 ** -torch.arange(8.0).expand(16, 8)
    weight = Quantized(kind=kind, codes=codes, scales=scales, zeros=zeros.byte(), group=32)

    [got] = comparison.run(comparison.backend.linear(weight), torch.eye(256))

    torch.testing.assert_close(got.float(), weight.widened().T, rtol=4e-5, atol=1e-7)


@pytest.mark.parametrize("rows", [3, 49])
@pytest.mark.parametrize("kind", ["int4", "int8"])
def test_a_long_product_is_split(comparison_for, kind, rows):
    comparison = comparison_for("bfloat16")
    data = comparison.data
    weights = {"weight": data.quantized(kind, 128, 100, 1200), "bias": data.weight(100)}
    assert_right(comparison, LinearSpec(inputs=1200, outputs=100), weights, data.random(rows, 1200))


def test_scales_below_the_range_of_float16_keep_their_precision(comparison_for):
    comparison = comparison_for("float16")
    weight = comparison.data.quantized("int8", 64, 16, 128)
    weights = {"weight": evolve(weight, scales=weight.scales * 1e-5), "bias": None}
    x = comparison.data.random(2, 128, scale=1000)
    assert_right(comparison, LinearSpec(inputs=128, outputs=16), weights, x)


@pytest.mark.parametrize("rounds", [False, True])
@pytest.mark.parametrize("group", [128, 384])
def test_fp8_tensor_cores(comparison_for, device, group, rounds):
    comparison = comparison_for("bfloat16", fp8_activations=rounds)
    data = comparison.data
    weights = {"weight": data.quantized("fp8", group, 48, 384), "bias": data.weight(48)}
    x = data.random(5, 384)
    x[0] = 0

    kernels = assert_right(comparison, LinearSpec(inputs=384, outputs=48), weights, x)

    if device == "standin":
        assert ("scaled_mm" in kernels) == (group == 384)
        assert {op.tolerance > 0 for op in kernels.values()} == {rounds}


@pytest.mark.parametrize("kind", [None, "fp8"])
def test_experts_with_many_rows(comparison_for, device, kind):
    comparison = comparison_for("bfloat16")
    data = comparison.data
    weight = data.quantized(kind, 128, 3, 160, 256) if kind else data.weight(3, 160, 256)
    spec = GroupedSpec(experts=3, inputs=256, outputs=160, activation="silu")
    counts = torch.tensor([140, 0, 9], dtype=torch.int32)

    x = data.random(149, 256, scale=0.02 if kind else 1)
    kernels = assert_right(comparison, spec, {"weight": weight}, x, counts)

    if device == "standin":
        assert ("grouped_mm" in kernels) == (kind is None)


def test_a_table_with_padded_groups_in_another_order(comparison_for):
    comparison = comparison_for("float32")
    table = comparison.data.quantized("int8", 24, 20, 64, shuffled=True)
    tokens = comparison.data.integers(20, 17)

    [got] = comparison.run(comparison.backend.embedding(table).lookup, tokens)

    comparison.compare(got, table.widened()[tokens])
