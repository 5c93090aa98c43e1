"""The attention kernel: its bits however work is cut, and its accuracy on hard inputs."""

from contextlib import nullcontext
from itertools import pairwise
from unittest.mock import patch

import numpy as np
import pytest
import torch
from attrs import evolve

from support.checkpoints import PROSE, logprob_errors
from xllm import LLM, SamplingParams
from xllm.backend import AttentionSpec, Target, ceil_div
from xllm.engine.cache.tables import batch_layout
from xllm.errors import ConfigError
from xllm.models.decoder import Decoder
from xllm_cpu.kernels.attention import PagedAttention
from xllm_cpu.kernels.attention.plan import PARTIALS, WHOLE
from xllm_cpu.launcher import Launcher

PAGE = 32
SPEC = AttentionSpec(
    heads=4,
    kv_heads=2,
    head_size=64,
    scale=0.125,
    page_size=PAGE,
    max_context=8192,
    windows=(None,),
)
VARIANTS = {
    "plain": {},
    "window": {"windows": (300,)},
    "chunks": {"windows": (400,), "chunked": True},
    "sinks and a cap": {"sinks": True, "soft_cap": 5.0},
    "latent": {"kv_heads": 1, "latent_size": 40},
    "int8": {"cache_dtype": "int8"},
}


@pytest.fixture(scope="module")
def launchers():
    """By their number of threads."""
    made = {threads: Launcher(threads) for threads in (1, 3)}
    yield made
    for launcher in made.values():
        launcher.close()


def random_inputs(spec, tokens):
    generator = torch.Generator().manual_seed(0)
    head_counts = spec.heads, spec.kv_heads, spec.kv_heads
    return [torch.randn(tokens, n * spec.head_size, generator=generator) for n in head_counts]


def layout_of(start, end):
    pages = np.arange(1, 1 + ceil_div(end, PAGE), dtype=np.int32)
    return batch_layout([0, end - start], [end], [0, len(pages)], pages, PAGE)


def attend(op, inputs, cuts=(), sinks=(), stale=None):
    """One sequence's outputs, in steps that end at `cuts`."""
    tokens = len(inputs[0])
    [cache] = op.allocate(ceil_div(tokens, PAGE) + 1)
    if stale is not None:
        cache.view(torch.uint8).fill_(stale)

    outputs = []
    for start, end in pairwise([0, *cuts, tokens]):
        plan = op.plan(layout_of(start, end), None)
        outputs.append(op.attend(0, *(x[start:end] for x in inputs), cache, plan, *sinks)[0])
    return torch.cat(outputs)


def relative_error(launcher, inputs, spec=SPEC, units=1):
    """Of the last rows against float32, after calibrating on the first. `units` divides outputs."""
    op = PagedAttention(launcher, spec, torch.bfloat16)
    with op.calibration() if op.needs_calibration else nullcontext():
        attend(op, [x[:16] for x in inputs])

    host = torch.device("cpu")
    target = Target(index=0, device=host, dtype=torch.float32, activation_dtype=torch.float32)
    exact = evolve(spec, cache_dtype=None).reference(target)
    got, expected = (attend(each, inputs)[-64:] / units for each in (op, exact))
    return float((got - expected).norm() / expected.norm())


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
@pytest.mark.parametrize("variant", VARIANTS)
def test_steps_threads_and_stale_memory_change_no_bit(launchers, variant, dtype):
    spec = evolve(SPEC, **VARIANTS[variant])
    inputs = random_inputs(spec, 1100)
    sinks = [torch.linspace(-1, 4, spec.heads)] if spec.sinks else []
    whole = attend(PagedAttention(launchers[1], spec, dtype), inputs, sinks=sinks)

    op = PagedAttention(launchers[3], spec, dtype)
    cuts = [1, 7, 255, 256, 257, 799, 800, 801, 1024, 1025, 1030, 1099]

    assert attend(op, inputs, cuts, sinks, stale=0xFF).equal(whole)  # 0xFF makes NaNs
    assert op.plan(layout_of(1099, 1100), None).rows[0, PARTIALS] != WHOLE


@pytest.mark.parametrize("exponent", [0, 16, -16])
@pytest.mark.parametrize(("cache_dtype", "bound"), [(None, 0.004), ("int8", 0.02)])
def test_huge_or_tiny_channels_cost_no_accuracy(launchers, exponent, cache_dtype, bound):
    """Queries undo the keys' factor, as the next projection would undo the values'."""
    factors = torch.ones(SPEC.head_size)
    factors[7::20] = 2.0**exponent
    q, k, v = random_inputs(SPEC, 300)
    inputs = [q / factors.repeat(4), k * factors.repeat(2), v * factors.repeat(2)]
    spec = evolve(SPEC, cache_dtype=cache_dtype)

    assert relative_error(launchers[1], inputs, spec, units=factors.repeat(4)) < bound


@pytest.mark.parametrize("sink_score", [0, 8])
def test_a_long_flat_softmax_loses_no_weight_and_does_not_overflow(launchers, sink_score):
    spec = evolve(SPEC, heads=1, kv_heads=1)
    q, k, v = (torch.ones(3000, spec.head_size) for _ in range(3))
    k[0] += sink_score / (spec.scale * spec.head_size)
    v[0] = -0.25

    assert relative_error(launchers[1], [q, k, v], spec) < 0.002


@pytest.mark.parametrize("broken", range(3), ids=["query", "key", "value"])
def test_a_nan_is_not_rounded_away(launchers, broken):
    inputs = random_inputs(SPEC, 5)
    inputs[broken][4, 3] = torch.nan

    assert attend(PagedAttention(launchers[1], SPEC, torch.bfloat16), inputs)[4].isnan().any()


def test_an_int8_cache_has_more_pages_and_nearly_the_same_logprobs(tiny):
    settings = {"device": "cpu", "dtype": "bfloat16", "max_cache_size": 1 << 22}
    with LLM(tiny, **settings) as llm:
        usual_pages = llm.stats().total_pages

    with LLM(tiny, kv_cache_dtype="int8", **settings) as llm:
        assert llm.stats().total_pages > 1.7 * usual_pages
        assert max(logprob_errors(llm, tiny, PROSE[:500])) < 0.1


def test_a_backend_without_an_int8_cache_refuses_it(tiny, monkeypatch):
    monkeypatch.setattr("xllm_cpu._ATTENTION_FEATURES", ())

    with pytest.raises(ConfigError, match="kv_cache_dtype is int8, but backend cpu"):
        LLM(tiny, device="cpu", kv_cache_dtype="int8")


@pytest.mark.parametrize("enable_graph", [False, True])
def test_a_prompts_last_layer_skips_unread_rows_and_changes_no_bit(tiny, enable_graph):
    settings = {"max_tokens_per_batch": 100, "enable_prefix_cache": False}
    params = SamplingParams(temperature=0, max_tokens=3, logprobs=2)
    prompt = list(range(1, 251))
    with LLM(tiny, device="cpu", enable_graph=enable_graph, **settings) as llm:
        [all_rows] = llm.generate(prompt, evolve(params, prompt_logprobs=0))
        with patch.object(Decoder, "finish", autospec=True, side_effect=Decoder.finish) as finish:
            [last_row] = llm.generate(prompt, params)

    assert last_row.outputs == all_rows.outputs
    assert [call.args[-1].tolist() for call in finish.call_args_list] == [[], [], [49]]
