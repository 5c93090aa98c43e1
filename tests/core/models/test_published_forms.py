"""Checkpoints in the forms in which they are published, where Transformers saves another."""

import base64
import json

import pytest
import torch
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

from support.checkpoints import (
    PROSE,
    edit_json,
    editing_tensors,
    judge,
    logprob_errors,
)
from support.families import write_family
from xllm import LLM
from xllm.backend import Quantized
from xllm.checkpoint.weights import Part, StoredWeights
from xllm.errors import CheckpointError
from xllm.models.checkpoint import Checkpoint
from xllm.models.families.llama4_vision import Tiler

EXPERTS = "model.layers.0.mlp.experts"


def load(folder, device="reference", **options):
    return LLM(folder, device=device, max_cache_size=2**22, **options)


def stored_matrix(folder, name, *shape):
    return StoredWeights(Checkpoint(str(folder)), torch.float32).read([Part(name, shape)])


def stacks_in(tensors):
    return [name for name in tensors if name.endswith(("gate_up_proj", "experts.down_proj"))]


@pytest.fixture
def in_mxfp4(tmp_path):
    """A gpt-oss checkpoint in MXFP4, and one with the values that Transformers decodes from it."""
    sizes = {"hidden_size": 64, "intermediate_size": 64}
    packed = write_family(tmp_path / "packed", "gpt_oss", **sizes)
    plain = write_family(tmp_path / "plain", "gpt_oss", **sizes)
    edit_json(packed / "config.json", quantization_config={"quant_method": "mxfp4"})

    drawn = {"generator": torch.Generator().manual_seed(0), "dtype": torch.uint8}
    with editing_tensors(packed) as tensors, editing_tensors(plain) as decoded:
        for name in stacks_in(decoded):
            experts, inputs, outputs = tensors.pop(name).shape
            blocks = torch.randint(256, (experts, outputs, inputs // 32, 16), **drawn)
            scales = torch.randint(121, 124, blocks.shape[:-1], **drawn)
            tensors |= {f"{name}_blocks": blocks, f"{name}_scales": scales}
            decoded[name] = convert_moe_packed_tensors(blocks, scales, dtype=torch.float32).data
    return packed, plain


@pytest.mark.parametrize("device", ["reference", "cpu"])
def test_mxfp4_experts_match_and_stay_at_four_bits(in_mxfp4, device):
    packed, plain = in_mxfp4

    assert max(logprob_errors(load(packed, device), plain, PROSE[:200])) < 1e-3
    assert stored_matrix(packed, f"{EXPERTS}.1.up_proj.weight", 64, 64).kind == "mxfp4"


def test_a_models_size_counts_the_bytes_that_a_token_reads(in_mxfp4):
    packed, _ = in_mxfp4
    config = json.loads((packed / "config.json").read_text())
    in_experts = config["num_hidden_layers"] * config["num_experts_per_tok"] * 3 * 64 * 64
    with load(packed, dtype="float32") as llm:
        size = llm.model_size

    parameters = size.body + size.head
    expected = 4 * (parameters - in_experts) + in_experts * 4.25 / 8
    assert parameters * size.bytes_per_parameter == pytest.approx(expected)


@pytest.mark.parametrize("missing", ["down_proj_scales", "gate_up_proj_bias"])
def test_a_missing_part_of_a_stack_is_refused(in_mxfp4, missing):
    packed, _ = in_mxfp4
    with editing_tensors(packed) as tensors:
        del tensors[f"{EXPERTS}.{missing}"]

    with pytest.raises(CheckpointError, match=r"layers\.0\.mlp\.experts"):
        load(packed)


def test_a_transposed_stack_in_fp8_keeps_its_blocks(tmp_path):
    write_family(tmp_path, "qwen3_moe")
    scheme = {"quant_method": "fp8", "weight_block_size": [16, 16]}
    edit_json(tmp_path / "config.json", quantization_config=scheme)
    codes = torch.randn(2, 48, 64, generator=torch.Generator().manual_seed(0))
    codes = codes.to(torch.float8_e4m3fn)
    scales = torch.arange(1.0, 25.0).view(2, 3, 4)
    with editing_tensors(tmp_path) as tensors:
        tensors[f"{EXPERTS}.gate_up_proj"] = codes
        tensors[f"{EXPERTS}.gate_up_proj_scale_inv"] = scales
        tensors[f"{EXPERTS}.down_proj"] = torch.zeros(2, 32, 48)

    up = stored_matrix(tmp_path, f"{EXPERTS}.1.up_proj.weight", 32, 48)

    gate_up = codes[1].float() * scales[1].kron(torch.ones(16, 16))
    assert isinstance(up, Quantized)
    assert up.widened().equal(gate_up[:, 32:].T)


@pytest.mark.parametrize("family", ["gpt_oss", "gemma4_text", "llama4_text", "minimax_m2"])
def test_quantizing_at_load_stays_close(tmp_path, family):
    write_family(tmp_path, family)
    llm = load(tmp_path, "cpu", quantization="int8")

    assert logprob_errors(llm, tmp_path, PROSE[:200])[0] < 0.15
    assert llm.stats().device.eager_steps.total() == 0


def test_a_multi_token_prediction_layer_is_passed_over(tmp_path):
    write_family(tmp_path, "glm4_moe")
    model = judge(str(tmp_path))
    with editing_tensors(tmp_path) as tensors:
        for name in ("eh_proj", "enorm", "embed_tokens", "shared_head.head", "self_attn.q_proj"):
            tensors[f"model.layers.2.{name}.weight"] = torch.zeros(3, 3)

    assert max(logprob_errors(load(tmp_path), model, PROSE[:100])) < 1e-4


def test_kimi_runs_as_deepseek_with_its_tiktoken_vocabulary_and_none_of_its_code(tmp_path):
    write_family(tmp_path, "deepseek_v3", vocab_size=700)
    model = judge(str(tmp_path))
    own_code = {"AutoConfig": "configuration_deepseek.DeepseekV3Config"}
    edit_json(tmp_path / "config.json", model_type="kimi_k2", auto_map=own_code)

    pieces = [bytes([byte]) for byte in range(256)] + [b"ab", b"bC", b"12", b"34"]
    lines = [f"{base64.b64encode(piece).decode()} {rank}" for rank, piece in enumerate(pieces)]
    (tmp_path / "tiktoken.model").write_text("\n".join(lines))
    (tmp_path / "tokenizer.json").unlink()
    settings = {
        "tokenizer_class": "TikTokenTokenizer",
        "auto_map": {"AutoTokenizer": ["tokenization_kimi.TikTokenTokenizer", None]},
        "added_tokens_decoder": {
            "261": {"content": "[EOS]", "special": True},
            "265": {"content": "<|tool_call_begin|>", "special": False},
        },
        "eos_token": "[EOS]",
    }
    (tmp_path / "tokenizer_config.json").write_text(json.dumps(settings))

    llm = load(tmp_path)

    tokens = llm.tokenizer.encode("abbC1234<|tool_call_begin|>[EOS]", "prompt", True)
    assert tokens == [256, *b"bC", 258, *b"34", 265, 261]  # words end at capitals and at 3 digits
    assert llm.tokenizer.eos_tokens == {261}
    assert 265 not in llm.tokenizer.special_tokens
    assert max(logprob_errors(llm, model, PROSE[:100])) < 1e-4


@pytest.mark.parametrize(
    ("size", "grid"),
    [((100, 80), (1, 1)), ((640, 480), (2, 2)), ((1920, 1080), (3, 5)), ((200, 9000), (16, 1))],
)
def test_llama4_tiles_an_image_as_its_own_processor_does(size, grid):
    assert Tiler(336, {}).grid(*size) == grid
