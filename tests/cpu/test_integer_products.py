"""The accuracy of products on 16-bit integers, with and without outliers."""

import importlib

import pytest
import torch

from support.checkpoints import PROSE, write_checkpoint
from xllm import LLM, SamplingParams
from xllm.backend.cases import CaseData
from xllm.checkpoint.quantize import quantize
from xllm_cpu.machine import PAIR_PRODUCT

OUTPUTS = 1250
INPUTS = 300
ROWS = 9


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


def assert_beats_bfloat16(got, x, weight):
    """In each row, it errs by less than rounding the exact result to bfloat16 would."""
    exact = x.double() @ weight.double().T
    rounding_error = (exact.bfloat16() - exact).abs().median(1).values
    error = (got - exact).abs().median(1).values
    assert (error / rounding_error).max() < 1


def with_outliers(weight, x, channels, exponent):
    """The same product, with huge activations in these channels and tiny weights."""
    weight[..., channels] /= 2.0**exponent
    x[..., channels] *= 2.0**exponent


def test_sums_cannot_overflow(backend):
    """The worst case for the 32-bit sums is a row that is parallel to the weight's."""
    weight = torch.randn(64, 1024).bfloat16()
    weight[0] = 1.984375
    weight[2] *= 1e-12
    x = weight.float() * -3.7

    error = (backend.linear(weight)(x) - x.double() @ weight.double().T).abs()
    norms = x.norm(dim=1)[:, None] * weight.double().norm(dim=1)
    assert (error / norms).max() <= 5e-5


def test_sixteen_bit_products_beat_float16(backend):
    weight = torch.randn(64, 1024).bfloat16()
    x = torch.randn(64, 1024)
    x[:, 7] *= 30

    exact = x.double() @ weight.double().T
    error = backend.linear(weight)(x) - exact
    float16_error = x.half().double() @ weight.double().T - exact
    assert error.std() < float16_error.std()
    norms = x.norm(dim=1)[:, None] * weight.double().norm(dim=1)
    assert (error.abs() / norms).max() <= 5e-5


@pytest.mark.parametrize("exponent", [0, 16])
def test_nan_and_infinity_spoil_their_own_rows_only(backend, exponent):
    weight = torch.randn(64, 1024).bfloat16()
    x = torch.randn(4, 1024)
    with_outliers(weight, x, 3, exponent)
    x[0, 3] = torch.nan
    x[1, 3] = torch.inf

    assert backend.linear(weight)(x).isfinite().any(1).tolist() == [False, False, True, True]


@pytest.mark.skipif(PAIR_PRODUCT is None, reason="16-bit weights stay floats on this CPU")
def test_usual_weights_take_the_integer_tile_alone_and_a_few_outliers_leave_them_there(backend):
    weight = torch.randn(OUTPUTS, INPUTS).bfloat16()
    weight[100:200] = 0  # as in a padded vocabulary
    usual = backend.linear(weight)._panels
    weight[:, 7] = 0
    with_one = backend.linear(weight)._panels

    assert usual.packed.element == "fixed16"
    assert usual.outliers is None
    assert with_one.packed.element == "fixed16"
    assert with_one.outliers is not None


@pytest.mark.parametrize("exponent", [*range(-9, 10), 13, 16, 40, -13, -16, -40])
@pytest.mark.parametrize("channels", [[7], [0, 150, 299], slice(0, None, 2)], ids=str)
def test_outlier_channels(backend, channels, exponent):
    weight = torch.randn(OUTPUTS, INPUTS).bfloat16()
    x = torch.randn(ROWS, INPUTS)
    with_outliers(weight, x, channels, exponent)

    assert_beats_bfloat16(backend.linear(weight)(x), x, weight)


@pytest.mark.parametrize("factor", [1, 2.0**-10, 0])
def test_a_massive_activation_of_one_token_that_feeds_one_output(backend, factor):
    weight = torch.randn(OUTPUTS, INPUTS).bfloat16()
    weight[:, 7] *= factor
    weight[5, 7] = 30
    x = torch.randn(ROWS, INPUTS)
    x[2, 7] = 2.0**18

    assert_beats_bfloat16(backend.linear(weight)(x), x, weight)


def test_an_outlier_of_a_small_part_of_a_fused_projection(backend):
    weight = torch.randn(OUTPUTS, INPUTS).bfloat16()
    x = torch.randn(ROWS, INPUTS)
    keys = slice(128, 192)
    with_outliers(weight[keys], x, 7, 16)

    assert_beats_bfloat16(backend.linear(weight)(x)[:, keys], x, weight[keys])


