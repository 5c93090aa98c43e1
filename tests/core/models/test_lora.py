"""LoRA adapters beside their base model, against the peft package in fp32."""

import shutil
from functools import partial
from types import SimpleNamespace

import pytest
import torch

from support.adapters import base_model, merged_by_peft, train
from support.checkpoints import PROSE, editing_tensors, logprob_errors, write_checkpoint
from support.families import write_family
from xllm import LLM, LoRARequest, RequestError, SamplingParams
from xllm.errors import CheckpointError, ConfigError

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning", "ignore::RuntimeWarning")

VARIANTS = {
    "plain": {},
    "few": {"r": 1, "target_modules": ["k_proj", "up_proj"], "layers_to_transform": [1]},
    "rsLoRA": {"r": 70, "use_rslora": True, "lora_alpha": 1},
    "patterns": {"rank_pattern": {"v_proj": 7}, "alpha_pattern": {r"1\.self_attn\..*": 11}},
    "tables": {"target_modules": ["embed_tokens", "lm_head"]},
}
PARAMS = SamplingParams(seed=1, max_tokens=20, logprobs=0, ignore_eos=True)
PROMPT = PROSE[:200]


def load(model, device="cpu", **settings):
    return LLM(model, device=device, max_cache_size=2**23, dtype="float32", **settings)


def error_of(llm, adapter, judge):
    adapted = SimpleNamespace(generate=partial(llm.generate, lora_request=adapter))
    return max(logprob_errors(adapted, judge, PROMPT, new_tokens=3))


def reply(llm, adapter):
    [output] = llm.generate(PROMPT, PARAMS, lora_request=adapter)
    return output.outputs


@pytest.fixture(scope="module")
def paths(tiny, tmp_path_factory):
    folder = tmp_path_factory.mktemp("adapters")
    for seed, (name, settings) in enumerate(VARIANTS.items()):
        train(base_model(tiny), folder / name, seed, **settings)
    return {name: folder / name for name in VARIANTS}


@pytest.fixture(scope="module")
def llm(tiny, paths):
    with load(tiny, lora_modules=paths) as llm:
        yield llm


@pytest.fixture(scope="module")
def alone(llm):
    """Each adapter's reply, and the base model's."""
    return {name: reply(llm, name) for name in [*VARIANTS, None]}


@pytest.mark.parametrize("name", VARIANTS)
def test_an_adapter_matches_pefts_merged_model(tiny, paths, llm, name):
    assert error_of(llm, name, merged_by_peft(tiny, paths[name])) < 1e-4
    assert error_of(llm, name, tiny) > 1e-2
    assert not llm.stats().device.eager_steps["capture_failed"]


def test_the_base_model_keeps_its_bits(tiny, alone):
    with load(tiny) as plain:
        assert reply(plain, None) == alone[None]


@pytest.mark.parametrize(
    "settings",
    [
        {"max_tokens_per_batch": 23, "enable_schedule_overlap": True},
        {"enable_graph": False, "speculative_algorithm": "quantized"},
        {"speculative_algorithm": "quantized", "enable_adaptive_speculation": False},
        {"engine_mode": "process"},
    ],
    ids=["chunks", "eager", "speculation", "process"],
)
def test_a_mixed_batch_gives_each_its_own_bits(tiny, paths, alone, settings):
    names = [*alone, *reversed(alone)]
    with load(tiny, lora_modules=paths, **settings) as llm:
        outputs = llm.generate([PROMPT] * len(names), PARAMS, lora_request=names)
    for name, output in zip(names, outputs, strict=True):
        assert output.outputs == alone[name]


def test_the_quantized_copy_drafts_with_the_adapter(tiny, paths):
    settings = {"speculative_algorithm": "quantized", "enable_adaptive_speculation": False}
    with load(tiny, lora_modules=paths, **settings) as llm:
        llm.generate(PROMPT, SamplingParams(temperature=0, max_tokens=60), lora_request="rsLoRA")
        stats = llm.stats().device
    assert stats.accepted_tokens["quantized"] > stats.draft_tokens["quantized"] / 3


def test_a_draft_model_runs_without_adapters(tiny, paths, alone):
    settings = {"draft_model": tiny, "enable_adaptive_speculation": False}
    with load(tiny, lora_modules=paths, **settings) as llm:
        assert reply(llm, "tables") == alone["tables"]


def test_adapters_share_no_cached_page(llm):
    def cached_tokens(name):
        [output] = llm.generate(PROSE[300:700], PARAMS, lora_request=name)
        return output.usage.num_cached_tokens

    assert [cached_tokens(name) for name in (None, "plain", "few")] == [0, 0, 0]
    assert cached_tokens("plain") > 0


