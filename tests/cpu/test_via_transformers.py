"""Models that run through Transformers, on the CPU backend."""

import pytest
from structlog.testing import capture_logs

from support.checkpoints import PROSE, logprob_errors, write_checkpoint
from xllm import LLM, SamplingParams
from xllm.errors import ConfigError

SETTINGS = {"device": "cpu", "model_impl": "transformers", "max_cache_size": 2**24}
PROMPTS = [[5, 6, 7] * 15, [9], list(range(20, 60))]
PARAMS = SamplingParams(seed=1, max_tokens=12, logprobs=2, ignore_eos=True)


@pytest.mark.parametrize("model_type", ["llama", "qwen3", "granitemoe", "gpt2"])
def test_graphs_chunks_and_speculation_leave_the_bits_alone(tmp_path, model_type):
    write_checkpoint(tmp_path, model_type)
    plain = {"enable_graph": False, "max_seqs_per_batch": 1, "num_speculative_tokens": 0}
    with LLM(tmp_path, **SETTINGS, **plain) as llm:
        expected = [output.outputs for output in llm.generate(PROMPTS, PARAMS)]

    drafts = {"speculative_algorithm": "quantized", "enable_adaptive_speculation": False}
    with LLM(tmp_path, **SETTINGS, **drafts, max_tokens_per_batch=19) as llm:
        got = [output.outputs for output in llm.generate(PROMPTS, PARAMS)]
        stats = llm.stats().device
        assert llm.backend.batch_invariant

    assert got == expected
    assert stats.graph_replays
    assert stats.eager_steps.total() == 0


def test_graphs_and_batch_invariance_are_lost_if_torch_computes(tmp_path):
    write_checkpoint(tmp_path, "arcee")
    with pytest.raises(ConfigError, match=r"batch_invariant is set.*relu"):
        LLM(tmp_path, **SETTINGS, batch_invariant=True)

    with capture_logs() as logs:
        LLM(tmp_path, **SETTINGS).close()
    [entry] = [each for each in logs if "through Transformers" in each["event"]]
    assert {"graphs", "batch invariance"} <= set(entry["lost"])


@pytest.mark.real
def test_gpt2_matches_and_leaves_nothing_to_torch():
    name = "openai-community/gpt2"
    with capture_logs() as logs, LLM(name, device="cpu", max_cache_size=2**26) as llm:
        errors = logprob_errors(llm, name, PROSE[5000:5200], new_tokens=6)
        is_invariant = llm.backend.batch_invariant

    [entry] = [each for each in logs if "through Transformers" in each["event"]]
    assert max(errors) < 0.03
    assert entry["left_to_torch"] == []
    assert is_invariant
