"""Multi-token prediction layers and EAGLE-3 drafts."""

from functools import cache

import pytest
import torch
from PIL import Image
from transformers import AutoImageProcessor, AutoModelForImageTextToText

from support.adapters import base_model, train
from support.checkpoints import edit_json, editing_tensors, judge, write_checkpoint
from support.families import write_family
from support.heads import Eagle3, Mtp, MtpWithImages
from support.ranks import as_threads
from support.vision import write_vision_checkpoint
from xllm import LLM, SamplingParams
from xllm.engine.speculation.head import HeadProposer
from xllm.errors import CheckpointError, ConfigError
from xllm.models.heads.base import DraftHead
from xllm.worker.model_runner import ModelRunner

DRAFTS = {
    "num_speculative_tokens": 3,
    "enable_adaptive_speculation": False,
    "max_cache_size": 2**22,
}
MTP = {"speculative_algorithm": "mtp", **DRAFTS}
PROMPT = [5 + index * index % 397 for index in range(90)]
# The head draws with the model's noise, so at this temperature even a random one is often right.
HOT = {"seed": 0, "temperature": 4, "ignore_eos": True, "logprobs": 1}
PARAMS = SamplingParams(max_tokens=12, **HOT)
SHORT = SamplingParams(max_tokens=7, **HOT)
MTP_FAMILIES = {
    "qwen3_5_text": {},
    "qwen3_5_moe_text": {},
    "qwen3_next": {"mlp_of": 0},
    "deepseek_v3": {},
    "deepseek_v32": {},
    "glm4_moe": {},
    "glm4_moe_lite": {"mlp_of": 0},
    "glm_moe_dsa": {"attention_of": 0, "mlp_of": 3},
}
LAYERS = "eagle_aux_hidden_state_layer_ids"
ASYNCHRONOUS = """
from xllm.backend import Capabilities

@hookimpl
def xllm_detect():
    capabilities = Capabilities(asynchronous=True, static_shapes=True)
    return Detection(priority=-5, devices=("acme",), capabilities=capabilities)
"""


@pytest.fixture(scope="module")
def with_mtp(tmp_path_factory):
    """A family's checkpoint that has the layer, and that layer's oracle."""

    @cache
    def write(family):
        folder = write_family(tmp_path_factory.mktemp(family), family)
        oracle = Mtp(judge(str(folder)), **MTP_FAMILIES[family])
        oracle.add_to(folder)
        return folder, oracle

    return write


@pytest.fixture(scope="module")
def deep(tmp_path_factory):
    """With enough layers that EAGLE-3's usual three differ: 2, 4 and 5."""
    return write_checkpoint(tmp_path_factory.mktemp("deep"), num_hidden_layers=8)


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    return write_checkpoint(tmp_path_factory.mktemp("base"), num_hidden_layers=3)


@pytest.fixture(scope="module")
def eagle(base, tmp_path_factory):
    oracle = Eagle3(judge(str(base)), (0, 1, 2), **{LAYERS: [0, 1, 2]})
    return oracle.write(tmp_path_factory.mktemp("eagle")), oracle


class Witness:
    """Notes the drafts of every head that is loaded after it, and all the logits they compute."""

    def __init__(self, monkeypatch):
        self.drafts = []
        self.logits = []
        propose = HeadProposer.propose

        def noting_drafts(proposer, offers):
            propose(proposer, offers)
            for sequence in offers:
                tokens = sequence.tokens.tolist()
                length = len(tokens) - len(sequence.drafts)
                self.drafts.append((tokens[:length], tokens[length:]))

        monkeypatch.setattr(HeadProposer, "propose", noting_drafts)
        monkeypatch.setattr(ModelRunner, "_logits", self._noting_logits(ModelRunner._logits))

    def _noting_logits(self, compute):
        def logits(runner, rows):
            computed = compute(runner, rows)
            if isinstance(runner.model.model, DraftHead):
                self.logits.append(computed.clone())
            return computed

        return logits

    def worst_error(self, oracle, every=1):
        """Of the logits behind the draft tokens, each against the nearest that were computed."""
        assert len(self.drafts) >= 2
        expected = [row for each in self.drafts[::every] for row in oracle.draft_logits(*each)]
        rows = [each.clamp(min=-99) for each in (torch.stack(expected), torch.cat(self.logits))]
        return float(torch.cdist(*rows, p=torch.inf).amin(1).max())


@pytest.fixture
def witness(monkeypatch):
    return Witness(monkeypatch)


def replies(llm, prompts, params=PARAMS):
    return [output.outputs for output in llm.generate(prompts, params)]


def assert_some_accepted(llm, proposer):
    stats = llm.stats().device
    assert 0 < stats.accepted_tokens[proposer] < stats.draft_tokens[proposer]
    assert not stats.eager_steps["capture_failed"]


@pytest.mark.parametrize("family", MTP_FAMILIES)
def test_an_mtp_layer_computes_what_transformers_does(with_mtp, witness, family):
    folder, oracle = with_mtp(family)
    with LLM(folder, device="reference", max_tokens_per_chunk_for_prefill=7, **MTP) as llm:
        llm.generate(PROMPT[:20], PARAMS)
        assert_some_accepted(llm, "mtp")

    assert witness.worst_error(oracle) < 1e-3


