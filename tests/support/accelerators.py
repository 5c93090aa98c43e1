"""What every accelerator's tests share. They use the hardware if it is there, and a stand-in otherwise."""

import pytest
import torch

from support import plugins
from support.checkpoints import PROSE, REAL, chosen, logprob_errors, write_checkpoint
from support.families import FAMILIES
from xllm import LLM, SamplingParams, conformance
from xllm.backend.discovery import discover

TOLERANCE = {"float32": 1e-3, "float16": 0.02, "bfloat16": 0.1}


def on_hardware(name):
    """Hardware that is there but unusable counts too, so that the tests fail and say why."""
    [found] = [plugin.detection for plugin in discover() if plugin.name == name]
    return found.available or found.hardware_present


def device_fixture(name):
    """Gives the name to pass as `device`. The stand-in is the plugin `<name>_standin`, a module beside the tests."""

    @pytest.fixture(scope="session")
    def device(tmp_path_factory, request):
        if on_hardware(name):
            yield name
            return
        with pytest.MonkeyPatch.context() as patch:
            plugins.register(
                folder := tmp_path_factory.mktemp("standin"), "standin", f"{name}_standin"
            )
            patch.syspath_prepend(folder)
            patch.syspath_prepend(request.config.rootpath / "tests" / name)
            patch.setattr(torch.Tensor, "pin_memory", torch.Tensor.clone)
            yield "standin"

    return device


def assert_conforms(device, name, dtype, fallen_back=()):
    everywhere = "router", "head_linear", "collectives", "mrope", "select_rows", "soft_cap"
    fallen_back = *everywhere, *fallen_back
    result = conformance.check(device, name, dtype=dtype)
    assert result.status == ("fallen back" if name in fallen_back else "passed"), result.detail


models = pytest.mark.parametrize("family", ["gemma3_text", "qwen3_moe"])


def assert_matches_transformers(device, folder, family, dtype, **settings):
    model = write_checkpoint(folder, family, **FAMILIES[family], head_dim=32)
    with LLM(
        model, device=device, dtype=dtype, max_tokens_per_batch=32, max_cache_size=2**23, **settings
    ) as llm:
        assert max(logprob_errors(llm, model, PROSE[:100], new_tokens=6)) < TOLERANCE[dtype]
        assert llm.stats().device.graph_replays >= 5


def assert_speculates(device, model, dtype):
    """The model's int8 copy shares its cache, so were that handled wrongly, logprobs or acceptance would show it."""
    settings = {
        "speculative_algorithm": "quantized",
        "num_speculative_tokens": 2,
        "enable_adaptive_speculation": False,
    }
    with LLM(model, device=device, dtype=dtype, max_cache_size=2**23, **settings) as llm:
        assert max(logprob_errors(llm, model, PROSE[:20], new_tokens=7)) < TOLERANCE[dtype]
        assert llm.stats().device.accepted_tokens["quantized"] >= 3


def assert_real_greedy_text(device, dtype, **settings):
    """Each token is the reference's own choice, or within the dtype's tolerance of it."""
    prompts, params = (
        ["The capital of France is", PROSE[:700]],
        SamplingParams(temperature=0, max_tokens=12, logprobs=0),
    )
    with LLM(REAL, device=device, dtype=dtype, max_cache_size=2**27, **settings) as llm:
        outputs, stats = llm.generate(prompts, params), llm.stats().device
    assert stats.graph_replays >= 11
    assert not stats.eager_steps["capture_failed"]
    assert outputs[0].outputs[0].text.startswith(" Paris")
    with LLM(REAL, device="reference") as reference:
        for output in outputs:
            tokens = output.outputs[0].token_ids
            scoring = SamplingParams(max_tokens=0, prompt_logprobs=1)
            entries = reference.generate(output.prompt_token_ids + tokens, scoring)[
                0
            ].prompt_logprobs[-len(tokens) :]
            best = [max(each.logprob for each in entry.values()) for entry in entries]
            assert chosen(tokens, entries) == pytest.approx(best, abs=2 * TOLERANCE[dtype])
            errors = torch.tensor(chosen(tokens, output.outputs[0].logprobs)) - torch.tensor(
                chosen(tokens, entries)
            )
            assert errors.abs().mean() < TOLERANCE[dtype]