def test_one_huge_weight_does_not_ruin_its_output(backend):
    weight = torch.randn(OUTPUTS, INPUTS).bfloat16()
    x = torch.randn(ROWS, INPUTS)
    with_outliers(weight[5], x, 7, -16)

    exact = x.double() @ weight[5].double()
    assert (backend.linear(weight)(x)[:, 5] - exact).abs().max() < 0.01


def test_a_tied_table_with_outliers_is_exact_there_and_a_good_head(backend):
    weight = torch.randn(OUTPUTS, INPUTS).bfloat16()
    x = torch.randn(ROWS, INPUTS)
    with_outliers(weight, x, [7, 200], 16)
    table = backend.embedding(weight)
    tokens = torch.tensor([3, 0, OUTPUTS - 1], dtype=torch.int32)

    assert table.lookup(tokens)[:, [7, 200]].equal(weight[tokens][:, [7, 200]].float())
    assert not table.lookup(tokens, first_token=OUTPUTS).any()  # another rank's tokens
    assert_beats_bfloat16(table(x), x, weight)


@pytest.mark.parametrize("exponent", [16, -16])
def test_each_expert_has_its_own_outliers(backend, exponent):
    counts = [2, 0, 4, 3]
    weights = torch.randn(len(counts), 90, INPUTS).bfloat16()
    x = torch.randn(sum(counts), INPUTS)
    rows = x.split(counts)
    for expert, channels in enumerate([[], [1], [7, 200], [8]]):
        with_outliers(weights[expert], rows[expert], channels, exponent)

    results = backend.grouped_matmul(weights)(x, torch.tensor(counts, dtype=torch.int32))
    for expert in (0, 2, 3):
        assert_beats_bfloat16(results.split(counts)[expert], rows[expert], weights[expert])


def test_each_head_has_its_own_outliers(backend):
    weights = torch.randn(3, 90, INPUTS).bfloat16()
    x = torch.randn(ROWS, 3, INPUTS)
    for head in range(3):
        with_outliers(weights[head], x[:, head], head + 7, 16)

    results = backend.head_linear(weights)(x)
    for head in range(3):
        assert_beats_bfloat16(results[:, head], x[:, head], weights[head])


@pytest.mark.parametrize("kind", ["int8", "int4"])
def test_outliers_do_not_coarsen_a_quantized_product(backend, kind):
    weight = torch.randn(OUTPUTS, INPUTS)
    x = CaseData(backend.target).rows_for(quantize(weight, kind), ROWS)
    with_outliers(weight, x, [7, 200], 16)
    weight[5, 7] = 1
    quantized = quantize(weight, kind)

    got = backend.linear(quantized)(x)
    exact = x.double() @ quantized.widened().double().T
    assert_beats_bfloat16(got, x, quantized.widened())
    torch.testing.assert_close(got[:, 5].double(), exact[:, 5], rtol=1e-4, atol=0)


class TestWholeModels:
    """On the outliers of the accuracy benchmark."""

    tokens = tuple((7 * i) % 400 for i in range(200))

    @pytest.fixture
    def accuracy(self, request, monkeypatch):
        monkeypatch.syspath_prepend(request.config.rootpath / "benchmarks")
        return importlib.import_module("accuracy")

    @pytest.fixture(scope="class")
    @classmethod
    def model(cls, tmp_path_factory):
        folder = tmp_path_factory.mktemp("plain")
        return write_checkpoint(folder, dtype=torch.bfloat16, hidden_size=192)

    def test_the_default_beats_transformers_bfloat16(self, accuracy, model, tmp_path):
        tokens = list(self.tokens)
        expected = accuracy.by_transformers(model, tokens, torch.float32)
        bound = (accuracy.by_transformers(model, tokens, torch.bfloat16) - expected).abs().mean()

        for index, (label, edit) in enumerate(accuracy.OUTLIERS.items()):
            folder = tmp_path / str(index)
            accuracy.save_edited(model, edit, folder)
            got = accuracy.by_xllm(folder, tokens, device="cpu")
            assert (got - expected).abs().mean() < bound, label

    def test_outliers_keep_a_requests_bits(self, accuracy, model, tmp_path):
        accuracy.save_edited(model, accuracy.OUTLIERS["One channel times 2^16"], tmp_path)
        prompts = [PROSE[:300], PROSE[300:320], PROSE[400:500]]
        params = SamplingParams(seed=0, max_tokens=10, logprobs=2)

        with LLM(tmp_path, device="cpu", max_seqs_per_batch=1, enable_graph=False) as llm:
            alone = [output.outputs for output in llm.generate(prompts, params)]
        with LLM(tmp_path, device="cpu", max_tokens_per_batch=33) as llm:
            together = [output.outputs for output in llm.generate(prompts, params)]
        assert together == alone
