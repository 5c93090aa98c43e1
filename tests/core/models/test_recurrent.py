"""Recurrent models with the engine's features. A plain run's bits are the oracle."""

import json
from functools import cache

import pytest
import torch
from transformers import AutoConfig, AutoModelForImageTextToText

from support.checkpoints import AWKWARD, EOS, PROSE, logprob_errors, make_tokenizer, randomize
from support.families import FAMILIES, write_family
from support.ranks import as_threads
from xllm import LLM, SamplingParams
from xllm.backend import state_plan
from xllm.backend.cases import CaseData
from xllm.backend.device import Target
from xllm.backend.ops.scan import ScanSpec
from xllm.errors import CheckpointError, ConfigError
from xllm.models.checkpoint import Checkpoint
from xllm.models.spec import StateSpec

PROMPT = [3 + (i * i) % 23 for i in range(300)]
FEW_TOKENS = dict.fromkeys(range(3, 6), 8.0)  # so that prompt lookup is sometimes right
PARAMS = SamplingParams(seed=0, max_tokens=50, logprobs=1, logit_bias=FEW_TOKENS, ignore_eos=True)
DRAFTS = {"num_speculative_tokens": 5, "enable_adaptive_speculation": False}
PLAIN = {
    "enable_prefix_cache": False,
    "enable_chunked_prefill": False,
    "enable_graph": False,
    "max_seqs_per_batch": 1,
    "num_speculative_tokens": 0,
}
SETTINGS = {
    "overlap": {"num_speculative_tokens": 0, "enable_schedule_overlap": True},
    "odd chunks": {"enable_graph": False, "max_tokens_per_chunk_for_prefill": 23},
    "lookup": {"speculative_algorithm": "lookup", **DRAFTS},
    "a quantized copy": {"speculative_algorithm": "quantized", **DRAFTS},
}
KINDS = ["qwen3_5_text", "nemotron_h", "lfm2"]
REWRITING_TEMPLATE = (
    "{% for m in messages %}{{ m.role }}: {{ m.content }}</s>{% endfor %}"
    "{% if add_generation_prompt %}assistant: <think>\n{% endif %}"
)


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return cache(lambda family: write_family(tmp_path_factory.mktemp("recurrent"), family))


@pytest.fixture(scope="module")
def expected(model):
    @cache
    def replies(family):
        with LLM(model(family), device="cpu", max_cache_size=2**22, **PLAIN) as llm:
            return converse(llm)[0]

    return replies


def converse(llm):
    """Replies to two turns and to a crowd, and the tokens of the second turn that were cached."""
    [first] = llm.generate(PROMPT, PARAMS)
    [second] = llm.generate(PROMPT + first.outputs[0].token_ids + [5], PARAMS)
    crowd = llm.generate([PROMPT[:length] for length in (230, 170, 20, 1)], PARAMS)
    choices = llm.generate(PROMPT[7:90], SamplingParams(seed=1, n=3, max_tokens=20, logprobs=1))
    outputs = (first, second, *crowd, *choices)
    return [output.outputs for output in outputs], second.num_cached_tokens


@pytest.mark.parametrize("settings", SETTINGS)
@pytest.mark.parametrize("family", KINDS)
def test_every_feature_gives_the_same_bits(model, expected, family, settings):
    with LLM(model(family), device="cpu", max_cache_size=2**21, **SETTINGS[settings]) as llm:
        replies, cached = converse(llm)
        stats = llm.stats()

    assert replies == expected(family)
    assert cached == 336
    assert stats.used_pages == 0
    assert not stats.device.eager_steps["capture_failed"]
    if "speculative_algorithm" in SETTINGS[settings]:
        assert 0 < stats.device.accepted_tokens.total() < stats.device.draft_tokens.total()


def test_preemption_gives_the_same_bits(model):
    prompts = [PROMPT[start : start + 20] for start in range(3)]
    params = SamplingParams(seed=0, max_tokens=400, logprobs=1, ignore_eos=True)
    with LLM(model("qwen3_5_text"), device="cpu", **PLAIN) as llm:
        alone = [output.outputs for output in llm.generate(prompts, params)]

    with LLM(model("qwen3_5_text"), device="cpu", max_cache_size=400_000) as llm:
        assert [output.outputs for output in llm.generate(prompts, params)] == alone
        assert llm.stats().preemptions > 0


def test_a_recurrent_draft_model_follows_the_model(model, expected):
    """The model is its own draft, so a draft token is rejected only if its state is wrong."""
    folder = model("qwen3_5_text")
    with LLM(folder, device="cpu", draft_model=str(folder), max_cache_size=2**23, **DRAFTS) as llm:
        replies, _ = converse(llm)
        stats = llm.stats().device

    assert replies == expected("qwen3_5_text")
    assert stats.accepted_tokens["draft_model"] == stats.draft_tokens["draft_model"] > 0


def test_a_draft_model_may_be_recurrent_only_beside_a_recurrent_model(model, expected, tiny):
    with LLM(model("lfm2"), device="cpu", draft_model=str(tiny), **DRAFTS) as llm:
        assert converse(llm)[0] == expected("lfm2")
    with pytest.raises(ConfigError, match="draft_model has recurrent layers"):
        LLM(tiny, device="cpu", draft_model=str(model("lfm2")))


