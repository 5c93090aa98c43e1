"""The checks that every accelerator gets: on its hardware if that is there, or on a stand-in."""

import pytest
import torch

from support import plugins
from support.checkpoints import PROSE, REAL, chosen, logprob_errors, write_checkpoint
from support.encoders import judged, write_encoder
from support.families import FAMILIES
from xllm import LLM, SamplingParams, conformance
from xllm.backend.discovery import discover

TOLERANCE = {"float32": 1e-3, "float16": 0.02, "bfloat16": 0.1}
ALWAYS_ON_THE_REFERENCE = (
    "head_linear",
    "collectives",
    "mrope",
    "select_rows",
    "soft_cap",
    "clamped_swiglu",
    "expert_affine",
    "lora",
    "query_temperature",
    "gate",
    "scan",
    "short_conv",
    "scale_columns",
    "packed_attention",
    "layer_norm",
    "plain_activation",
    "clamp",
)

for_each_family = pytest.mark.parametrize("family", ["gemma3_text", "qwen3_moe"])


def on_hardware(name):
    """Hardware that is there but unusable counts too, so that the tests fail and say why."""
    [found] = [plugin.detection for plugin in discover() if plugin.name == name]
    return found.available or found.hardware_present


def device_fixture(name):
    """A fixture with the name to pass as `device`.

    The stand-in is the plugin `<name>_standin`, a module beside the tests.
    """

    @pytest.fixture(scope="session")
    def device(tmp_path_factory, request):
        if on_hardware(name):
            yield name
            return
        with pytest.MonkeyPatch.context() as patch:
            folder = tmp_path_factory.mktemp("standin")
            plugins.register(folder, "standin", f"{name}_standin")
            patch.syspath_prepend(folder)
            patch.syspath_prepend(request.config.rootpath / "tests" / name)
            yield "standin"

    return device


def assert_conforms(device, name, dtype, fallen_back=(), served=()):
    on_the_reference = {*ALWAYS_ON_THE_REFERENCE, *fallen_back} - set(served)
    expected = "fallen back" if name in on_the_reference else "passed"
    result = conformance.check(device, name, dtype=dtype)
    assert result.status == expected, result.detail


def assert_matches_transformers(device, folder, family, dtype, **settings):
    model = write_checkpoint(folder, family, **FAMILIES[family] | {"head_dim": 32})
    settings |= {"max_tokens_per_batch": 32, "max_cache_size": 2**23}
    with LLM(model, device=device, dtype=dtype, **settings) as llm:
        assert max(logprob_errors(llm, model, PROSE[:100], new_tokens=6)) < TOLERANCE[dtype]
        assert llm.stats().device.graph_replays >= 5
        assert not llm.backend.failed_checks


def assert_classifies(device, folder, **settings):
    """Returns the device's counters."""
    model = write_encoder(folder, "modernbert", labels=2, hidden_size=64, num_attention_heads=2)
    texts = [PROSE[:30], "a", PROSE[40:60]]
    with LLM(folder, device=device, dtype="float32", max_tokens_per_batch=32, **settings) as llm:
        for text, scores in zip(texts, llm.classify(texts), strict=True):
            expected = judged(model, text).softmax(0).tolist()
            assert list(scores.values()) == pytest.approx(expected, abs=TOLERANCE["float32"])
        return llm.stats().device


def assert_speculates(device, folder, dtype, **settings):
    """The int8 draft shares the model's cache. A fault there shows in logprobs or acceptance."""
    model = write_checkpoint(folder, head_dim=32, num_hidden_layers=1)
    settings |= {
        "speculative_algorithm": "quantized",
        "num_speculative_tokens": 2,
        "enable_adaptive_speculation": False,
    }
    with LLM(model, device=device, dtype=dtype, max_cache_size=2**23, **settings) as llm:
        assert max(logprob_errors(llm, model, PROSE[:20], new_tokens=7)) < TOLERANCE[dtype]
        assert llm.stats().device.accepted_tokens["quantized"] >= 3
        assert not llm.backend.failed_checks


def assert_real_greedy_text(device, dtype, **settings):
    prompts = ["The capital of France is", PROSE[:700]]
    greedy = SamplingParams(temperature=0, max_tokens=12, logprobs=0)
    with LLM(REAL, device=device, dtype=dtype, max_cache_size=2**27, **settings) as llm:
        outputs = llm.generate(prompts, greedy)
        stats = llm.stats().device

    assert stats.graph_replays >= 11
    assert not stats.eager_steps["capture_failed"]
    assert outputs[0].outputs[0].text.startswith(" Paris")
    with LLM(REAL, device="reference") as reference:
        for output in outputs:
            _assert_the_reference_agrees(reference, output, TOLERANCE[dtype])


def _assert_the_reference_agrees(reference, output, tolerance):
    """Each token is the reference's own choice, or within the tolerance of it."""
    [reply] = output.outputs
    scoring = SamplingParams(max_tokens=0, prompt_logprobs=1)
    [scored] = reference.generate(output.prompt_token_ids + reply.token_ids, scoring)
    entries = scored.prompt_logprobs[-len(reply.token_ids) :]

    expected = chosen(reply.token_ids, entries)
    best = [max(each.logprob for each in entry.values()) for entry in entries]
    assert expected == pytest.approx(best, abs=2 * tolerance)

    errors = torch.tensor(chosen(reply.token_ids, reply.logprobs)) - torch.tensor(expected)
    assert errors.abs().mean() < tolerance