@pytest.mark.parametrize(
    ("speculators", "layers", "options"),
    [
        (False, (2, 4, 5), {}),
        (False, (1, 3, 7), {"eagle_config": {LAYERS: [0, 2, 6]}, "norm_before_fc": True}),
        (False, (2, 4, 5), {"width": 36, "fc_norm": True, "norm_output": True}),
        (True, (0, 2, 6), {LAYERS: [0, 2, 6], "norm_before_residual": True}),
        (True, (2, 4, 5), {"norm_before_residual": False, "vocabulary": None}),
    ],
)
def test_each_layout_of_eagle3_computes_what_plain_torch_does(
    deep, witness, tmp_path, speculators, layers, options
):
    oracle = Eagle3(judge(str(deep)), layers, **options)
    draft = oracle.write(tmp_path, speculators=speculators)
    with LLM(deep, device="cpu", draft_model=draft, **DRAFTS) as llm:
        llm.generate(PROMPT[:20], SHORT)
        assert not llm.stats().device.eager_steps.total()

    assert witness.worst_error(oracle) < 1e-3


def converse(llm):
    """Two turns, a crowd, and a grammar and penalties, for which each round is a command."""
    [first] = llm.generate(PROMPT, PARAMS)
    [second] = llm.generate(PROMPT + first.outputs[0].token_ids + [5], PARAMS)
    assert second.num_cached_tokens

    crowd = [PROMPT[start : start + 9 * start] for start in (1, 2, 3)]
    lengths = [SamplingParams(max_tokens=length, **HOT) for length in (5, 14, 9)]
    stepwise = [
        SamplingParams(max_tokens=6, regex="[a-z ]{30}", seed=0),
        SamplingParams(max_tokens=9, repetition_penalty=1.3, prompt_logprobs=0, n=2, **HOT),
    ]
    others = replies(llm, crowd, lengths) + replies(llm, crowd[:2], stepwise)
    return [first.outputs, second.outputs, *others]


@pytest.mark.parametrize(
    ("name", "settings"),
    [
        ("qwen3_5_text", {"max_tokens_per_batch": 23}),
        ("deepseek_v3", {"enable_schedule_overlap": True, "enable_warm_up": True}),
        ("eagle3", {"enable_schedule_overlap": True, "max_tokens_per_chunk_for_prefill": 13}),
    ],
)
def test_drafts_are_right_beside_other_features_and_change_no_bit(
    with_mtp, base, eagle, witness, name, settings
):
    proposer = "eagle3" if name == "eagle3" else "mtp"
    folder, oracle = (base, eagle[1]) if name == "eagle3" else with_mtp(name)
    source = {"draft_model": eagle[0], **DRAFTS} if name == "eagle3" else MTP
    with LLM(folder, device="cpu", num_speculative_tokens=0, max_cache_size=2**22) as llm:
        expected = converse(llm)

    with LLM(folder, device="cpu", **{"max_tokens_per_batch": 64} | source | settings) as llm:
        assert converse(llm) == expected
        assert_some_accepted(llm, proposer)
    assert witness.worst_error(oracle, every=2) < 1e-3


def test_drafts_are_right_after_a_preemption(with_mtp, witness):
    folder, oracle = with_mtp("glm4_moe")
    prompts = [PROMPT[start : start + 14] for start in range(3)]
    params = SamplingParams(max_tokens=40, **HOT)
    with LLM(folder, device="cpu", **MTP) as llm:
        expected = replies(llm, prompts, params)
    witness.drafts.clear()
    witness.logits.clear()

    with LLM(folder, device="cpu", **MTP | {"max_cache_size": 140_000, "block_size": 16}) as llm:
        assert replies(llm, prompts, params) == expected
        assert llm.stats().preemptions > 0
    assert witness.worst_error(oracle, every=3) < 1e-3


def test_the_states_stay_on_an_asynchronous_device(install, base, eagle, witness):
    install("acme", ASYNCHRONOUS)
    draft, oracle = eagle
    params = [SamplingParams(max_tokens=length, **HOT) for length in (4, 12)]
    with LLM(base, device="acme", draft_model=draft, **DRAFTS) as llm:
        llm.generate([PROMPT[:9], PROMPT[20:25]], params)

    assert witness.worst_error(oracle) < 1e-3


@pytest.mark.parametrize("name", ["qwen3_5_moe_text", "eagle3"])
def test_ranks_share_a_head(with_mtp, base, eagle, witness, name):
    folder, oracle = (base, eagle[1]) if name == "eagle3" else with_mtp(name)
    source = {"draft_model": eagle[0], **DRAFTS} if name == "eagle3" else MTP
    with as_threads(folder, 2, device="reference", **source) as llm:
        llm.generate(PROMPT[:20], SHORT)

    assert witness.worst_error(oracle) < 1e-3


