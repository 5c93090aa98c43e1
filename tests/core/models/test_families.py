"""Each architecture against Transformers in fp32, on random weights of awkward sizes."""

import pytest

from support.checkpoints import PROSE, logprob_errors, write_checkpoint
from xllm import LLM

LONG = {"factor": 4.0, "original_max_position_embeddings": 256, "rope_theta": 1e4}
FAMILIES = {
    "llama": {},
    "llama with biases, tied": {"attention_bias": True, "mlp_bias": True, "tie_word_embeddings": True},
    "llama with gelu": {"hidden_act": "gelu", "num_key_value_heads": 6},
    "llama with linear RoPE": {"rope_parameters": {"rope_type": "linear", "factor": 2.0, "rope_theta": 1e4}},
    "llama with YaRN": {"rope_parameters": {"rope_type": "yarn", **LONG}},
    "llama with llama3 RoPE": {
        "rope_parameters": {"rope_type": "llama3", "low_freq_factor": 1.0, "high_freq_factor": 4.0, **LONG}
    },
}


@pytest.mark.parametrize("device", ["reference", "cpu"])
@pytest.mark.parametrize("family", FAMILIES)
def test_logprobs_match(tmp_path, family, device):
    write_checkpoint(tmp_path, family.split()[0], **FAMILIES[family])
    with LLM(tmp_path, device=device, max_tokens_per_batch=100) as llm:
        assert max(logprob_errors(llm, tmp_path, PROSE[:700])) < 1e-4
