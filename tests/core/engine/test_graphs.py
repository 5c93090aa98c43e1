"""The graph runner, over a backend whose graphs only pretend."""

import sys

import pytest
from PIL import Image

from support.vision import write_vision_checkpoint
from xllm import LLM, SamplingParams
from xllm.backend import MemoryInfo
from xllm.backend.active import Backend
from xllm.backend.discovery import discover, select
from xllm.config import EngineConfig, dtype_name
from xllm.errors import ConfigError, GenerationError
from xllm.worker.memory import count_pages, pages_after_profile, with_memory_defaults

# Replays by running the step again, and notes what it is given.
GRAPHS = """
layouts, buffers, captures = [], set(), []

class Graphs:
    def bucket(self, layout):
        return Bucket(8) if layout.tokens <= 8 else Bucket(32) if layout.tokens <= 32 else None

    def capture(self, step, inputs, bucket):
        captures.append(bucket.tokens)
        if bucket.tokens == 32:
            raise RuntimeError("out of streams")

        def replay(inputs):
            buffers.add((inputs.tokens.data_ptr(), inputs.positions.data_ptr(), len(inputs.tokens)))
            return step(inputs)

        return replay

@hookimpl
def xllm_graphs():
    return Graphs()

@hookimpl
def xllm_attention(target, spec):
    attention = ReferenceHooks().xllm_attention(target, spec)
    plan = attention.plan
    attention.plan = lambda layout, bucket: layouts.append(layout) or plan(layout, bucket)
    return attention
"""
GRAPHS_FOR_ANY_STEP = """
features = []

class Graphs:
    def bucket(self, layout):
        return Bucket(layout.tokens)

    def capture(self, step, inputs, bucket):
        if inputs.named:
            features.append(inputs.named["image_features"])
        return step

@hookimpl
def xllm_graphs():
    return Graphs()

@hookimpl
def xllm_attention(target, spec):
    return ReferenceHooks().xllm_attention(target, spec)

"""
GREEDY = SamplingParams(temperature=0, max_tokens=4, ignore_eos=True)


def texts(llm, *lengths):
    """The replies to prompts of these lengths."""
    prompts = [list(range(9, 9 + length)) for length in lengths]
    return [output.outputs[0].text for output in llm.generate(prompts, GREEDY)]


def about_images(count):
    parts = [{"type": "image", "image": Image.new("RGB", (90, 60), (count, 0, 0))}] * count
    return [{"role": "user", "content": parts}]


def eager_steps(llm):
    return {reason: count for reason, count in llm.stats().device.eager_steps.items() if count}


def test_steps_that_cannot_replay_run_eagerly_with_the_same_result_and_are_counted(
    install, tiny, llm
):
    install("acme", GRAPHS)
    with LLM(tiny, device="acme", max_tokens_for_graph_mode=40, enable_prefix_cache=False) as acme:
        for length in (5, 20, 21, 36, 41):
            assert texts(acme, length) == texts(llm, length)

        assert eager_steps(acme) == {"capture_failed": 2, "no_bucket": 1, "too_many_tokens": 1}
        assert acme.stats().device.graph_captures == 1
        # The warm-up, the shortest prompt with its reply, and the other replies.
        assert acme.stats().device.graph_replays == 1 + 4 + 4 * 3
    assert sys.modules["plugin_acme"].captures == [8, 32]


def test_padding_never_keeps_the_slot_of_an_earlier_step(install, tiny):
    install("acme", GRAPHS)
    with LLM(tiny, device="acme") as acme:
        texts(acme, 3, 4, 1)

    plugin = sys.modules["plugin_acme"]
    assert len(plugin.buffers) == 1
    assert {layout.tokens for layout in plugin.layouts} == {1, 8, 3}
    for layout in plugin.layouts:
        in_scratch_page = layout.slots < 16
        assert len(in_scratch_page) == 8
        assert not in_scratch_page[: layout.tokens].any()
        assert in_scratch_page[layout.tokens :].all()


@pytest.mark.parametrize(
    ("setting", "reasons"),
    [({"enable_graph": False}, {"disabled"}), ({"max_tokens_for_graph_mode": 0}, set())],
)
def test_graphs_can_be_turned_off_and_a_limit_of_zero_is_none(install, tiny, setting, reasons):
    install("acme", GRAPHS)
    with LLM(tiny, device="acme", **setting) as acme:
        texts(acme, 5)
        assert eager_steps(acme).keys() == reasons


def test_a_backend_without_graphs_runs_eagerly(llm):
    assert eager_steps(llm).keys() == {"unsupported"}


@pytest.mark.parametrize("declared", [False, True])
def test_images_go_only_to_graphs_that_take_named_inputs_and_in_one_buffer(
    install, tmp_path, declared
):
    install("acme", GRAPHS_FOR_ANY_STEP + f"Graphs.takes_named_inputs = {declared}")
    model = write_vision_checkpoint(tmp_path, "qwen3_vl")
    with LLM(model, device="acme", max_cache_size=2**22) as acme:
        acme.chat(about_images(1), GREEDY)
        acme.chat(about_images(3), GREEDY)
        assert eager_steps(acme) == ({} if declared else {"images": 2})

    captured = sys.modules["plugin_acme"].features
    assert len({len(features) for features in captured}) == (2 if declared else 0)
    assert len({features.data_ptr() for features in captured}) == (1 if declared else 0)


