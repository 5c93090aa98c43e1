"""The probe of the sampler, which must draw the very tokens that the reference draws."""

import math

import torch
from attrs import evolve
from torch import Tensor

from xllm.backend import Sampled, Sampler, ceil_div
from xllm.backend.active import Offer
from xllm.backend.cases import CaseData
from xllm.backend.reference.sampler import sample
from xllm.engine.sampling import Edits, SampleRow, sample_batch
from xllm.worker.selfcheck.compare import Comparison, Probe, Work, require

_LOGPROB_TOLERANCE = 1e-4
_KEY_STEP = 0x9E37_79B9_7F4A_7C15  # any odd number with mixed bits
_MOST_EDITS = 8192


def sampler_probe(comparison: Comparison, offer: Offer, vocab_size: int) -> Probe:
    rows = sample_rows(comparison.data, vocab_size, 1)
    return Probe(
        len(rows), lambda name: compare_samples(comparison, offer.kernel(name), rows, vocab_size)
    )


def compare_samples(
    comparison: Comparison, op: Sampler, rows: list[SampleRow], vocab_size: int
) -> Work:
    batch = sample_batch(rows)
    logits = comparison.data.random(len(rows), vocab_size, scale=2)
    logits[0, [vocab_size // 3, vocab_size - 2]] = 20  # a tie, under greedy
    logits[-1] = torch.nan

    expected = sample(logits, batch)
    got = Sampled(*comparison.run(op, logits, batch))
    for i, row in enumerate(rows):
        drawn = f"row {i} drew {got.tokens[i]}, not {expected.tokens[i]}: {row}"
        require(got.tokens[i] == expected.tokens[i], drawn)
        _check_logprobs(comparison, i, row.logprobs, logits[i], got, expected)

    return comparison.work(op, logits, batch)


def _check_logprobs(
    comparison: Comparison, row: int, count: int, logits: Tensor, got: Sampled, expected: Sampled
) -> None:
    def compare(own: Tensor, right: Tensor) -> None:
        comparison.compare(own, right, tolerance=_LOGPROB_TOLERANCE, floor=1)

    if count >= 0:
        compare(got.logprobs[row], expected.logprobs[row])
    if count > 0:
        likeliest = expected.top_logprobs[row, :count]
        tokens = got.top_tokens[row, :count].long()
        compare(got.top_logprobs[row, :count], likeliest)
        compare(logits.log_softmax(-1)[tokens], likeliest)
        require(len(set(tokens.tolist())) == count, f"row {row} lists a token twice")


def sample_rows(data: CaseData, vocab_size: int, keys: int) -> list[SampleRow]:
    """Each kind of row with so many keys, then one with every token masked, and a plain one."""
    edits = Edits()
    for token in range(0, vocab_size, 2 + vocab_size // _MOST_EDITS):
        edits.set(token, 1.5, [0.0, 3.0, -math.inf][token % 3])
    words = ceil_div(vocab_size, 32)
    mask = (data.integers(2**31 - 1, words) * 2 + 1).numpy().tobytes()

    kinds = [
        SampleRow(forced=-1, logprobs=min(3, vocab_size)),
        SampleRow(forced=vocab_size - 1, logprobs=min(5, vocab_size)),
        SampleRow(forced=-1, logprobs=0, edits=edits, mask=mask),
        SampleRow(forced=-1, logprobs=-1, temperature=1.0),
        SampleRow(forced=-1, logprobs=1, temperature=50.0, top_k=1),
        SampleRow(forced=-1, logprobs=-1, temperature=5.0, top_k=3),
        SampleRow(forced=-1, logprobs=-1, temperature=5.0, top_k=700),
        SampleRow(forced=-1, logprobs=-1, temperature=2.0, top_p=0.3),
        SampleRow(forced=-1, logprobs=-1, temperature=3.0, top_k=20, top_p=0.5),
        SampleRow(forced=-1, logprobs=-1, temperature=3.0, min_p=0.4),
        SampleRow(forced=-1, logprobs=2, temperature=1.5, top_k=5, edits=edits, mask=mask),
    ]
    keyed = [evolve(row, key=(i * _KEY_STEP) % 2**64) for i, row in enumerate(kinds * keys)]
    plain = SampleRow(forced=-1, logprobs=-1, temperature=1.0)
    return [*keyed, evolve(plain, mask=bytes(4 * words)), plain]
