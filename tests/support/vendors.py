"""The checks that the NPU and the MLU share: of the ops that their vendors' kernels serve."""

from contextlib import closing

import numpy as np
import pytest
import torch
from attrs import evolve

from support.accelerators import TOLERANCE
from support.checkpoints import PROSE, logprob_errors
from support.families import write_family
from xllm import LLM
from xllm.backend import GroupedSpec, LinearSpec, RouterSpec, Sampled
from xllm.backend.discovery import discover, select
from xllm.backend.ops.linear import EmbeddingSpec
from xllm.backend.sampling import SamplerSpec
from xllm.conformance.context import CheckContext
from xllm.engine.sampling import SampleRow, sample_batch


@pytest.fixture(params=["bfloat16", "float16"])
def context(device, request):
    with closing(CheckContext(*select(discover(), device), request.param, False)) as made:
        yield made


def assert_serves(context, spec, weights, inputs, method="__call__"):
    """The backend does not decline, and agrees with the reference."""
    made = context.make("the op", spec, **weights)
    assert made
    op, judge = (getattr(each, method) for each in made)
    [got] = context.run(op, *inputs)
    context.compare(got, judge(*inputs))


def assert_multiplies(context, weight):
    outputs, inputs = weight.shape
    weights = {"weight": weight, "bias": context.data.weight(outputs)}
    spec = LinearSpec(inputs=inputs, outputs=outputs)
    assert_serves(context, spec, weights, [context.data.random(3, inputs)])


def assert_looks_up(context, table):
    vocab_size, width = table.shape
    spec = EmbeddingSpec(inputs=width, outputs=vocab_size)
    tokens = torch.tensor([vocab_size - 1, 0, 5], dtype=torch.int32)
    assert_serves(context, spec, {"weight": table}, [tokens], "lookup")


def assert_multiplies_experts(context, weight):
    experts, outputs, inputs = weight.shape
    spec = GroupedSpec(experts=experts, inputs=inputs, outputs=outputs, activation=None)
    counts = torch.arange(experts, dtype=torch.int32)
    rows = context.data.random(int(counts.sum()), inputs)
    assert_serves(context, spec, {"weight": weight}, [rows, counts])


def assert_shares_of_experts_add_up(context):
    """The first row is NaN and the second has no expert on one device. Neither harms another."""
    whole = RouterSpec(experts=8, chosen=2)
    x = context.data.random(9, 16)
    x[0] = torch.nan
    logits = context.data.random(9, 8)
    logits[0, 0] = logits[1, 6] = logits[1, 7] = 9

    def mix(router):
        def through_identity(x, logits):
            rows, _, routes = router.dispatch(x, logits)
            return router.combine(rows, routes)

        return through_identity

    total = 0
    for held in (range(4), range(4, 8)):
        router, _ = context.make("a share", evolve(whole, held=held), bias=torch.zeros(8))
        total += context.run(mix(router), x, logits)[0].float()
    context.compare(total[1:], x[1:])


def assert_ties_at_a_cut_all_stay(context):
    """Whole-numbered logits tie often, and the vendor's filter cuts between them."""
    cuts = [{"top_p": 0.3}, {"top_k": 7, "top_p": 0.6}, {"top_k": 2000, "top_p": 0.9}, {}]
    keys = np.random.default_rng(0).integers(2**63, size=16).tolist()
    rows = [SampleRow(-1, -1, temperature=2.0, key=key, **cut) for cut in cuts for key in keys]
    batch = sample_batch(rows)
    logits = context.data.random(len(rows), 3000).round()

    sampler, judge = context.make("ties", SamplerSpec(vocab_size=3000))
    got = Sampled(*context.run(sampler, logits, batch))
    assert got.tokens.tolist() == judge(logits, batch).tokens.tolist()


def assert_deepseek_runs_on_the_vendors_ops(device, folder, family):
    """In graphs, with each token's 576 values stored once."""
    sizes = {"kv_lora_rank": 512, "qk_rope_head_dim": 64, "head_dim": 64}
    model = write_family(folder, family, **sizes)
    settings = {"dtype": "float16", "max_tokens_per_batch": 40, "max_cache_size": 2**20}
    with LLM(model, device=device, **settings) as llm:
        errors = logprob_errors(llm, model, PROSE[:150], new_tokens=6)
        stats = llm.stats()
        fallbacks = set(llm.backend.fallbacks)

    assert max(errors) < TOLERANCE["float16"]
    assert fallbacks == {"head_linear"}
    assert stats.device.graph_replays >= 5