def test_a_head_is_quantized_with_the_model(base, eagle, witness):
    draft, oracle = eagle
    settings = {"device": "cpu", "quantization": "int8", "max_cache_size": 2**22}
    with LLM(base, num_speculative_tokens=0, **settings) as llm:
        expected = replies(llm, [PROMPT])

    with LLM(base, draft_model=draft, **settings | DRAFTS) as llm:
        assert replies(llm, [PROMPT]) == expected
    assert 1e-3 < witness.worst_error(oracle) < 0.3


@pytest.fixture(scope="module")
def well_predicted(tmp_path_factory):
    """A model of one layer whose MTP layer is that layer again, on the next token alone."""
    folder = write_checkpoint(tmp_path_factory.mktemp("predicted"), num_hidden_layers=1)
    with editing_tensors(folder) as tensors:
        table = tensors["model.embed_tokens.weight"]
        table /= table.square().mean(1, keepdim=True).sqrt()
        width = table.shape[1]
        parts = {
            name.removeprefix("model.layers.0."): tensor
            for name, tensor in tensors.items()
            if name.startswith("model.layers.0.")
        }
        parts["eh_proj.weight"] = torch.eye(width, 2 * width)
        parts["enorm.weight"] = parts["hnorm.weight"] = torch.ones(width)
        parts["shared_head.norm.weight"] = tensors["model.norm.weight"]
        tensors |= {f"model.layers.1.{name}": tensor.clone() for name, tensor in parts.items()}
    return folder


def test_a_good_head_is_mostly_accepted_in_the_engines_own_process(well_predicted):
    params = SamplingParams(temperature=0, max_tokens=60, ignore_eos=True)
    with LLM(well_predicted, device="cpu", num_speculative_tokens=0, max_cache_size=2**22) as llm:
        expected = replies(llm, [PROMPT], params)

    with LLM(well_predicted, device="cpu", engine_mode="process", **MTP) as llm:
        assert replies(llm, [PROMPT], params) == expected
        stats = llm.stats().device
    assert stats.accepted_tokens["mtp"] > 0.8 * stats.draft_tokens["mtp"]


def test_an_mtp_layer_sees_images(tmp_path, witness):
    write_vision_checkpoint(tmp_path, "qwen3_5")
    model = AutoModelForImageTextToText.from_pretrained(tmp_path, attn_implementation="eager")
    image = Image.effect_mandelbrot((96, 96), (-2, -1, 1, 1), 20).convert("RGB")
    image_inputs = AutoImageProcessor.from_pretrained(tmp_path)([image], return_tensors="pt")
    oracle = MtpWithImages(model, image_inputs)
    oracle.add_to(tmp_path)

    with LLM(tmp_path, device="reference", max_tokens_per_chunk_for_prefill=5, **MTP) as llm:
        llm.chat([{"role": "user", "content": [{"type": "image", "image": image}]}], PARAMS)
    assert witness.worst_error(oracle) < 1e-3


@pytest.mark.filterwarnings("ignore::UserWarning", "ignore::RuntimeWarning")
def test_a_head_drafts_for_a_request_with_an_adapter(well_predicted, tmp_path):
    train(base_model(well_predicted), tmp_path, 0, target_modules=["q_proj", "lm_head"])
    tokens = []
    for source in ({}, MTP):
        with LLM(well_predicted, device="reference", lora_modules={"a": tmp_path}, **source) as llm:
            [output] = llm.generate(PROMPT[:20], PARAMS, lora_request="a")
            tokens.append(output.outputs[0].token_ids)
            accepted = llm.stats().device.accepted_tokens["mtp"]

    assert tokens[1] == tokens[0]
    assert accepted


def test_dummy_weights_serve_both_kinds(base, eagle):
    for proposer, source in {"mtp": MTP, "eagle3": {"draft_model": eagle[0], **DRAFTS}}.items():
        with LLM(base, device="reference", load_format="dummy", **source) as llm:
            llm.generate([5, 6], PARAMS)
            assert llm.stats().device.draft_tokens[proposer]


def test_a_model_that_cannot_have_a_head_is_refused(tiny):
    with pytest.raises(ConfigError, match="has no multi-token prediction layer"):
        LLM(tiny, device="reference", **MTP)
    with pytest.raises(ConfigError, match="runs through Transformers"):
        LLM(tiny, device="reference", model_impl="transformers", **MTP)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"target_hidden_size": 64}, "hidden states of size 64, not 54"),
        ({LAYERS: [1, 2, 9]}, r"the layers \[1, 2, 9\], and there are 3"),
        ({"num_hidden_layers": 2}, "has 2 layers"),
        ({"model_type": "deepseek_v3"}, "a layer of the type 'deepseek_v3'"),
        ({"speculators_model_type": "dflash"}, "a speculator of the type 'dflash'"),
        ({"draft_vocab_size": 100}, "d2t of .* must have 100 entries"),
        ({"eagle_config": {LAYERS: "2,4,5"}}, "must be a list of integers"),
    ],
)
def test_a_draft_that_does_not_fit_is_refused(base, eagle, tmp_path, changes, message):
    draft = eagle[1].write(tmp_path)
    edit_json(draft / "config.json", **changes)
    with pytest.raises((CheckpointError, ConfigError), match=message):
        LLM(base, device="reference", draft_model=draft)
