import pytest

from support.accelerators import (
    TOLERANCE,
    assert_classifies,
    assert_conforms,
    assert_matches_transformers,
    assert_real_greedy_text,
    assert_speculates,
    for_each_family,
    on_hardware,
)
from support.checkpoints import PROSE, logprob_errors
from support.families import write_family
from support.speech import assert_hears_as_transformers
from xllm import LLM, conformance

HARDWARE = on_hardware("cuda")
SERVED = {
    "clamped_swiglu",
    "expert_affine",
    "lora",
    "query_temperature",
    "head_linear",
    "mrope",
    "scale_columns",
    "select_rows",
    "soft_cap",
    "gate",
    "scan",
    "short_conv",
    "packed_attention",
    "layer_norm",
    "plain_activation",
    "clamp",
}
SLOW_CHECKS = ("attention", "model", "graphs", "sampler", "scan", "short_conv", "packed_attention")


def dtypes_for(check):
    """The interpreter is slow."""
    if check in SLOW_CHECKS and not HARDWARE:
        return ("bfloat16",)
    return ("bfloat16", "float16", "float32")


CASES = [(check, dtype) for check in conformance.CHECKS for dtype in dtypes_for(check)]


@pytest.mark.parametrize(("name", "dtype"), CASES)
def test_conformance(device, name, dtype):
    assert_conforms(device, name, dtype, served=SERVED)


def test_a_text_encoder(device, tmp_path):
    assert_classifies(device, tmp_path, enable_self_check=False, enable_warm_up=False)


def test_speech(device, tmp_path):
    assert_hears_as_transformers(
        device, tmp_path, "float32", 1e-3, enable_self_check=False, enable_warm_up=False
    )


def test_speculation(device, tmp_path):
    assert_speculates(device, tmp_path, "float16")


@for_each_family
def test_a_model_matches_transformers(device, tmp_path, family):
    assert_matches_transformers(device, tmp_path, family, "float32")


@pytest.mark.parametrize(
    ("family", "changes"),
    [("deepseek_v3", {}), ("deepseek_v32", {"index_topk": 9, "num_hidden_layers": 1})],
)
def test_latent_attention_and_experts_run_in_graphs(device, tmp_path, family, changes):
    model = write_family(tmp_path, family, **changes)
    with LLM(model, device=device, dtype="float32", max_cache_size=2**23) as llm:
        errors = logprob_errors(llm, model, PROSE[:30], new_tokens=4)
        stats = llm.stats().device

        assert not llm.backend.fallbacks
        assert not llm.backend.failed_checks
    assert max(errors) < TOLERANCE["float32"]
    assert stats.graph_replays >= 4
    assert not stats.eager_steps["unsupported"]


def test_a_capture_does_not_advance_a_recurrent_state(device, tmp_path):
    """Capturing runs a step, and the graph for decoding is captured under a live sequence."""
    heads = {"linear_num_key_heads": 1, "linear_num_value_heads": 1, "linear_value_head_dim": 16}
    model = write_family(tmp_path, "qwen3_5_text", **heads)
    settings = {"enable_warm_up": False, "enable_self_check": False, "max_cache_size": 2**23}
    with LLM(model, device=device, dtype="float32", **settings) as llm:
        errors = logprob_errors(llm, model, PROSE[:10], new_tokens=3)
        stats = llm.stats().device

        assert not llm.backend.fallbacks
    assert max(errors) < TOLERANCE["float32"]
    assert stats.graph_captures > 0
    assert stats.eager_steps.total() == 0


@pytest.mark.real
@pytest.mark.skipif(not HARDWARE, reason="too slow under the interpreter")
def test_real_weights(device):
    assert_real_greedy_text(device, "bfloat16")
