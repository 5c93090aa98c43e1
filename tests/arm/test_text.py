"""Real text on aarch64."""

import platform

import pytest

from support.checkpoints import REAL
from xllm import LLM, SamplingParams

pytestmark = pytest.mark.skipif(platform.machine() != "aarch64", reason="`nox -s arm` emulates one")


@pytest.mark.real
def test_a_real_model_knows_the_capital_of_france():
    options = {"max_cache_size": 2**24, "max_model_len": 64, "speculative_algorithm": "lookup"}
    params = SamplingParams(temperature=0, max_tokens=2)
    with LLM(REAL, device="cpu", plugin_options={"cpu": {"threads": 2}}, **options) as llm:
        [result] = llm.generate("The capital of France is", params)

    assert result.outputs[0].text == " Paris."