def test_a_quantized_base(tiny, paths):
    with load(tiny, lora_modules=paths, quantization="int8") as llm:
        assert error_of(llm, "plain", merged_by_peft(tiny, paths["plain"])) < 0.03


def test_two_ranks(tiny, paths):
    with load(tiny, lora_modules=paths, tp_size=2) as llm:
        with pytest.raises(CheckpointError, match="max_lora_rank"):
            llm.load_lora("large", train_into(tiny, paths["plain"].parent / "large", r=71))
        for name in "patterns", "tables":
            assert error_of(llm, name, merged_by_peft(tiny, paths[name])) < 1e-4


def train_into(base, folder, **settings):
    train(base_model(base), folder, **settings)
    return folder


@pytest.mark.parametrize(
    ("family", "targets"),
    [
        ("phi3", "all-linear"),
        ("gemma3_text", ["embed_tokens", "lm_head", "q_proj"]),
        ("qwen3_5_text", "all-linear"),
        ("deepseek_v3", ["q_b_proj", "kv_a_proj_with_mqa", "o_proj"]),
    ],
)
def test_fused_reordered_and_tied_matrices(tmp_path, family, targets):
    base = write_family(tmp_path / "base", family)
    trained = train(base_model(base), tmp_path / "adapter", target_modules=targets)
    with load(base, "reference", lora_modules={"a": tmp_path / "adapter"}) as llm:
        assert error_of(llm, "a", trained) < 1e-4


def test_adapters_that_requests_bring_make_way_for_each_other(tiny, paths, alone):
    with load(tiny, enable_lora=True, max_loras=2, max_lora_rank=70) as llm:
        for name in [*VARIANTS, "plain"]:
            assert reply(llm, LoRARequest(name, 1, paths[name])) == alone[name]

        three = [LoRARequest(name, 1, paths[name]) for name in ("plain", "few", "tables")]
        with pytest.raises(ConfigError, match="max_loras is 2"):
            llm.generate([PROMPT] * 3, PARAMS, lora_request=three)


def test_a_request_in_flight_keeps_an_adapter_that_is_replaced(llm, paths, alone):
    llm.load_lora("changing", paths["plain"])
    stream = llm.stream(PROMPT, PARAMS, lora_request="changing")
    llm.load_lora("changing", paths["few"])
    llm.load_lora("changing", paths["rsLoRA"])

    assert "".join(delta.text for delta in stream) == alone["plain"][0].text
    assert reply(llm, "changing") == alone["rsLoRA"]
    llm.unload_lora("changing")
    with pytest.raises(RequestError, match="not loaded: changing"):
        reply(llm, "changing")


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"use_dora": True}, "uses DoRA"),
        ({"lora_bias": True}, "uses lora_bias"),
        ({"modules_to_save": ["lm_head"]}, "replaces lm_head.weight"),
    ],
)
def test_what_only_merging_can_do_is_refused_by_name(tiny, llm, alone, tmp_path, settings, message):
    with pytest.raises(CheckpointError, match=f"{message}.*name it as the model"):
        llm.load_lora("plain", train_into(tiny, tmp_path, **settings))
    assert reply(llm, "plain") == alone["plain"]


def test_an_adapter_of_another_model_is_refused(llm, tmp_path):
    wider = write_checkpoint(tmp_path / "wider", intermediate_size=80)
    with pytest.raises(CheckpointError, match=r"does not fit layers\.0\.mlp"):
        llm.load_lora("wider", train_into(wider, tmp_path / "adapter"))


def test_an_adapter_that_is_not_finite_is_refused(llm, paths, tmp_path):
    broken = shutil.copytree(paths["few"], tmp_path / "broken")
    with editing_tensors(broken, "adapter_model.safetensors") as tensors:
        next(iter(tensors.values()))[0, 0] = torch.nan
    with pytest.raises(CheckpointError, match="not finite"):
        llm.load_lora("broken", broken)


def test_adapters_need_the_setting(tiny, paths):
    with load(tiny, "reference") as llm, pytest.raises(ConfigError, match="enable_lora"):
        reply(llm, LoRARequest("plain", 1, paths["plain"]))


@pytest.mark.parametrize("modules", [["plain"], ["a=x", "a=y"], ["=x"]])
def test_malformed_lora_modules_are_refused(tiny, modules):
    with pytest.raises(ConfigError, match="NAME=PATH"):
        load(tiny, lora_modules=modules)
