"""Sharded models against Transformers in fp32. No size here divides evenly."""

import pytest

from support.checkpoints import PROSE, logprob_errors, write_checkpoint
from support.families import FAMILIES
from support.quantized import SIZES, quantize_checkpoint
from support.ranks import as_threads
from support.vision import write_vision_checkpoint
from xllm import LLM, SamplingParams
from xllm.distributed.pinning import cores_of
from xllm.errors import ConfigError


@pytest.mark.parametrize(
    ("family", "ranks", "ep_size", "device"),
    [
        ("llama with biases, tied", 3, 1, "cpu"),
        ("phi3", 3, 1, "reference"),
        ("granitemoe", 4, 2, "cpu"),
        ("mixtral", 2, 2, "reference"),
        ("qwen3_moe", 2, 1, "cpu"),
        ("deepseek_v3", 2, 2, "cpu"),
        ("glm_moe_dsa", 2, 1, "cpu"),
        ("gemma3_text", 2, 1, "cpu"),
        ("minimax_m2", 3, 1, "cpu"),
        ("gpt_oss", 4, 2, "cpu"),
        ("gemma4_text", 2, 1, "cpu"),
        ("gemma4_text with experts, and keys as values", 2, 2, "cpu"),
        ("llama4_text", 2, 2, "cpu"),
    ],
)
def test_logprobs_match(tmp_path, family, ranks, ep_size, device):
    write_checkpoint(tmp_path, family.split()[0], **FAMILIES[family])
    with as_threads(
        tmp_path, ranks, ep_size=ep_size, device=device, max_tokens_per_batch=40
    ) as llm:
        assert max(logprob_errors(llm, tmp_path, PROSE[:200], new_tokens=5)) < 1e-4
        assert device != "cpu" or llm.stats().device.eager_steps.total() == 0


@pytest.mark.parametrize("scheme", ["awq", "gptq reordered", "W8A8"])
def test_quantized_checkpoints_match(tmp_path, scheme):
    plain = write_checkpoint(tmp_path / "plain", **SIZES)
    with as_threads(
        quantize_checkpoint(plain, tmp_path / "quantized", scheme), 2, device="cpu"
    ) as llm:
        assert max(logprob_errors(llm, plain, PROSE[:100], new_tokens=3)) < 1e-3


def test_speculation_grammars_and_overlap_change_no_bit(tiny):
    prompts = [PROSE[:200], PROSE[:30], "a"]
    params = SamplingParams(
        seed=0, max_tokens=20, logprobs=1, regex="[a-z ]{30}", repetition_penalty=1.2
    )
    with as_threads(
        tiny, 3, device="cpu", num_speculative_tokens=0, max_seqs_per_batch=1, enable_graph=False
    ) as llm:
        expected = [output.outputs for output in llm.generate(prompts, params)]
    speculation = {"speculative_algorithm": "quantized", "enable_adaptive_speculation": False}
    with as_threads(tiny, 3, device="cpu", enable_schedule_overlap=True, **speculation) as llm:
        assert [output.outputs for output in llm.generate(prompts, params)] == expected
        assert llm.stats().device.accepted_tokens["quantized"]


GRAPHS_ON_RANK_0 = """
import threading

@hookimpl
def xllm_attention(target, spec):
    attention = ReferenceHooks().xllm_attention(target, spec)
    attention.capturable = threading.current_thread() is threading.main_thread()
    return attention

@hookimpl
def xllm_graphs():
    return "never used"
"""


def test_no_rank_captures_graphs_unless_all_can(install, tiny):
    install("acme", GRAPHS_ON_RANK_0)
    with as_threads(tiny, 2, device="acme") as llm:
        assert llm.stats().device.eager_steps["unsupported"] == 1


def test_images_reach_every_rank(tmp_path):
    from PIL import Image

    model = write_vision_checkpoint(tmp_path, "qwen3_vl")
    image = Image.radial_gradient("L").resize((90, 60))
    chat = [
        {
            "role": "user",
            "content": [{"type": "image", "image": image}, {"type": "text", "text": "What?"}],
        }
    ]
    params = SamplingParams(seed=0, max_tokens=6, logprobs=0, ignore_eos=True)
    with as_threads(model, 2, device="cpu") as llm:
        got = llm.chat(chat, params)[0].outputs[0]
    expected = LLM(model, device="cpu").chat(chat, params)[0].outputs[0]
    assert got.token_ids == expected.token_ids
    assert got.cumulative_logprob == pytest.approx(expected.cumulative_logprob, abs=1e-3)


@pytest.mark.parametrize(
    ("settings", "complaint"),
    [
        ({"tp_size": 3, "ep_size": 2}, "does not divide"),
        ({"nnodes": 2, "node_rank": 2}, "node_rank"),
        ({"nnodes": 2, "master_node_addr": "somewhere"}, "HOST:PORT"),
    ],
)
def test_a_layout_that_cannot_be_is_refused(tiny, settings, complaint):
    with pytest.raises(ConfigError, match=complaint):
        LLM(tiny, device="cpu", **settings)


@pytest.mark.parametrize(
    ("ranks", "expected"),
    [
        (2, [{0, 1, 4, 5}, {2, 3, 6, 7}]),
        (3, [{0, 1, 4, 5}, {2, 6}, {3, 7}]),
        (5, [{0, 4}, {1, 5}, {2, 6}, {2, 6}, {3, 7}]),
    ],
)
def test_ranks_get_whole_cores_within_one_numa_node(tmp_path, ranks, expected):
    for cpu in range(8):
        folder = tmp_path / f"sys/devices/system/cpu/cpu{cpu}"
        (folder / f"node{cpu % 4 // 2}").mkdir(parents=True)
        (folder / "topology").mkdir()
        (folder / "topology/thread_siblings_list").write_text(f"{cpu % 4},{cpu % 4 + 4}")
    assert [cores_of(rank, ranks, set(range(8)), tmp_path) for rank in range(ranks)] == expected
