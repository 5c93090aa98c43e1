"""Models in GGUF files, against Transformers on the values that the gguf package reads."""

import shutil
import subprocess

import gguf
import numpy as np
import pytest
import torch
from gguf import GGMLQuantizationType as Type
from structlog.testing import capture_logs

from support.checkpoints import END_OF_TURN, EOS, PROSE, logprob_errors, write_checkpoint
from support.families import FAMILIES, MINISTRAL, WINDOW
from support.gguf_files import encode, like_q4_k_m, write_gguf, write_pair
from xllm import LLM, SamplingParams
from xllm.backend.active import Backend
from xllm.backend.discovery import discover, select
from xllm.checkpoint.gguf.blocks import decode
from xllm.checkpoint.quantize import column_runs, columns, warn_of_widening, widened
from xllm.models.checkpoint import Checkpoint

PROMPT = PROSE[:150]
KEPT = ["Q8_0", "Q4_0", "Q4_1", "Q5_0", "Q5_1", "Q2_K", "Q3_K", "Q4_K", "Q5_K", "Q6_K"]
VARIANTS = {
    **{
        name: FAMILIES[name]
        for name in FAMILIES
        if name.startswith("llama with") and "gelu" not in name
    },
    "mixtral": FAMILIES["mixtral"] | {"sliding_window": None},
    "ministral3": {"rope_parameters": MINISTRAL["rope_parameters"] | {"mscale": 1.0}},
    "qwen2": {},
    "qwen3": FAMILIES["qwen3"],
    "qwen3_moe": FAMILIES["qwen3_moe"] | {"mlp_only_layers": [], "norm_topk_prob": True},
    "gemma2": FAMILIES["gemma2"] | {"query_pre_attn_scalar": 20},
    "gemma3_text": FAMILIES["gemma3_text"]
    | {"query_pre_attn_scalar": 20, "num_hidden_layers": 6, "layer_types": None},
    "gemma4_text": FAMILIES["gemma4_text"],
    "qwen3_5_text": FAMILIES["qwen3_5_text"],
    "phi3": FAMILIES["phi3"] | WINDOW,
    "phi3 with LongRoPE": FAMILIES["phi3 with LongRoPE"],
}


def load(model, **settings):
    return LLM(
        model, max_cache_size=2**23, **{"device": "reference", "dtype": "float32"} | settings
    )


def stored(name, *shape):
    """A random matrix of this type: as xllm reads it, as gguf does, and its size."""
    content = encode(np.random.default_rng(0).standard_normal(shape, np.float32), Type[name])
    values = torch.from_numpy(gguf.dequantize(content, Type[name]))
    return decode(torch.from_numpy(content).flatten(), name, shape), values, content.nbytes


@pytest.fixture(scope="module")
def mixed(tmp_path_factory):
    return write_pair(tmp_path_factory.mktemp("gguf"), like_q4_k_m, attention_bias=True)


@pytest.fixture
def warnings():
    warn_of_widening.cache_clear()
    with capture_logs() as logs:
        yield lambda: [entry["reason"] for entry in logs if "widened" in entry["event"]]


@pytest.mark.parametrize("name", KEPT)
def test_a_type_keeps_its_values_and_about_its_size(name):
    matrix, values, size = stored(name, 9, 512)
    table = Backend(*select(discover(), "reference"), "float32").embedding(matrix)

    assert table.lookup(torch.arange(9)).equal(values)
    assert matrix.nbytes < 1.12 * size
    assert sum(buffer.nbytes for buffer in table.buffers()) < 1.5 * size


@pytest.mark.parametrize("name", ["Q4_0", "Q5_0", "Q2_K", "Q6_K"])
@pytest.mark.parametrize("kept", [slice(0, 384), slice(384, 768), slice(96, 192)])
def test_a_ranks_columns_stay_quantized(name, kept):
    matrix, values, _ = stored(name, 3, 768)

    assert columns(matrix, kept).widened().equal(values[:, kept])


@pytest.mark.parametrize("name", ["Q8_0", "Q4_K", "Q6_K"])
def test_heads_are_reordered_among_quantized_columns(name):
    matrix, values, _ = stored(name, 3, 512)
    order = torch.tensor([0, 2, 1, 3])

    assert column_runs(matrix, order).widened().equal(values.view(3, 4, 128)[:, order].flatten(1))


def test_fused_experts_are_read_apart(tmp_path):
    def fuse(writer):
        tensors = writer.tensors[0]
        halves = [tensors.pop(f"blk.0.ffn_{name}_exps.weight").tensor for name in ("gate", "up")]
        writer.add_tensor("blk.0.ffn_gate_up_exps.weight", np.concatenate(halves, 1))

    source = write_checkpoint(tmp_path / "source", "mixtral", **VARIANTS["mixtral"])
    apart = Checkpoint(str(write_gguf(source, tmp_path / "apart.gguf")))
    fused = Checkpoint(str(write_gguf(source, tmp_path / "fused.gguf", edit=fuse)))

    assert fused.tensor_files.digest() == apart.tensor_files.digest()


