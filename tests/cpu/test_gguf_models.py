"""A GGUF model of mixed types on the CPU backend, with the engine's other features."""

from functools import partial
from types import SimpleNamespace

import pytest

from support.adapters import base_model, merged_by_peft, train
from support.checkpoints import PROSE, logprob_errors
from support.gguf_files import like_q4_k_m, write_pair
from xllm import LLM, SamplingParams

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

PROMPT = PROSE[:100] * 2
PARAMS = SamplingParams(temperature=0, max_tokens=24, logprobs=0, ignore_eos=True)


@pytest.fixture(scope="module")
def pair(tmp_path_factory):
    return write_pair(tmp_path_factory.mktemp("gguf"), like_q4_k_m, tie_word_embeddings=True)


def load(path, **settings):
    return LLM(path, device="cpu", max_cache_size=2**23, **settings)


def test_graphs_drafts_and_a_crowd_leave_the_bits_alone(pair):
    source, path = pair
    with load(path, enable_graph=False, num_speculative_tokens=0) as plain:
        [expected] = plain.generate(PROMPT, PARAMS)
    with load(path, draft_model=str(path), enable_adaptive_speculation=False) as llm:
        [got, _] = llm.generate([PROMPT, PROSE[:300]], PARAMS)

        assert got.outputs == expected.outputs
        assert max(logprob_errors(llm, source, PROMPT)) < 0.05
        assert not llm.stats().device.eager_steps["capture_failed"]


def test_two_ranks_with_a_lora_adapter_match_peft(pair, tmp_path):
    source, path = pair
    train(base_model(source), tmp_path)
    with load(path, dtype="float32", tp_size=2, lora_modules={"a": tmp_path}) as llm:
        adapted = SimpleNamespace(generate=partial(llm.generate, lora_request="a"))

        assert max(logprob_errors(llm, source, PROMPT)) < 1e-3
        assert max(logprob_errors(adapted, merged_by_peft(source, tmp_path), PROMPT)) < 1e-3
