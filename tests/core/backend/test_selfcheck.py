"""The start-up check, over plugins that are wrong or slow on purpose."""

import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from structlog.testing import capture_logs

from support.families import write_family
from xllm import LLM, SamplingParams, conformance
from xllm.backend.active import Backend
from xllm.backend.discovery import discover, select
from xllm.errors import BackendError, ConfigError, DeviceError
from xllm.models.sharding import Shard
from xllm.worker.selfcheck.kernels import KernelChooser
from xllm.worker.selfcheck.run import SelfCheck
from xllm.worker.selfcheck.verdicts import VerdictCache

SEEDED = SamplingParams(temperature=2, top_p=0.5, seed=1, max_tokens=4, ignore_eos=True, logprobs=0)
PROMPT = list(range(9, 49))

WRONG_NORM = """
calls = []

@hookimpl
def xllm_norm(target, spec, weight):
    norm = spec.reference(target, weight * FACTOR)
    return lambda *inputs: calls.append(1) or norm(*inputs)

@hookimpl
def xllm_runtime():
    return {"driver": DRIVER}

DRIVER = "1"
FACTOR = 1.1
"""
FAULTS = {
    "norm": WRONG_NORM,
    "linear": """
        @hookimpl
        def xllm_linear(target, spec, weight, bias):
            op = spec.reference(target, weight, bias)
            return lambda x: op(x) if len(x) < 20 else op(x) * (torch.arange(len(weight)) > 0)
    """,
    "embedding": """
        @hookimpl
        def xllm_embedding(target, spec, weight):
            op = spec.reference(target, weight)
            lookup = op.lookup
            op.lookup = lambda tokens: lookup(tokens.clamp(max=len(weight) - 2))
            return op
    """,
    "rope": """
        @hookimpl
        def xllm_rope(target, spec, table):
            return spec.reference(target, table.roll(1, 0))
    """,
    "gated_activation": """
        @hookimpl
        def xllm_gated_activation():
            return ReferenceHooks().xllm_gated_activation("gelu")
    """,
    "attention": """
        from attrs import evolve

        @hookimpl
        def xllm_attention(target, spec):
            return evolve(spec, scale=spec.scale * 1.2).reference(target)
    """,
    "rotary_attention": """
        @hookimpl
        def xllm_attention(target, spec):
            return spec.reference(target)

        @hookimpl
        def xllm_rotary_attention(attention):
            return lambda layer, q, k, v, _, *state: attention.attend(layer, q, k, v, *state)
    """,
    "sampler": """
        from attrs import evolve

        @hookimpl
        def xllm_sampler():
            sample = ReferenceHooks().xllm_sampler()
            return lambda logits, batch: sample(logits, evolve(batch, top_p=batch.top_p * 0 + 1))
    """,
    "router": """
        from attrs import evolve

        @hookimpl
        def xllm_router(target, spec, bias):
            return evolve(spec, normalize=not spec.normalize).reference(target, bias)
    """,
    "grouped_matmul": """
        @hookimpl
        def xllm_grouped_matmul(target, spec, weight):
            return spec.reference(target, weight.flip(0))
    """,
}
STALE_GRAPHS = """
class Graphs:
    def bucket(self, layout):
        return Bucket(layout.tokens)

    def capture(self, step, first, bucket):
        return lambda new: step(new._replace(plan=first.plan))

@hookimpl
def xllm_graphs():
    return Graphs()

@hookimpl
def xllm_attention(target, spec):
    return ReferenceHooks().xllm_attention(target, spec)
"""
# The stream's clock reads what the kernel that ran last says that it costs.
CANDIDATES = """
made, ran, timings = [], [], []
COSTS = {"wrong": lambda rows: 0, "few": lambda rows: rows, "many": lambda rows: 20}
SHARES = True

class Clock(HostStream):
    def seconds(self, work):
        work()
        timings.append(1)
        name, rows = ran[-1]
        return COSTS[name](rows)

@hookimpl
def xllm_stream():
    return Clock()

@hookimpl
def xllm_linear(target, spec, weight, bias):
    op = spec.reference(target, weight, bias)

    def kernel(name, factor=1):
        made.append(name)
        return lambda x: ran.append((name, len(x))) or op(x) * factor

    kernels = {
        "absent": lambda: None,
        "wrong": lambda: kernel("wrong", 2),
        "many": lambda: kernel("many"),
        "few": lambda: kernel("few"),
    }
    return Candidates(kernels, share_weights=SHARES)
"""
INVARIANT = """
@hookimpl
def xllm_op(target, spec, weights):
    assert target.batch_invariant
    return None if spec.name == DECLINED else spec.reference(target, **weights)

DECLINED = None
"""


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    return tmp_path / "cache"


