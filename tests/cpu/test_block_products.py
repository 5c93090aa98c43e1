"""Products with GGUF's Q5_0 and K-quants."""

import pytest
import torch

from support.products import check_product
from xllm.backend import BLOCK_FORMATS
from xllm.backend.cases import CaseData


@pytest.fixture
def data(backend):
    return CaseData(backend.target)


def relative_error(got, x, weight):
    exact = x.double() @ weight.widened().double().T
    return (got - exact).abs().max() / exact.std()


@pytest.mark.parametrize("kind", BLOCK_FORMATS)
def test_a_row_is_right_and_has_the_same_bits_in_a_batch(backend, kind):
    check_product(backend, kind, 1184)  # whose last stretch and last group are short


@pytest.mark.parametrize("kind", BLOCK_FORMATS)
def test_the_extreme_codes_and_activations_do_not_overflow(backend, data, kind):
    weight = data.blocks(kind, 256, 20, 256)
    weight.codes[:10] = 0
    weight.codes[10:] = 2**weight.bits - 1
    x = torch.tensor([[1.0], [-1.0]]).repeat(1, 256)

    assert relative_error(backend.linear(weight)(x), x, weight) < 1e-4


@pytest.mark.parametrize("group", [32, 96, 256])
@pytest.mark.parametrize("kind", ["q4_k", "q6_k"])
def test_a_table_gives_its_exact_rows_and_logits_from_sixteen_bits(backend, data, kind, group):
    weight = data.blocks(kind, group, 41, 800)
    tokens = torch.tensor([0, 40, 17], dtype=torch.int32)
    x = torch.randn(7, 800, generator=torch.Generator().manual_seed(0))
    table = backend.embedding(weight)

    assert table.lookup(tokens).equal(weight.widened()[tokens])
    assert relative_error(table(x), x, weight) < 2e-4
    assert table(x).equal(torch.cat([table(row) for row in x.split(1)]))


def test_each_expert_gets_its_own_rows(backend, data):
    weight = data.blocks("q4_k", 256, 4, 41, 256)
    counts = torch.tensor([0, 9, 0, 2], dtype=torch.int32)
    x = data.rows_for(weight, 11)
    got = backend.grouped_matmul(weight)(x, counts)

    expected = torch.cat([x[:9] @ weight.widened()[1].T, x[9:] @ weight.widened()[3].T])
    assert (got - expected).abs().max() < 1e-4 * expected.std()


def test_nan_and_infinity_spoil_their_own_rows_only(backend, data):
    x = data.random(4, 256)
    x[0, 3] = torch.nan
    x[1, 3] = -torch.inf
    x[2] = 0
    got = backend.linear(data.blocks("q6_k", 256, 64, 256))(x)

    assert got.isfinite().any(1).tolist() == [False, False, True, True]
    assert not got[2].any()


@pytest.mark.parametrize(
    ("kind", "bits"),
    {
        "q2_k": 2.625,
        "q3_k": 3.5625,
        "q4_k": 4.625,
        "q5_0": 5.5,
        "q5_k": 5.625,
        "q6_k": 6.5625,
    }.items(),
)
def test_a_weight_takes_the_bits_that_the_docs_state(backend, data, kind, bits):
    weight = data.blocks(kind, 256, 64, 512)
    packed = backend.linear(weight)._weights.packed.tensor

    assert packed.nbytes == bits * 64 * 512 / 8
    assert packed.nbytes == weight.nbytes
