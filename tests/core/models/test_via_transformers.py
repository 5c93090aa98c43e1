"""Models that run through Transformers' own definition. `nox -s models` tries every type."""

import json
import shutil

import pytest
import torch
from structlog.testing import capture_logs
from torch import nn
from transformers.models.gemma.modeling_gemma import GemmaRMSNorm
from transformers.models.llama.modeling_llama import LlamaConfig, LlamaMLP, LlamaRMSNorm

from support.causal_types import tiny_config, tiny_model
from support.checkpoints import (
    edit_json,
    editing_tensors,
    logprob_errors,
    make_tokenizer,
    write_checkpoint,
)
from support.ranks import as_threads
from xllm import LLM, SamplingParams
from xllm.config import EngineConfig
from xllm.errors import CheckpointError, ConfigError
from xllm.models.checkpoint import Checkpoint
from xllm.models.via_transformers import modules, recognition, routing
from xllm.models.via_transformers.definition import Unsupported
from xllm.models.via_transformers.survey import survey
from xllm.worker.loader import Loader

FORCED = {"device": "reference", "model_impl": "transformers", "max_cache_size": 2**22}
PROMPT = list(range(10, 50))
GREEDY = SamplingParams(temperature=0, max_tokens=8, ignore_eos=True)


def write_tiny(folder, model_type, **changes):
    config = tiny_config(model_type)
    config.update(changes)
    tiny_model(config).save_pretrained(folder)
    make_tokenizer().save_pretrained(folder)
    return folder


def greedy(llm):
    return llm.generate(PROMPT, GREEDY)[0].outputs[0].token_ids


@pytest.fixture(scope="module")
def forced(tiny):
    with LLM(tiny, **FORCED, block_size=16) as llm:
        yield llm


def test_a_native_type_can_be_forced_and_the_log_says_so(tiny, llm):
    with capture_logs() as logs, LLM(tiny, **FORCED) as forced:
        assert greedy(forced) == greedy(llm)
    [entry] = [each for each in logs if "through Transformers" in each["event"]]
    assert entry["model_type"] == "llama"
    assert entry["left_to_torch"] == []


def test_a_prefix_hit_changes_nothing(forced):
    first, second = (forced.generate(PROMPT, GREEDY)[0] for _ in range(2))
    assert second.num_cached_tokens > 0
    assert second.outputs[0].token_ids == first.outputs[0].token_ids


def test_speculation_changes_nothing(tiny, forced):
    with LLM(tiny, **FORCED, speculative_algorithm="quantized") as llm:
        assert greedy(llm) == greedy(forced)


def test_embeddings_are_those_of_the_native_definition(tiny):
    vectors = []
    for model_impl in ("native", "transformers"):
        with LLM(tiny, **FORCED | {"model_impl": model_impl}, backend="embedding") as llm:
            vectors.append(torch.tensor(llm.embed(["one text"])[0]))
    torch.testing.assert_close(*vectors)


@pytest.mark.parametrize(("model_type", "allowed"), [("gpt2", 0.05), ("olmoe", 0.1)])
def test_quantization(tmp_path, model_type, allowed):
    """Rounding changes some of a random router's choices."""
    with LLM(write_tiny(tmp_path, model_type), **FORCED, quantization="int8") as llm:
        assert 1e-4 < max(logprob_errors(llm, tmp_path, PROMPT)) < allowed


def test_weights_of_16_bits_are_judged_in_float32(tmp_path):
    write_checkpoint(tmp_path, "helium", dtype=torch.bfloat16, hidden_size=192, head_dim=32)
    with LLM(tmp_path, **FORCED, dtype="float32") as llm:
        assert max(logprob_errors(llm, tmp_path, PROMPT)) < 1e-3
    with LLM(tmp_path, **FORCED, dtype="bfloat16") as llm:
        assert max(logprob_errors(llm, tmp_path, PROMPT)) < 0.05


def test_longrope_does_not_depend_on_the_batch(tmp_path):
    factors = {"short_factor": [1.0] * 10, "long_factor": [1.0] * 6 + [4.0] * 4}
    rope = {"rope_type": "longrope", "rope_theta": 1e4, "original_max_position_embeddings": 16}
    write_checkpoint(tmp_path, rope_parameters=rope | factors | {"factor": 64.0})
    with LLM(tmp_path, **FORCED, max_model_len=64, max_tokens_per_batch=8) as llm:
        assert max(logprob_errors(llm, tmp_path, PROMPT)) < 1e-3


@pytest.mark.parametrize(("model_type", "splits_heads"), [("qwen2_moe", True), ("olmo2", False)])
def test_two_ranks(tmp_path, model_type, splits_heads):
    write_tiny(tmp_path, model_type)
    with capture_logs() as logs, as_threads(tmp_path, 2, **FORCED, tp_size=2) as llm:
        assert max(logprob_errors(llm, tmp_path, PROMPT)) < 1e-3
    lost = next(each["lost"] for each in logs if "lost" in each)
    assert ("splitting attention among ranks" not in lost) == splits_heads


def test_dummy_weights_need_only_a_config(tmp_path):
    tiny_config("gpt2").save_pretrained(tmp_path)
    with LLM(tmp_path, **FORCED, load_format="dummy") as llm:
        assert len(greedy(llm)) == GREEDY.max_tokens


