import sys

import pytest

from xllm import LLM, SamplingParams
from xllm.errors import ConfigError, GenerationError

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
GREEDY = SamplingParams(temperature=0, max_tokens=4, ignore_eos=True)


def text(llm, *lengths):
    return [
        output.outputs[0].text
        for output in llm.generate([list(range(9, 9 + n)) for n in lengths], GREEDY)
    ]


def eager(llm):
    return dict(+llm.stats().device.eager_steps)


def test_steps_that_cannot_replay_run_eagerly_with_the_same_result_and_are_counted(
    install, tiny, llm
):
    install("acme", GRAPHS)
    with LLM(tiny, device="acme", max_tokens_for_graph_mode=40, enable_prefix_cache=False) as acme:
        for length in (5, 20, 21, 36, 41):
            assert text(acme, length) == text(llm, length)
        assert eager(acme) == {"capture_failed": 2, "no_bucket": 1, "too_many_tokens": 1}
        assert acme.stats().device.graph_captures == 1
        assert acme.stats().device.graph_replays == 1 + 4 + 4 * 3
    assert sys.modules["plugin_acme"].captures == [8, 32]


def test_padding_never_keeps_the_slot_of_an_earlier_step(install, tiny):
    install("acme", GRAPHS)
    with LLM(tiny, device="acme") as acme:
        text(acme, 3, 4, 1)
    plugin = sys.modules["plugin_acme"]
    assert len(plugin.buffers) == 1
    assert {layout.tokens for layout in plugin.layouts} == {1, 8, 3}
    for layout in plugin.layouts:
        assert (layout.slots >= 16).tolist() == [True] * layout.tokens + [False] * (
            8 - layout.tokens
        )


def test_graphs_can_be_turned_off_and_a_limit_of_zero_is_none(install, tiny, llm):
    install("acme", GRAPHS)
    for setting, reasons in [
        ({"enable_graph": False}, {"disabled"}),
        ({"max_tokens_for_graph_mode": 0}, set()),
    ]:
        with LLM(tiny, device="acme", **setting) as acme:
            text(acme, 5)
            assert eager(acme).keys() == reasons
    assert eager(llm).keys() == {"unsupported"}


def test_waits_are_timed_and_a_device_error_ends_the_engine(order, tiny):
    with LLM(tiny, device="puppet") as llm:
        order("slow")
        text(llm, 3)
        assert llm.stats().device.stream_wait_seconds >= 4 * 0.02
        order("fail")
        for _ in range(2):
            with pytest.raises(GenerationError, match="ECC"):
                text(llm, 3)
        assert llm.stats().device.stream_errors == 1


@pytest.mark.parametrize(("free", "pages"), [("None", 4 * 64), ("2_000_000", None), ("300_000", 0)])
def test_the_cache_is_sized_from_the_memory_hook(install, tiny, free, pages):
    install("acme", f"@hookimpl\ndef xllm_memory_info(): return MemoryInfo({free}, None)")
    if pages == 0:
        with pytest.raises(ConfigError, match="too little memory"):
            LLM(tiny, device="acme")
        return
    with LLM(tiny, device="acme", max_memory_utilization=0.5) as acme:
        weights = 4 * (acme.model_size.body + 2 * acme.model_size.head)
        page = 2 * 2 * 16 * 2 * 20 * 4
        assert acme.stats().total_pages == (pages or (1_000_000 - weights) // page - 1)
