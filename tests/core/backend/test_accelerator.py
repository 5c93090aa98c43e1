"""The toolkit for accelerators on the stand-in device, which must catch planted races."""

import sys

import pytest

from xllm import LLM, SamplingParams
from xllm.errors import XllmError

# Attention reads its plan on the host, so here it is a vendor's launch that gets the latest one.
DEVICE = """
from support.device_module import DeviceModule, Graph, vendor_op
from xllm.backend.accelerator import DeviceHooks, DeviceStream, PooledGraphs, padded_tokens

graphs = []

class Attention:
    def __init__(self, inner):
        self.allocate = inner.allocate
        self.bytes_per_page = inner.bytes_per_page
        self.inner = inner

    def plan(self, layout, bucket):
        self.latest = self.inner.plan(layout, bucket)

    def attend(self, layer, q, k, v, cache, plan):
        return vendor_op(lambda *all: self.inner.attend(*all, self.latest))(layer, q, k, v, cache)

class Planted(DeviceStream):
    staging = {{}}
    {fault}

class Hooks(DeviceHooks):
    @hookimpl
    def xllm_attention(self, target, spec):
        return Attention(spec.reference(target))

    @hookimpl
    def xllm_graphs(self):
        bucket = lambda layout: Bucket(padded_tokens(layout.tokens))
        graphs.append(PooledGraphs(self.api, Graph, bucket))
        return graphs[-1]

@hookimpl
def xllm_activate():
    hooks = Hooks(DeviceModule(), 0)
    hooks.stream = Planted(hooks.api, 0)
    return hooks
"""
FAULTS = {
    "no wait": ("def wait(self, event): pass", "without a wait"),
    "a wait for the event before": (
        """def record(self, *values):
        event = super().record()
        self.earlier, event = event, getattr(self, "earlier", event)
        return event""",
        "without a wait",
    ),
    "one staging buffer for all uploads": (
        """def upload(self, buffer, values):
        pinned = self.staging.setdefault((values.shape, values.dtype), values.pin_memory())
        buffer.copy_(pinned.copy_(values), non_blocking=True)""",
        "reused a buffer",
    ),
}
GREEDY = SamplingParams(temperature=0, max_tokens=6, ignore_eos=True, logprobs=1)
PROMPTS = [list(range(9, 9 + length)) for length in (3, 30, 11)]
SETTINGS = {"max_tokens_per_batch": 24, "max_seqs_per_batch": 4}


@pytest.fixture
def engine(install, tiny):
    def start(fault="", **settings):
        install("acme", DEVICE.format(fault=fault), capabilities="asynchronous=True, on_host=False")
        return LLM(tiny, device="acme", **SETTINGS, **settings)

    return start


def tokens(llm):
    return [output.outputs[0].token_ids for output in llm.generate(PROMPTS, GREEDY)]


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"enable_graph": False},
        {"speculative_algorithm": "quantized", "enable_adaptive_speculation": False},
    ],
    ids=["graphs", "eager", "speculation"],
)
def test_overlapped_steps_have_no_race(engine, llm, settings):
    with engine(**settings) as acme:
        assert not acme.backend.failed_checks
        assert tokens(acme) == tokens(llm)


def test_a_draft_head_has_no_race_and_is_warmed_up(engine, tiny):
    with LLM(tiny, device="reference", load_format="dummy") as plain:
        expected = tokens(plain)

    drafting = {"speculative_algorithm": "mtp", "enable_adaptive_speculation": False}
    with engine(load_format="dummy", enable_warm_up=True, **drafting) as acme:
        captures = acme.stats().device.graph_captures
        assert tokens(acme) == expected
        stats = acme.stats().device

    assert stats.draft_tokens["mtp"]
    assert stats.graph_captures == captures


@pytest.mark.parametrize("fault", FAULTS)
def test_a_planted_race_is_caught(engine, fault):
    source, complaint = FAULTS[fault]
    with pytest.raises((XllmError, RuntimeError), match=complaint):
        tokens(engine(source, enable_self_check=False, max_cache_size=2**20))


def test_after_the_warm_up_serving_captures_nothing(engine, llm):
    with engine(enable_warm_up=True) as acme:
        captures = acme.stats().device.graph_captures
        assert tokens(acme) == tokens(llm)

        stats = acme.stats().device
        assert captures == len({1, 2, 4, 8, 16, 32})
        assert stats.graph_captures == captures
        assert not any(stats.eager_steps.values())

    [graphs] = sys.modules["plugin_acme"].graphs
    assert len(graphs._outputs) == 1