@pytest.mark.parametrize(
    ("settings", "reason"),
    [
        ({"model_type": "mine", "auto_map": {"AutoConfig": "own.Config"}}, "own code is never run"),
        ({"model_type": "vit"}, "not a causal language model"),
        ({"model_type": "bloom"}, "does not go through the attention interface"),
        ({"model_type": "jamba"}, "layers of the type linear_attention"),
        ({"model_type": "bart"}, "has an encoder"),
        ({"model_type": "opt", "quantization_config": {"quant_method": "fp8"}}, "are quantized"),
    ],
)
def test_a_config_is_refused_before_any_weights(tmp_path, settings, reason):
    (tmp_path / "config.json").write_text(json.dumps(settings))
    with pytest.raises(CheckpointError, match=f"{settings['model_type']!r}.*{reason}"):
        LLM(tmp_path, device="reference")


def test_native_refuses_a_type_without_a_native_definition(tmp_path):
    tiny_config("gpt2").save_pretrained(tmp_path)
    with pytest.raises(CheckpointError, match=r"'gpt2', and model_impl is native.*llama"):
        LLM(tmp_path, device="reference", model_impl="native")


def test_expert_parallelism_is_refused(tiny):
    with pytest.raises(ConfigError, match="ep_size is not supported"):
        Loader(EngineConfig(model=str(tiny), tp_size=2, ep_size=2), None, None)._open(
            Checkpoint(str(tiny), model_impl="transformers"), "alone"
        )


def test_no_tensor_is_made_up(tiny, tmp_path):
    shutil.copytree(tiny, tmp_path, dirs_exist_ok=True)
    with editing_tensors(tmp_path) as tensors:
        del tensors["model.norm.weight"]
    with pytest.raises(CheckpointError, match=r"lacks the tensor model\.norm\.weight"):
        LLM(tmp_path, **FORCED)

    edit_json(tmp_path / "config.json", intermediate_size=80)
    with pytest.raises(CheckpointError, match="has shape"):
        LLM(tmp_path, **FORCED)


def test_a_wrong_swap_is_refused(tiny, monkeypatch):
    monkeypatch.setattr(modules.RowNorm, "forward", lambda self, x: x.flip(-1))
    with pytest.raises(CheckpointError, match="on reference its results differ"):
        LLM(tiny, **FORCED)


class RunningSum(nn.Module):
    def forward(self, x):
        return x.cumsum(1)


def _adds(**options):
    def change(layer):
        layer.self_attn.register_forward_pre_hook(
            lambda _, args, kwargs: (args, kwargs | options), with_kwargs=True
        )

    return change


CHANGES = {
    "mixes tokens": lambda layer: setattr(layer, "mlp", RunningSum()),
    "mlp.conv is a convolution": lambda layer: setattr(layer.mlp, "conv", nn.Conv1d(4, 4, 2)),
    "mlp.rnn is a recurrence": lambda layer: setattr(layer.mlp, "rnn", nn.GRU(4, 4)),
    "takes the argument alibi": _adds(alibi=torch.ones(4)),
    "a mask or bias of its own": _adds(attention_mask=torch.zeros(1, 1, 1, 1)),
}


@pytest.mark.parametrize("reason", CHANGES)
def test_the_survey_refuses_what_it_does_not_know(reason):
    model = tiny_model(tiny_config("llama"))
    CHANGES[reason](model.model.layers[1])
    with pytest.raises(Unsupported, match=reason):
        survey(model, 64, has_head=True)


def test_modules_are_recognised_by_what_they_compute():
    class ClampedMlp(LlamaMLP):
        def forward(self, x):
            return self.down_proj(self.act_fn(self.gate_proj(x).clamp(max=50)) * self.up_proj(x))

    config = LlamaConfig(hidden_size=32, intermediate_size=8, hidden_act="gelu_new")
    assert recognition.gated_activation_of(LlamaMLP(config)) == "gelu_tanh"
    assert recognition.gated_activation_of(ClampedMlp(config)) is None
    assert recognition.norm_of(LlamaRMSNorm(8, eps=1e-5)) == (1e-5, 0, False)
    assert recognition.norm_of(GemmaRMSNorm(8, eps=1e-6)) == (1e-6, 1, False)
    assert recognition.norm_of(nn.LayerNorm(8, bias=False)) == (1e-5, 0, True)
    assert recognition.plain_activation_of(nn.GELU("tanh")) == "gelu_tanh"
    assert recognition.plain_activation_of(nn.ReLU6()) is None


def test_a_router_is_recognised_by_what_it_computes():
    router = tiny_model(tiny_config("dots1")).model.layers[-1].mlp.gate
    experts = len(router.weight)

    spec, _ = routing.router_spec_of(router, experts, router.top_k)
    assert spec.scoring == "sigmoid"

    router.register_forward_pre_hook(lambda _, args: args[0] * 1.01)
    assert routing.router_spec_of(router, experts, router.top_k) is None


def test_a_router_stays_if_more_than_the_experts_read_its_results():
    class Rescaling(nn.Module):
        def __init__(self, mixture):
            super().__init__()
            self.gate = mixture.gate
            self.experts = mixture.experts

        def forward(self, x):
            rows = x.flatten(0, 1)
            _, weights, routes = self.gate(rows)
            return self.experts(rows, routes, weights).view(x.shape) * weights.sum()

    model = tiny_model(tiny_config("olmoe"))
    first, second, *_ = model.model.layers
    first.mlp = Rescaling(first.mlp)

    watcher = routing.RouteWatcher(model)
    with watcher.watching():
        model(torch.tensor([PROMPT]))

    assert first.mlp.experts not in watcher.routers()
    assert watcher.routers()[second.mlp.experts] is second.mlp.gate
