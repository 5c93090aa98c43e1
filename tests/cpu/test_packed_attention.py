"""Packed attention: a sequence's bits depend on nothing else, and rounding suits each channel."""

from contextlib import closing
from itertools import accumulate

import pytest
import torch
from attrs import evolve

from xllm.backend.active import Backend
from xllm.backend.discovery import discover, select
from xllm.backend.ops.packed_attention import PackedAttentionSpec

SPEC = PackedAttentionSpec(heads=2, kv_heads=2, head_size=40, scale=0.3)
LENGTHS = [5, 0, 1100, 17]  # the long one has several blocks of keys, and takes several tasks
LONG = slice(5, 1105)


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


def cpu(dtype, threads):
    plugin, index = select(discover(), "cpu", options={"cpu": {"threads": threads}})
    return closing(Backend(plugin, index, dtype))


def packed(lengths):
    return torch.tensor([0, *accumulate(lengths)], dtype=torch.int32), max(lengths)


def random_qkv():
    return torch.randn(3, sum(LENGTHS), SPEC.heads * SPEC.head_size)


@pytest.mark.parametrize("dtype", ["bfloat16", "float32"])
@pytest.mark.parametrize(("window", "has_bias"), [(None, False), (None, True), (37, False)])
def test_alone_or_in_a_crowd_in_pieces_and_on_more_threads(dtype, window, has_bias):
    spec = evolve(SPEC, window=window)
    bias = torch.randn(spec.heads, 51) if has_bias else None
    q, k, v = random_qkv()
    with cpu(dtype, threads=1) as backend:
        alone = backend.make(spec, bias=bias)(q[LONG], k[LONG], v[LONG], *packed([1100]))

    with cpu(dtype, threads=3) as backend:
        attend = backend.make(spec, bias=bias)
        crowded = attend(q, k, v, *packed(LENGTHS))
        pieces = [attend(q[i : i + 251], k, v, *packed(LENGTHS), i) for i in range(0, len(q), 251)]

    assert crowded[LONG].equal(alone)
    assert torch.cat(pieces).equal(crowded)


@pytest.mark.parametrize(("window", "columns"), [(0, 1), (9, 51), (300, 7)])
def test_a_window_with_a_bias(backend, window, columns):
    spec = evolve(SPEC, window=window)
    bias = torch.randn(spec.heads, columns)
    inputs = *random_qkv(), *packed(LENGTHS)

    got = backend.make(spec, bias=bias)(*inputs)

    expected = spec.reference(backend.target, bias)(*inputs)
    torch.testing.assert_close(got, expected, atol=2e-3, rtol=0)


@pytest.mark.parametrize("spoiled", ["q", "k", "v"])
def test_a_nan_spoils_its_own_sequence_only(backend, spoiled):
    attend = backend.make(SPEC, bias=None)
    qkv = random_qkv()
    clean = attend(*qkv, *packed(LENGTHS))
    qkv["qkv".index(spoiled), 700, 3] = torch.nan

    got = attend(*qkv, *packed(LENGTHS))

    assert got[700, 3].isnan()
    assert got[: LONG.start].equal(clean[: LONG.start])
    assert got[LONG.stop :].equal(clean[LONG.stop :])


def test_outlier_channels_cost_no_accuracy(backend):
    attend = backend.make(SPEC, bias=None)
    q, k, v = random_qkv()
    factors = torch.ones(q.shape[1])
    factors[3] = 2.0**16
    factors[50] = 2.0**-16

    got = attend(q / factors, k * factors, v * factors, *packed(LENGTHS))

    assert (got / factors).equal(attend(q, k, v, *packed(LENGTHS)))


def test_sums_cannot_overflow(backend):
    """The worst case for the 32-bit sums is that every term is the largest."""
    x = torch.full_like(random_qkv()[0], 3.0)

    got = backend.make(SPEC, bias=None)(x, x, x, *packed(LENGTHS))

    torch.testing.assert_close(got, x, atol=0, rtol=1e-3)
