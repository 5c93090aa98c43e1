"""Plugins compose: an extension replaces or wraps the ops of a backend."""

import re
import sys

import pytest
import torch
from attrs import frozen

from xllm import LLM, SamplingParams, conformance
from xllm.backend import OpSpec
from xllm.backend.active import Backend
from xllm.backend.discovery import discover, select
from xllm.errors import BackendError, ConfigError

PARAMS = SamplingParams(max_tokens=4, temperature=1, seed=0, logprobs=0, ignore_eos=True)
DETECT = "@hookimpl\ndef xllm_detect(): return Extension({})\n"
OWN_NORM = """
@hookimpl
def xllm_norm(spec):
    return {!r} if spec.width == 4 else None
"""
TORCH_NORM = """
@hookimpl
def xllm_norm(target, spec, weight):
    return spec.reference(target, weight)
"""
COUNTER = """
from collections import Counter

calls = Counter()

@hookimpl
def xllm_wrap_op(spec, method, call):
    def counted(*inputs):
        calls[f"{spec.name}.{method}"] += 1
        return call(*inputs)

    counted.capturable = CAPTURABLE
    return counted

@hookimpl
def xllm_counters():
    return calls
"""
LIFE = """
events = sys.modules["plugin_events"].events

@hookimpl
def xllm_activate():
    events.append(f"{__name__} starts")

@hookimpl
def xllm_shutdown():
    events.append(f"{__name__} stops")
"""
OPTIONS = """
from attrs import field, frozen, validators

@frozen
class Options:
    level: int = field(default=1, validator=validators.ge(0))

@hookimpl
def xllm_detect():
    return Detection(priority=-5, devices=("test",), options=Options)

class Hooks:
    def __init__(self, level):
        self.level = level

    @hookimpl
    def xllm_counters(self):
        return {"level": self.level}

@hookimpl
def xllm_activate(options):
    return Hooks(options.level)
"""


@pytest.fixture
def extend(install):
    """`extend(name, declaration, source)` installs an extension."""

    def write(name, declaration="", source=""):
        install(name, DETECT.format(declaration) + source, detect=False)

    return write


def start(device, extensions="", options=None):
    return Backend(*select(discover(), device, extensions, options))


def generate(model, **settings):
    with LLM(model, max_cache_size=2**22, **settings) as llm:
        [output] = llm.generate("Hello", PARAMS)
        return output.outputs[0], llm.stats()


def test_an_extension_serves_first_and_its_backend_serves_what_it_declines(install, extend):
    install("acme", "@hookimpl\ndef xllm_norm(): return 'backend'")
    extend("faster", "extends='acme', automatic=True", OWN_NORM.format("extension"))
    backend = start("acme")
    assert backend.norm(torch.ones(4), 1e-5) == "extension"
    assert backend.norm(torch.ones(5), 1e-5) == "backend"
    assert not backend.fallbacks


@pytest.mark.parametrize(
    ("asked", "expected"),
    [("", ["high", "low"]), ("optional", ["high", "optional", "low"]), (" -high, ", ["low"])],
)
def test_extensions_are_automatic_or_named_and_go_by_priority(extend, asked, expected):
    extend("low", "automatic=True", OWN_NORM.format("low"))
    extend("high", "automatic=True, priority=9, extends='reference'", OWN_NORM.format("high"))
    extend("optional", "priority=5")
    extend("elsewhere", "automatic=True, extends='cuda'")
    extend("unavailable", "automatic=True, reason='install it'")
    backend = start("reference", asked)
    assert backend.extensions == expected
    assert backend.norm(torch.ones(4), 1e-5) == expected[0]


@pytest.mark.parametrize(
    ("asked", "message"),
    [
        ("nonesuch", "no extension named 'nonesuch'"),
        ("elsewhere", "is for cuda, not reference"),
        ("unavailable", "install it"),
        ("broken", "No module named 'vendor_runtime'"),
    ],
)
def test_a_named_extension_that_cannot_run_says_why(extend, asked, message):
    extend("elsewhere", "extends='cuda'")
    extend("unavailable", "reason='install it'")
    extend("broken", source="import vendor_runtime")
    with pytest.raises(BackendError, match=message):
        start("reference", asked)


def test_a_wrapper_sees_every_call_and_changes_no_bit(extend, tiny):
    extend("counter", source=COUNTER.replace("    counted.capturable = CAPTURABLE\n", ""))
    plain, _ = generate(tiny, device="cpu", num_speculative_tokens=0)
    wrapped, stats = generate(tiny, device="cpu", num_speculative_tokens=0, extensions="counter")

    steps = 1 + PARAMS.max_tokens  # one to warm up
    assert wrapped == plain
    assert stats.device.graph_replays == 0
    assert stats.backend["embedding.lookup"] == steps
    assert stats.backend["attention.attend"] == 2 * steps
    assert stats.backend["sampler.__call__"] == steps


