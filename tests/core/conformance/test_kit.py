"""The kit must catch plugins that are wrong on purpose."""

import json

import pytest

from xllm import conformance
from xllm.backend import reference

ATTENTION = """
from attrs import evolve

@hookimpl
def xllm_attention(target, spec):
    return ReferenceHooks().xllm_attention(target, evolve(spec, {}))
"""
GRAPHS = """
class Graphs:
    def bucket(self, layout):
        return Bucket(8) if layout.tokens <= 8 else None

    def capture(self, step, first, bucket):
        {}

@hookimpl
def xllm_graphs():
    return Graphs()

@hookimpl
def xllm_attention(target, spec):
    return ReferenceHooks().xllm_attention(target, spec)
"""
COLLECTIVES = """
from xllm.backend.accelerator import GroupCollectives

class Wrong(GroupCollectives):
    {}

@hookimpl
def xllm_collectives(group):
    return Wrong(group)
"""
FAULTS = {
    "attention: the causal mask is off by one": """
        from attrs import evolve

        @hookimpl
        def xllm_attention(target, spec):
            attention = ReferenceHooks().xllm_attention(target, spec)
            plan = attention.plan

            def short(layout, bucket):
                earlier = (layout.positions - 1).clip(0)
                return plan(evolve(layout, positions=earlier), bucket)

            attention.plan = short
            return attention
    """,
    "attention: the window is off by one": ATTENTION.format(
        "windows=tuple(w and w + 1 for w in spec.windows)"
    ),
    "attention: the soft cap is ignored": ATTENTION.format("soft_cap=None"),
    "attention: a latent value is the key's last channels": """
        @hookimpl
        def xllm_attention(target, spec):
            attention = spec.reference(target)
            attend = attention.attend
            shift = spec.value_size - spec.head_size

            def rolled(x):
                return x.unflatten(1, (-1, spec.head_size)).roll(shift, 2).flatten(1)

            attention.attend = lambda i, q, k, *rest: attend(i, rolled(q), rolled(k), *rest)
            return attention
    """,
    "attention: a common page is taken for a common prefix": """
        import numpy as np

        @hookimpl
        def xllm_attention(target, spec):
            attention = spec.reference(target)
            plan = attention.plan

            def cascade(layout, bucket):
                first, second, *_ = [*np.split(layout.pages, layout.page_starts[1:-1]), []]
                common = [i for i, (a, b) in enumerate(zip(first, second)) if a == b]
                end = max(common, default=0)
                second[:end] = first[:end]
                return plan(layout, bucket)

            attention.plan = cascade
            return attention
    """,
    "attention: all groups get the latest plan": """
        latest = []

        @hookimpl
        def xllm_attention(target, spec):
            attention = spec.reference(target)
            plan, attend = attention.plan, attention.attend
            attention.plan = lambda *inputs: latest.append(plan(*inputs)) or latest[-1]
            attention.attend = lambda *inputs: attend(*inputs[:5], latest[-1], *inputs[6:])
            return attention
    """,
    "graphs: a replay keeps the plan it was captured with": GRAPHS.format(
        "return lambda new: step(new._replace(plan=first.plan))"
    ),
    "graphs: padding rows write to a live slot": GRAPHS.format(
        "return lambda new: [new.plan.slots[new.live :].fill_(new.plan.slots[0]), step(new)][1]"
    ),
    "gated_activation: gelu for gelu_tanh": """
        @hookimpl
        def xllm_gated_activation(activation):
            return ReferenceHooks().xllm_gated_activation(activation.removesuffix("_tanh"))
    """,
    "grouped_matmul: gelu_tanh for gelu": """
        from xllm.backend.ops.grouped_matmul import Experts

        @hookimpl
        def xllm_grouped_matmul(target, spec, weight):
            activation = "gelu_tanh" if spec.activation == "gelu" else spec.activation
            return Experts(target, weight, activation)
    """,
    "grouped_matmul: empty experts are skipped": """
        @hookimpl
        def xllm_grouped_matmul(target, spec, weight):
            op = spec.reference(target, weight)
            return lambda x, counts: op(x, torch.cat([counts[counts > 0], counts[counts == 0]]))
    """,
    "linear: the bias is dropped": """
        @hookimpl
        def xllm_linear(target, weight):
            return ReferenceHooks().xllm_linear(target, weight, None)
    """,
    "norm: eps is wrong": """
        @hookimpl
        def xllm_norm(target, spec, weight):
            return NormSpec(width=spec.width, eps=1e-6).reference(target, weight)
    """,
    "sampler: top-p is ignored": """
        from attrs import evolve

        @hookimpl
        def xllm_sampler():
            sample = ReferenceHooks().xllm_sampler()
            return lambda logits, batch: sample(logits, evolve(batch, top_p=batch.top_p * 0 + 1))
    """,
    "grouped_matmul: other devices' rows go to the first expert": """
        @hookimpl
        def xllm_grouped_matmul(target, spec, weight):
            op = spec.reference(target, weight)

            def multiply(x, counts):
                counts = counts.clone()
                counts[0] += len(x) - counts.sum()
                return op(x, counts)

            return multiply
    """,
    "collectives: a rank leaves out the other's term": COLLECTIVES.format(
        "def sum(self, x): return x"
    ),
    "collectives: the ranks' sums differ in the last bit": COLLECTIVES.format(
        "def sum(self, x): return (y := super().sum(x)).nextafter(y + self.group.rank())"
    ),
    "collectives: the parts are gathered in the wrong order": COLLECTIVES.format(
        "def gather(self, x, widths): return super().gather(x, widths).roll(widths[1], 1)"
    ),
    "memory_info: unknown is reported as zero": """
        @hookimpl
        def xllm_memory_info():
            return MemoryInfo(0, 0)
    """,
    "stream: errors are swallowed": """
        class Deaf(HostStream):
            def synchronize(self, event):
                return SyncStatus(0.0)

        @hookimpl
        def xllm_stream():
            return Deaf()
    """,
}
FEATURES = f"features={reference.xllm_detect().features}"


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("fault", FAULTS)
def test_a_fault_is_caught(install, fault, dtype):
    install("wrong", FAULTS[fault], capabilities=FEATURES)
    result = conformance.check("wrong", fault.partition(":")[0], dtype=dtype)
    assert result.status == "failed"
    assert "Error" not in result.detail


@pytest.mark.parametrize("dtype", ["float32", "float16", "bfloat16"])
def test_a_right_backend_passes(install, dtype):
    hooks = "@hookimpl\ndef xllm_activate(): return ReferenceHooks()\n"
    install("right", hooks + GRAPHS.format("return step"), capabilities=FEATURES)
    for name in conformance.CHECKS:
        result = conformance.check("right", name, dtype=dtype)
        assert result.status == "passed", result
        assert result.detail == ""


def test_the_command_reports_each_op_and_fails_if_one_does(install, xllm):
    declines_rope = "\n        @hookimpl\n        def xllm_rope(): pass"
    install("wrong", FAULTS["linear: the bias is dropped"] + declines_rope)

    status, out, _ = xllm("backend", "check", "wrong", "--json")

    rows = {row["name"]: row for row in json.loads(out)}
    assert status == 1
    assert rows["linear"]["status"] == "failed"
    assert rows["rope"]["status"] == "fallen back"
    assert rows["model"]["status"] == "passed"
    time = rows["model"]["time"]
    assert time["fastest"] <= time["median"] <= time["slowest"]
    assert rows["model"]["speedup"] == rows["model"]["reference_time"]["median"] / time["median"]