@pytest.fixture(scope="module")
def experts(tmp_path_factory):
    """A model that has every usual op, and its reply on the reference."""
    folder = write_family(tmp_path_factory.mktemp("experts"), "qwen3_moe")
    with LLM(folder, device="reference") as llm:
        return folder, reply(llm)


def plugin():
    return sys.modules["plugin_acme"]


def reply(llm):
    [choice] = llm.generate(PROMPT, SEEDED)[0].outputs
    pairs = zip(choice.token_ids, choice.logprobs, strict=True)
    return [(token, entry[token].logprob) for token, entry in pairs]


def start(model, **settings):
    """An engine on the plugin, and the ops that it warned about."""
    with capture_logs() as logs:
        llm = LLM(model, device="acme", **settings)
    return llm, {log.get("op", "graphs") for log in logs if "start-up check" in log["event"]}


def checks_on_start(model):
    """How many more times a start calls the norm than one without the check does."""
    counts = []
    for enabled in (True, False):
        if "plugin_acme" in sys.modules:
            plugin().calls.clear()
        LLM(model, device="acme", enable_self_check=enabled).close()
        counts.append(len(plugin().calls))
    return counts[0] - counts[1]


@pytest.mark.parametrize("op", FAULTS)
def test_a_wrong_op_is_named_and_replaced(install, experts, op):
    install("acme", FAULTS[op])
    folder, expected = experts

    llm, warned = start(folder)

    with llm:
        assert warned == {op}
        assert reply(llm) == expected


def test_without_the_check_a_wrong_op_serves(install, tiny, llm):
    install("acme", WRONG_NORM)
    acme, warned = start(tiny, enable_self_check=False)
    with acme:
        assert not warned
        assert reply(acme) != reply(llm)


def test_graphs_whose_replay_is_wrong_are_not_used_on_any_start(install, tiny, llm):
    install("acme", STALE_GRAPHS)
    for _ in range(2):
        acme, warned = start(tiny)
        with acme:
            assert warned == {"graphs"}
            assert reply(acme) == reply(llm)
            assert acme.stats().device.graph_replays == 0


def test_a_cached_failure_still_warns_and_replaces(install, tiny):
    install("acme", WRONG_NORM)
    start(tiny)[0].close()
    plugin().calls.clear()

    acme, warned = start(tiny)

    with acme:
        assert warned == {"norm"}
        assert "norm" in acme.backend.fallbacks
        assert not plugin().calls


def test_a_verdict_holds_until_the_runtime_or_the_code_changes(install, tiny, tmp_path):
    install("acme", WRONG_NORM + "FACTOR = 1")
    assert checks_on_start(tiny) > 0
    assert checks_on_start(tiny) == 0

    plugin().DRIVER = "2"
    assert checks_on_start(tiny) > 0

    source = Path(plugin().__file__)
    source.write_text(source.read_text() + "\nDRIVER = '2'\nFACTOR = 3\n")
    del sys.modules["plugin_acme"]
    acme, warned = start(tiny)
    acme.close()
    assert warned == {"norm"}


def test_a_damaged_or_unwritable_cache_only_costs_a_check(install, tiny, cache, monkeypatch):
    install("acme", WRONG_NORM + "FACTOR = 1")
    checks_on_start(tiny)
    for path in filter(Path.is_file, cache.rglob("*")):
        path.write_bytes(path.read_bytes().replace(b"acme", b"acne"))
    assert checks_on_start(tiny) > 0

    monkeypatch.setenv("XDG_CACHE_HOME", str(path))  # a file, in which no folder can be made
    assert checks_on_start(tiny) > 0
    assert checks_on_start(tiny) > 0


def test_an_op_that_raises_is_replaced_and_tried_again_on_the_next_start(install, tiny):
    install("acme", WRONG_NORM.replace("calls.append(1)", "1 / FACTOR and None") + "FACTOR = 0")
    acme, warned = start(tiny)
    acme.close()
    assert warned == {"norm"}

    plugin().FACTOR = 1
    acme, warned = start(tiny)
    acme.close()
    assert not warned


