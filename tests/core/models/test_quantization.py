"""Quantized checkpoints, and quantizing at load."""

from unittest import mock

import pytest
import torch
from safetensors.torch import load_file, save_file

from support.checkpoints import PROSE, edit_json, logprob_errors, write_checkpoint
from support.families import FAMILIES
from support.quantized import SCHEMES, SIZES, compressed, quantize_checkpoint
from xllm import LLM
from xllm.backend.ops.quantize import QuantizerSpec, TorchQuantizer
from xllm.checkpoint.quantize import quantize
from xllm.errors import CheckpointError
from xllm.models.families import llama
from xllm.worker import loader
from xllm_cpu.kernels.quantize import KernelQuantizer
from xllm_cpu.launcher import Launcher


@pytest.mark.parametrize("scheme", SCHEMES)
def test_a_published_form_gives_the_logprobs_of_the_weights_that_it_stands_for(tmp_path, scheme):
    family = FAMILIES["qwen3_moe"] | SIZES | {"moe_intermediate_size": 64}
    plain = write_checkpoint(tmp_path / "plain", "qwen3_moe", **family)
    model = quantize_checkpoint(plain, tmp_path / "quantized", scheme)
    for device, bound in (("reference", 1e-4), ("cpu", 1e-3)):
        with LLM(model, device=device, max_cache_size=2**22) as llm:
            assert max(logprob_errors(llm, plain, PROSE[:200])) < bound
            assert not llm.backend.fallbacks
            widened = device == "cpu" and "FP8" in scheme
            assert (llm.model_size.bytes_per_parameter >= 2) == widened


@pytest.mark.parametrize(("kind", "levels"), [("int8", 255), ("int4", 15)])
def test_quantizing_is_as_close_as_its_levels_allow(kind, levels):
    weight = torch.randn(3, 50, 75, generator=torch.Generator().manual_seed(0))
    weight[0, 0] = 0
    weight[0, 1] = weight[0, 1].abs() + 5
    weight[0, 2] *= 1e-20

    error = quantize(weight, kind).widened() - weight
    rms_error = error.double().square().mean(-1).sqrt()
    spans = weight.amax(-1).clamp(min=0) - weight.amin(-1).clamp(max=0)
    assert (rms_error <= 0.4 * spans / levels).all()


@pytest.mark.parametrize(("kind", "bound"), [("int8", 0.03), ("int4", 0.4)])
def test_quantizing_at_load_gives_the_same_model_on_each_backend(tmp_path, kind, bound):
    model = write_checkpoint(
        tmp_path, "granitemoe", **FAMILIES["granitemoe"], tie_word_embeddings=True
    )

    def prompt_error(device):
        llm = LLM(model, device=device, quantization=kind, max_cache_size=2**22)
        return logprob_errors(llm, model, PROSE[:300])[0]

    reference = prompt_error("reference")
    assert bound / 100 < reference < bound
    assert prompt_error("cpu") == pytest.approx(reference, abs=1e-3)


@pytest.mark.parametrize("kind", ["int8", "int4"])
def test_the_cpus_quantizer_rounds_as_the_references_does(kind):
    generator = torch.Generator().manual_seed(0)
    weight = torch.randn(70, 75, generator=generator).bfloat16()
    weight[0] = 0
    multipliers, importance = torch.rand(2, 75, generator=generator) + 0.5
    kernel = KernelQuantizer(Launcher(1), QuantizerSpec(kind=kind))
    reference = TorchQuantizer(QuantizerSpec(kind=kind))

    got = kernel(weight, multipliers, importance)
    expected = reference(weight, multipliers, importance)
    assert got.codes.equal(expected.codes)
    assert got.zeros.equal(expected.zeros)
    torch.testing.assert_close(got.scales, expected.scales, rtol=1e-4, atol=1e-20)
    torch.testing.assert_close(kernel.column_squares(weight), reference.column_squares(weight))


@pytest.mark.parametrize("factor", [2.0**16, 2.0**-16])
@pytest.mark.parametrize("kind", ["int8", "int4"])
def test_outlier_channels_cost_a_quantized_model_no_accuracy(tmp_path, kind, factor):
    model = write_checkpoint(tmp_path)

    def prompt_error():
        with LLM(model, device="cpu", quantization=kind, max_cache_size=2**22) as llm:
            return logprob_errors(llm, model, PROSE[:300])[0]

    without_outliers = prompt_error()
    tensors = load_file(model / "model.safetensors")
    for name, tensor in tensors.items():
        if "norm" in name:
            tensor[3::10] *= factor
        elif (
            any(f"{each}_proj" in name for each in ("q", "k", "v", "gate", "up")) or "head" in name
        ):
            tensor[:, 3::10] /= factor
    save_file(tensors, model / "model.safetensors", {"format": "pt"})

    assert prompt_error() < 1.3 * without_outliers


def test_the_quantized_copy_shares_the_models_design_and_reader(tiny):
    with (
        mock.patch.object(llama, "llama", wraps=llama.llama) as designed,
        mock.patch.object(loader, "StoredWeights", wraps=loader.StoredWeights) as opened,
        LLM(tiny, device="cpu", speculative_algorithm="quantized", max_cache_size=2**22) as llm,
    ):
        assert "quantized" in llm.stats().device.draft_tokens

    assert designed.call_count == 1
    assert opened.call_count == 1


@pytest.mark.parametrize(
    ("change", "complaint"),
    [
        ({"bits": 3}, "gptq in 3-bit integers"),
        ({"checkpoint_format": "marlin"}, "layout marlin"),
        ({"group_size": 16}, "q_proj.*fits no group size"),
        ({"bits": 8}, "q_proj.*config.json implies"),
        (compressed("nvfp4-pack-quantized"), "layout nvfp4"),
        (compressed("pack-quantized", num_bits=4, type="float"), "4-bit floats"),
        (compressed("pack-quantized") | {"transform_config": {"config_groups": {}}}, "transforms"),
    ],
)
def test_what_cannot_be_read_is_named(tmp_path, change, complaint):
    plain = write_checkpoint(tmp_path / "plain", **SIZES)
    model = quantize_checkpoint(plain, tmp_path / "quantized", "gptq")
    edit_json(model / "config.json", quantization_config=SCHEMES["gptq"] | change)
    with pytest.raises(CheckpointError, match=complaint):
        LLM(model, device="reference")