def test_a_chat_hits_where_the_template_rewrites_the_reply(tmp_path):
    folder = write_family(tmp_path, "qwen3_5_text", template=REWRITING_TEMPLATE)
    system = {"role": "system", "content": PROSE[:400]}
    params = SamplingParams(max_tokens=5)

    def ask(*texts):
        roles = ["user", "assistant", "user"]
        chat = [{"role": role, "content": text} for role, text in zip(roles, texts, strict=False)]
        return llm.chat([system, *chat], params)[0]

    with LLM(folder, device="cpu", max_cache_size=2**22, block_size=32) as llm:
        first = ask(PROSE[500:800])
        next_turn = ask(PROSE[500:800], "A reply.", "And then?")
        other_chat = ask(PROSE[900:1200])

    system_tokens = first.prompt_token_ids.index(EOS)
    assert next_turn.num_cached_tokens > len(first.prompt_token_ids) - 8 - 32
    assert other_chat.num_cached_tokens > system_tokens - 32


@pytest.mark.parametrize(
    ("family", "ranks"),
    [
        ("qwen3_5_moe_text", 2),
        ("qwen3_next", 3),
        ("granitemoehybrid", 2),
        ("nemotron_h with latent experts", 2),
        ("lfm2", 2),
    ],
)
def test_ranks_match_transformers(model, family, ranks):
    with as_threads(model(family), ranks, device="cpu", **SETTINGS["a quantized copy"]) as llm:
        assert max(logprob_errors(llm, model(family), PROSE[:100], new_tokens=6)) < 1e-4
        assert llm.stats().device.eager_steps.total() == 0


@pytest.mark.parametrize("family", ["qwen3_5_text", "granitemoehybrid"])
def test_quantization_stays_close(model, family):
    with LLM(model(family), device="cpu", quantization="int8", max_cache_size=2**22) as llm:
        assert 1e-4 < max(logprob_errors(llm, model(family), PROSE[:200])) < 0.15


def test_the_reference_rolls_back_too(model):
    settings = SETTINGS["a quantized copy"] | {"max_cache_size": 2**22}
    with LLM(model("qwen3_5_text"), device="reference", **settings) as llm:
        assert max(logprob_errors(llm, model("qwen3_5_text"), PROSE[:100], new_tokens=40)) < 1e-4
        stats = llm.stats().device

    assert 0 < stats.accepted_tokens.total() < stats.draft_tokens.total()


def test_the_reference_keeps_a_nan_within_its_sequence():
    cpu = torch.device("cpu")
    target = Target(index=0, device=cpu, dtype=torch.float32, activation_dtype=torch.float32)
    data = CaseData(target)
    spec = ScanSpec(heads=2, key_heads=1, key_size=4, value_size=4, delta_rule=True)
    scan = spec.reference(target, **spec.random_weights(data))
    plan = torch.from_numpy(state_plan.stateless_plan([3, 3]))
    states = torch.empty(1, *spec.slot_shape(0))
    inputs = [data.random(6, width) for width in spec.input_widths]

    clean, _ = scan(plan, states, *inputs)
    inputs[1][0] = torch.nan
    spoiled, _ = scan(plan, states, *inputs)

    assert spoiled[0].isnan().all()
    assert spoiled[3:].equal(clean[3:])


@pytest.mark.parametrize("model_type", ["qwen3_5", "qwen3_5_moe"])
def test_a_checkpoint_with_a_vision_tower_serves_its_text(tmp_path, model_type):
    tower = {"hidden_size": 16, "intermediate_size": 16, "depth": 1, "num_heads": 2}
    text = AWKWARD | FAMILIES[f"{model_type}_text"]
    config = AutoConfig.for_model(model_type, text_config=text, vision_config=tower)
    made = AutoModelForImageTextToText.from_config(config, experts_implementation="eager")
    judge = randomize(made).eval()
    judge.save_pretrained(tmp_path, save_original_format=False)  # experts stacked, as published
    make_tokenizer().save_pretrained(tmp_path)

    with LLM(tmp_path, device="cpu", backend="llm", max_cache_size=2**22) as llm:
        assert max(logprob_errors(llm, judge, PROSE[:100])) < 1e-4


def test_a_model_without_attention_is_refused(tmp_path):
    config = {"model_type": "lfm2", "num_hidden_layers": 2, "full_attn_idxs": []}
    (tmp_path / "config.json").write_text(json.dumps(config))
    with pytest.raises(CheckpointError, match="at least one attention layer"):
        LLM(tmp_path, device="reference", load_format="dummy")


PUBLISHED_SPELLINGS = {
    "qwen3_5": {"text_config": {"num_hidden_layers": 3, "full_attention_interval": 2}},
    "granitemoehybrid": {
        "num_hidden_layers": 3,
        "layer_types": ["mamba", "attention", "mamba"],
        "position_embedding_type": "nope",
    },
    "nemotron_h": {"hybrid_override_pattern": "M*M", "time_step_limit": [0.0, float("inf")]},
    "lfm2": {"num_hidden_layers": 3, "full_attn_idxs": [1], "block_ff_dim": 6656},
}


@pytest.mark.parametrize("model_type", PUBLISHED_SPELLINGS)
def test_configs_are_read_as_they_are_published(tmp_path, model_type):
    config = {"model_type": model_type, **PUBLISHED_SPELLINGS[model_type]}
    (tmp_path / "config.json").write_text(json.dumps(config))
    layers = Checkpoint(str(tmp_path)).layers

    assert [isinstance(layer.cache, StateSpec) for layer in layers] == [True, False, True]
