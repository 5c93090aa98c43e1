"""Same request, same answer: the bits of a reply do not depend on how it is run.

The interpreter shows that the order of operations is fixed. It cannot show what a GPU's compiled
code does, for which the mode relies on one compiled kernel serving every row.
"""

from types import SimpleNamespace

import pytest
import torch

from support.families import write_family
from xllm import LLM, SamplingParams
from xllm.backend.ops.packed_attention import PackedAttentionSpec

PROMPT = [(7 * i) % 400 for i in range(21)]
PARAMS = SamplingParams(seed=1, top_p=0.9, max_tokens=4, logprobs=3, ignore_eos=True)
SETTINGS = {"batch_invariant": True, "dtype": "bfloat16", "max_cache_size": 2**23}


@pytest.mark.parametrize("family", ["qwen3_moe", "deepseek_v2"])
def test_a_reply_has_the_same_bits_alone_and_chunked_in_a_crowd(device, tmp_path, family):
    model = write_family(tmp_path, family)
    with LLM(model, device=device, enable_graph=False, **SETTINGS) as llm:
        [alone] = llm.generate([PROMPT], PARAMS)
        assert llm.backend.batch_invariant

    with LLM(model, device=device, max_tokens_per_batch=8, **SETTINGS) as llm:
        _, crowded = llm.generate([[5, 6, 7], PROMPT], PARAMS)

    assert crowded.outputs == alone.outputs


def test_a_row_of_a_long_product_does_not_depend_on_the_others(comparison_for):
    comparison = comparison_for("float32", batch_invariant=True)
    op = comparison.backend.linear(comparison.data.quantized("int4", 128, 20, 1024))
    x = comparison.data.random(40, 1024)

    [together] = comparison.run(op, x)
    [alone] = comparison.run(op, x[37:38])

    assert torch.equal(alone, together[37:38])


def test_decoding_gives_the_bits_of_a_prefill(comparison_for):
    from test_attention import SPEC, layout_of

    comparison = comparison_for("float32", batch_invariant=True)
    op = comparison.backend.attention(SPEC)
    q, k, v, cache = (
        comparison.data.random(*shape) for shape in [(7, 128), (7, 32), (7, 32), (640, 2, 1, 32)]
    )

    def prefill_then_decode(q, k, v, cache):
        whole, _ = op.attend(0, q, k, v, cache, op.plan(layout_of([7], [590]), None))
        last, _ = op.attend(0, q[6:], k[6:], v[6:], cache, op.plan(layout_of([1], [590]), None))
        return whole[6:], last

    prefilled, decoded = comparison.run(prefill_then_decode, q, k, v, cache)

    assert torch.equal(decoded, prefilled)


def test_a_packed_sequence_has_the_same_bits_alone_and_in_pieces_in_a_crowd(comparison_for):
    comparison = comparison_for("float32", batch_invariant=True)
    spec = PackedAttentionSpec(heads=1, kv_heads=1, head_size=24, scale=0.2, window=19)
    op = comparison.backend.make(spec, bias=None)
    x = comparison.data.random(60, 24)
    own = x[7:57]

    [alone] = comparison.run(op, own, own, own, torch.tensor([0, 50]).int(), 50)
    [piece] = comparison.run(op, x[30:], x, x, torch.tensor([0, 7, 57, 60]).int(), 50, 30)

    assert torch.equal(piece[:27], alone[23:])


def test_ranks_are_summed_in_order(comparison_for):
    terms = torch.tensor([[1e8], [1.0], [-1e8], [1.0]])

    def allgather(outputs, inputs):
        for part, term in zip(outputs[0], terms, strict=True):
            part.copy_(term)
        return SimpleNamespace(wait=lambda: None)

    group = SimpleNamespace(size=lambda: len(terms), allgather=allgather)
    collectives = comparison_for("float32", batch_invariant=True).backend.collectives(group)

    assert collectives.sum(terms[0]).item() == 1  # the first 1 is lost in rounding
