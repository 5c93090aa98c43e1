"""Products with quantized weights, whose activations are bytes where the processor gains by it."""

import pytest
import torch
from attrs import evolve

from support.products import KINDS, check_product
from xllm.backend.active import Backend
from xllm.backend.cases import CaseData
from xllm.backend.discovery import discover, select
from xllm.checkpoint.quantize import quantize
from xllm_cpu.kernels import linear

TOP_CODES = {"int8": 255, "int4": 15, "mxfp4": 7}


@pytest.fixture
def data(backend):
    return CaseData(backend.target)


def relative_error(got, x, weight):
    exact = x.double() @ weight.double().T
    return (got - exact).std() / exact.std()


@pytest.mark.parametrize("inputs", [75, 5000])
@pytest.mark.parametrize("kind", KINDS)
def test_a_row_is_right_and_has_the_same_bits_in_a_batch(backend, kind, inputs):
    check_product(backend, kind, inputs)


def test_slices_of_one_panel_give_the_same_bits(backend, data, monkeypatch):
    """That is how a matrix is dealt out to many threads."""
    weight = data.weight(100, 2000)
    x = data.random(9, 2000)
    results = []
    for least_tasks in (0, 1000):
        monkeypatch.setattr(linear, "_LEAST_TASKS_PER_THREAD", least_tasks)
        product = backend.linear(weight)
        results.append(torch.cat([product(x), product(x[:2])]))

    assert results[0].equal(results[1])


@pytest.mark.parametrize("kind", TOP_CODES)
def test_the_largest_codes_and_activations_do_not_overflow(backend, data, kind):
    weight = data.quantized(kind, 256, 20, 256)
    weight = evolve(weight, codes=weight.codes.fill_(TOP_CODES[kind]), zeros=weight.zeros.zero_())
    x = torch.tensor([[1.0], [-1.0]]).repeat(1, 256)

    assert relative_error(backend.linear(weight)(x), x, weight.widened()) < 1e-4


@pytest.mark.parametrize("kind", ["int8", "int4"])
def test_rounding_activations_costs_less_than_a_percent(backend, data, kind):
    weight = quantize(data.weight(64, 1024), kind)
    x = data.random(8, 1024)

    assert relative_error(backend.linear(weight)(x), x, weight.widened()) < 0.007


@pytest.mark.parametrize("kind", ["int4", "mxfp4"])
def test_float32_keeps_sixteen_bits_of_the_activations(backend, data, kind):
    precise = Backend(*select(discover(), "cpu"), "float32")
    weight = data.quantized(kind, 32, 64, 1024)
    x = data.random(8, 1024)
    error = relative_error(precise.linear(weight)(x), x, weight.widened())
    precise.close()

    assert error < 1e-4


@pytest.mark.parametrize("op", ["embedding", "output_head"])
def test_logits_come_from_sixteen_bits_of_the_activations(backend, data, op):
    weight = data.quantized("int4", 32, 64, 1024)
    x = data.random(8, 1024)

    assert relative_error(getattr(backend, op)(weight)(x), x, weight.widened()) < 1e-4


def test_nan_and_infinity_spoil_their_own_rows_only(backend, data):
    x = data.random(4, 128)
    x[0, 3] = torch.nan
    x[1, 3] = -torch.inf
    x[2] = 0
    got = backend.linear(data.quantized("int4", 32, 64, 128))(x)

    assert got.isfinite().any(1).tolist() == [False, False, True, True]
    assert not got[2].any()


def test_mxfp4_stays_at_four_bits_and_a_byte_for_each_scale(backend, data):
    experts = backend.grouped_matmul(data.quantized("mxfp4", 32, 2, 64, 128))

    assert experts._panels.packed.tensor.nbytes == 2 * 64 * (128 // 2 + 4)


def test_mxfp4_keeps_every_scale_exactly(backend, data):
    weight = data.quantized("mxfp4", 32, 126, 64)
    weight.scales[:] = torch.arange(-127.0, 125.0).exp2().view(126, 2)
    table = backend.embedding(weight)

    assert table.lookup(torch.arange(126, dtype=torch.int32)).equal(weight.widened())
    assert torch.allclose(table(torch.eye(64)).T, weight.widened(), rtol=1e-6, atol=0)