def test_waits_are_timed_and_a_device_error_ends_the_engine(order, tiny):
    with LLM(tiny, device="puppet") as llm:
        order("slow")
        texts(llm, 3)
        assert llm.stats().device.stream_wait_seconds >= 4 * 0.02

        order("fail")
        for _ in range(2):
            with pytest.raises(GenerationError, match="ECC"):
                texts(llm, 3)
        assert llm.stats().device.stream_errors == 1


def test_past_the_backends_count_new_buckets_run_eagerly(install, tiny, llm):
    install("acme", GRAPHS_FOR_ANY_STEP + "Graphs.max_graphs = 2")
    with LLM(tiny, device="acme", enable_prefix_cache=False) as acme:
        for length in (5, 6, 5):
            assert texts(acme, length) == texts(llm, length)

        assert acme.stats().device.graph_captures == 2
        assert eager_steps(acme) == {"over_budget": 1}


def test_past_their_memory_no_more_graphs_are_captured(install, tiny):
    install("acme", GRAPHS_FOR_ANY_STEP + "Graphs.held_bytes = 1000")
    with LLM(tiny, device="acme", max_graph_memory=1000) as acme:
        texts(acme, 5)
        assert acme.stats().device.graph_captures == 1
        assert eager_steps(acme) == {"over_budget": 1}


def with_free_memory(size):
    return f"@hookimpl\ndef xllm_memory_info(): return MemoryInfo({size}, None)"


def test_the_cache_takes_the_free_memory_that_the_weights_leave(install, tiny):
    install("acme", with_free_memory(2_000_000))
    with LLM(tiny, device="acme", max_memory_utilization=0.5) as acme:
        weight_bytes = 4 * (acme.model_size.body + 2 * acme.model_size.head)
        page_bytes = 2 * 2 * 16 * 2 * 20 * 4  # layers, K and V, tokens, heads, head size, float32
        assert acme.stats().total_pages == (1_000_000 - weight_bytes) // page_bytes - 1


def test_the_cache_holds_four_contexts_if_free_memory_is_unknown(install, tiny):
    install("acme", with_free_memory(None))
    with LLM(tiny, device="acme") as acme:
        assert acme.stats().total_pages == 4 * 64


def test_a_model_that_leaves_no_memory_for_a_cache_is_refused(install, tiny):
    install("acme", with_free_memory(300_000))
    with pytest.raises(ConfigError, match="too little memory"):
        LLM(tiny, device="acme")


# It has 8 MB free, and 3 MB at the peak of a step.
PROFILED = """
rows = []

@hookimpl
def xllm_memory_info():
    return MemoryInfo(8_000_000, 8_000_000)

@hookimpl
def xllm_free_at_peak(work):
    rows.clear()
    work()
    return 3_000_000

@hookimpl
def xllm_rope(target, spec, table):
    rope = spec.reference(target, table)
    return lambda q, k, positions: rows.append(len(q)) or rope(q, k, positions)
"""
PAGE_BYTES = 2 * 2 * 16 * 2 * 20 * 4


def test_the_cache_takes_what_the_largest_step_and_the_reserve_leave(install, tiny, llm):
    install("acme", PROFILED)
    with LLM(tiny, device="acme", memory_reserve=1_000_000, max_tokens_per_batch=1500) as acme:
        assert sys.modules["plugin_acme"].rows[0] == 1500
        assert acme.stats().total_pages == 2_000_000 // PAGE_BYTES
        assert texts(acme, 20) == texts(llm, 20)


def test_a_share_of_memory_bounds_a_profiled_cache_too(install, tiny):
    install("acme", PROFILED)
    settings = {"memory_reserve": 0, "max_memory_utilization": 0.25, "max_tokens_per_batch": 64}
    with LLM(tiny, device="acme", **settings) as acme:
        weight_bytes = 4 * (acme.model_size.body + 2 * acme.model_size.head)
        assert acme.stats().total_pages == (2_000_000 - weight_bytes) // PAGE_BYTES - 1


def test_a_step_that_leaves_only_the_reserve_is_refused(install, tiny):
    install("acme", PROFILED)
    with pytest.raises(ConfigError, match=r"the weights and a step leave 2\.9 MiB"):
        LLM(tiny, device="acme", memory_reserve=3_000_000, max_tokens_per_batch=64)


def test_a_70b_model_in_fp8_fits_an_h100_by_default():
    memory = MemoryInfo(free=80_500 * 2**20, total=81_000 * 2**20)
    weight_bytes = 68_452 * 10**6 + 2 * 2 * 128_256 * 8192  # codes, and two tables in bfloat16
    page_bytes = 80 * 2 * 16 * 8 * 128 * 2
    free_at_peak = memory.free - weight_bytes - 3 * 2**30
    config = EngineConfig(model="", block_size=16, max_model_len=131_072)

    config = with_memory_defaults(config, memory, profiles=True, has_vision=False)

    assert count_pages(config, memory, 1, page_bytes, weight_bytes) > 1024
    assert pages_after_profile(config, free_at_peak, 1, page_bytes, with_graphs=True) > 1024


@pytest.mark.parametrize(
    ("on_host", "stored", "expected"),
    [(False, "float32", "bfloat16"), (False, "float16", "float16"), (True, "float32", "float32")],
)
def test_only_the_host_keeps_a_float32_checkpoint_wide(install, on_host, stored, expected):
    install("acme", capabilities=f"on_host={on_host}, dtypes=('bfloat16', 'float16', 'float32')")
    backend = Backend(*select(discover(), "acme"), checkpoint_dtype=stored)
    assert dtype_name(backend.target.dtype) == expected