def test_a_file_with_a_pooling_type_embeds(tmp_path):
    def pool(writer):
        writer.add_pooling_type(gguf.PoolingType.LAST)

    source = write_checkpoint(tmp_path / "source")
    checkpoint = Checkpoint(str(write_gguf(source, tmp_path / "model.gguf", edit=pool)))

    assert checkpoint.kind == "embedding"
    assert checkpoint.pooling.modes == ("lasttoken",)


def test_columns_that_cut_a_block_are_widened(warnings):
    matrix, values, _ = stored("Q4_K", 3, 256)

    assert columns(matrix, slice(80, 160)).equal(values[:, 80:160])
    assert warnings() == ["the ranks cut through their groups"]


@pytest.mark.parametrize("variant", VARIANTS)
def test_a_family_matches_transformers(tmp_path, variant):
    source = write_checkpoint(tmp_path / "source", variant.split()[0], **VARIANTS[variant])

    with load(write_gguf(source, tmp_path / "model.gguf")) as llm:
        assert max(logprob_errors(llm, source, PROMPT, new_tokens=2)) < 1e-4


def test_a_mixture_of_types_stays_quantized(mixed, warnings):
    source, path = mixed
    with load(path) as llm:
        assert max(logprob_errors(llm, source, PROMPT, new_tokens=2)) < 1e-4
        assert llm.name == "model.gguf"
    assert warnings() == []


def test_another_type_is_widened_and_the_log_says_so(tmp_path, warnings):
    source, path = write_pair(tmp_path, lambda name: Type.IQ4_NL)
    with load(path) as llm:
        assert max(logprob_errors(llm, source, PROMPT, new_tokens=2)) < 1e-4
    assert warnings() == ["xllm has no kernels for IQ4_NL"]


def test_a_backend_without_the_kernels_gets_floats(mixed, install, warnings):
    source, path = mixed
    install("plain")
    with load(path, device="plain") as llm:
        assert max(logprob_errors(llm, source, PROMPT, new_tokens=2)) < 1e-4
    assert "backend plain has no kernels for q4_k" in warnings()


@pytest.mark.parametrize(
    ("kind", "dtype", "bits"),
    [(Type.F16, "float16", None), (Type.BF16, "bfloat16", None), (Type.Q4_0, "bfloat16", 4)],
)
def test_the_main_type_sets_the_dtype(tmp_path, kind, dtype, bits):
    _, path = write_pair(tmp_path, lambda name: kind, num_hidden_layers=1)
    checkpoint = Checkpoint(str(path))

    assert checkpoint.dtype == dtype
    assert checkpoint.quantized_bits == bits


def test_chat_and_sampling_defaults_come_from_the_file(tmp_path, llm):
    def add_defaults(writer):
        writer.add_sampling_temp(0.6)
        writer.add_sampling_top_k(20)

    source = write_checkpoint(tmp_path / "source")
    path = write_gguf(source, tmp_path / "model.gguf", edit=add_defaults)
    (tmp_path / "generation_config.json").write_text('{"temperature": 2}')  # another model's
    messages = [{"role": "user", "content": "Is <|end|> text?"}]
    params = SamplingParams(max_tokens=1)
    with load(path) as from_file:
        [got] = from_file.chat(messages, params)
    [expected] = llm.chat(messages, params)

    assert got.prompt_token_ids == expected.prompt_token_ids
    assert Checkpoint(str(path)).sampling_defaults == {"temperature": 0.6, "top_k": 20}
    assert Checkpoint(str(path)).eos_tokens == {EOS, END_OF_TURN}


@pytest.mark.skipif(not shutil.which("llama-quantize"), reason="llama.cpp is not on the PATH")
@pytest.mark.parametrize("recipe", ["Q2_K", "Q3_K_M", "Q4_K_M", "Q5_K_M", "Q4_0", "IQ4_XS"])
def test_files_that_llama_cpp_quantized_and_split(tmp_path, recipe):
    """The judge is the same file, as llama.cpp itself widens it again."""

    def run(*command):
        subprocess.run(command, cwd=tmp_path, check=True, capture_output=True)

    write_pair(tmp_path, lambda name: Type.F16)
    run("llama-quantize", "model.gguf", "small.gguf", recipe, "1")
    run("llama-quantize", "--allow-requantize", "small.gguf", "wide.gguf", "F32", "1")
    run("llama-gguf-split", "--split-max-tensors", "8", "small.gguf", "part")

    split = Checkpoint(str(tmp_path / "part-00001-of-00003.gguf")).tensor_files
    wide = Checkpoint(str(tmp_path / "wide.gguf")).tensor_files
    assert split.entries.keys() == wide.entries.keys()
    for key in wide.entries:
        assert widened(split.matrix(key)).equal(wide.matrix(key))