def test_an_op_that_breaks_the_device_stops_start_up(install, tiny):
    source = """
        class Broken(HostStream):
            def wait(self, event):
                raise RuntimeError("an illegal memory access")

        @hookimpl
        def xllm_stream():
            return Broken()

        @hookimpl
        def xllm_norm(target, spec, weight):
            return spec.reference(target, weight)
    """
    install("acme", source)
    with pytest.raises(DeviceError, match=r"the op norm.*illegal memory access"):
        LLM(tiny, device="acme")


def kernels_in_use(llm):
    plugin().ran.clear()
    reply(llm)
    return set(plugin().ran)


def test_the_fastest_right_kernel_serves_each_number_of_rows(install, tiny):
    install("acme", CANDIDATES)
    start(tiny)[0].close()
    plugin().made.clear()
    plugin().timings.clear()

    with start(tiny)[0] as warm:
        assert kernels_in_use(warm) == {("few", 1), ("many", len(PROMPT))}
        assert set(plugin().made) == {"few", "many"}
        assert not plugin().timings


def test_kernels_that_do_not_share_their_weights_are_not_mixed(install, tiny):
    install("acme", CANDIDATES + "SHARES = False")
    with start(tiny)[0] as acme:
        assert kernels_in_use(acme) == {("few", 1), ("few", len(PROMPT))}


def linear_on_a_rank(settled, cache_folder, monkeypatch):
    """The kernel that serves one row on a rank with a verdict cache of its own."""
    monkeypatch.setenv("XDG_CACHE_HOME", str(cache_folder))
    backend = Backend(*select(discover(), "acme"))
    backend.choose = KernelChooser(backend, VerdictCache(backend), settled.setdefault)
    backend.linear(torch.eye(8))(torch.ones(1, 8))
    return plugin().ran[-1][0]


def test_ranks_take_the_first_choice_and_stop_if_only_one_is_wrong(install, cache, monkeypatch):
    install("acme", CANDIDATES)
    settled = {}
    assert linear_on_a_rank(settled, cache / "0", monkeypatch) == "few"

    plugin().COSTS["many"] = lambda rows: 0
    assert linear_on_a_rank({}, cache / "1", monkeypatch) == "many"
    assert linear_on_a_rank(settled, cache / "1", monkeypatch) == "few"

    next(iter(settled.values()))["wrong"].clear()
    with pytest.raises(BackendError, match="right on one rank's device and wrong on another's"):
        linear_on_a_rank(settled, cache / "1", monkeypatch)


def test_the_invariant_mode_takes_the_first_right_kernel_and_times_nothing(install, tiny):
    install("acme", CANDIDATES + INVARIANT, capabilities="invariant_mode=True")
    with start(tiny, batch_invariant=True)[0] as acme:
        assert acme.backend.batch_invariant
        assert {name for name, _ in kernels_in_use(acme)} == {"many"}
        assert not plugin().timings


def test_the_invariant_mode_is_refused_where_it_cannot_be_kept(install, tiny):
    with pytest.raises(ConfigError, match="backend reference has no such mode"):
        LLM(tiny, device="reference", batch_invariant=True)

    install("acme", INVARIANT + "DECLINED = 'rope'", capabilities="invariant_mode=True")
    with pytest.raises(ConfigError, match="the op rope would run on reference"):
        LLM(tiny, device="acme", batch_invariant=True)


def test_the_kit_checks_every_candidate(install):
    install("acme", CANDIDATES.replace("lambda: None", "lambda: op"))
    result = conformance.check("acme", "linear")
    assert result.status == "failed"
    assert "on wrong" in result.detail


def test_a_sum_that_leaves_out_the_other_rank_stops_start_up():
    backend = Backend(*select(discover(), "reference"))
    alone = SimpleNamespace(sum=lambda x: x, gather=lambda x, widths: torch.cat([x, x], dim=1))
    ranks = SimpleNamespace(shard=Shard(0, 2), collectives=alone, gather=None, settle=None)

    check = SelfCheck(backend, ranks).loading(hidden_size=8)
    with pytest.raises(BackendError, match="the op collectives failed its start-up check"), check:
        pass