def test_a_wrapper_that_can_be_captured_keeps_the_graphs(extend, tiny):
    extend("counter", source=COUNTER.replace("CAPTURABLE", "True"))
    _, stats = generate(tiny, device="cpu", extensions="counter")
    assert stats.device.eager_steps.total() == 0


def test_the_profiler_in_the_docs_works(install, tiny, request):
    page = (request.config.rootpath / "docs" / "extensions.md").read_text()
    install("profiler", re.search(r"# profiler.py(.*?)```", page, re.DOTALL)[1], detect=False)
    options = {"profiler": {"only": "attention"}}
    _, stats = generate(tiny, device="reference", extensions="profiler", plugin_options=options)
    assert list(stats.backend) == ["attention_nanoseconds"]


def test_graphs_do_not_silently_skip_an_extensions_op(extend, tiny):
    extend("norm", "extends='cpu'", TORCH_NORM)
    with LLM(tiny, device="cpu", extensions="norm", max_cache_size=2**22) as llm:
        llm.generate("Hello", PARAMS)
        assert llm.backend.uncapturable == {"norm"}
        assert not llm.backend.batch_invariant
        assert llm.stats().device.graph_captures == 0


def test_the_kit_checks_an_extension_over_its_backend(extend):
    wrong = TORCH_NORM.replace("weight)\n", "weight * 2)\n")
    extend("right", "extends='reference'", TORCH_NORM)
    extend("wrong", "extends='reference'", wrong)
    for check in ("norm", "model"):
        assert conformance.check("right", check).status == "passed"
        assert conformance.check("wrong", check).status == "failed"


def test_plugins_shut_down_once_in_reverse_order(install, extend, tiny, monkeypatch):
    events = []
    monkeypatch.setitem(sys.modules, "plugin_events", type("Events", (), {"events": events}))
    install("acme", "import sys\n" + LIFE)
    extend("more", "automatic=True", "import sys\n" + LIFE)

    llm = LLM(tiny, device="acme", max_cache_size=2**22)
    assert events == ["plugin_acme starts", "plugin_more starts"]
    llm.close()
    llm.close()
    assert events[2:] == ["plugin_more stops", "plugin_acme stops"]


def test_a_backend_shuts_down_if_its_extension_does_not_start(install, extend, monkeypatch):
    events = []
    monkeypatch.setitem(sys.modules, "plugin_events", type("Events", (), {"events": events}))
    install("acme", "import sys\n" + LIFE)
    extend("more", "automatic=True", "@hookimpl\ndef xllm_activate(): raise OSError('no driver')")
    with pytest.raises(BackendError, match=r"extension more did not start.*no driver"):
        start("acme")
    assert events == ["plugin_acme starts", "plugin_acme stops"]


@pytest.mark.parametrize(("options", "level"), [({}, 1), ('{"acme": {"level": 3}}', 3)])
def test_a_plugin_gets_its_options(install, tiny, options, level):
    install("acme", OPTIONS, detect=False)
    _, stats = generate(tiny, device="acme", plugin_options=options)
    assert stats.backend == {"level": level}


@pytest.mark.parametrize(
    ("device", "options", "message"),
    [
        ("acme", {"acme": {"levle": 3}}, "levle"),
        ("acme", {"acme": {"level": -1}}, "level"),
        ("acme", {"acem": {}}, "no plugin named 'acem'"),
        ("reference", {"reference": {"level": 1}}, "takes no options"),
    ],
)
def test_a_wrong_option_is_named(install, device, options, message):
    install("acme", OPTIONS, detect=False)
    with pytest.raises(ConfigError, match=message):
        start(device, options=options)


@frozen
class ShiftSpec(OpSpec):
    """An op that the core has never heard of."""

    name = "shift"

    signed: bool = False

    @property
    def features(self):
        return frozenset({"signed_shift"} if self.signed else ())

    def reference(self, target, by):
        return lambda x: x + by


def test_a_new_op_needs_no_new_hook_and_declines_by_default(install):
    install("old")
    install("new", "@hookimpl\ndef xllm_op(spec, weights): return (spec.name, weights)")
    old, new = start("old"), start("new")
    assert old.make(ShiftSpec(), by=2)(1) == 3
    assert old.fallbacks == {"shift"}
    assert new.make(ShiftSpec(), by=2) == ("shift", {"by": 2})
    assert new.make(ShiftSpec(signed=True), by=2)(1) == 3
