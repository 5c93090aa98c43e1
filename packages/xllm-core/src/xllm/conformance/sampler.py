"""The check of the sampler, which must draw the very tokens that the reference draws."""

import math
from operator import methodcaller

import torch

from xllm.conformance.context import CheckContext, require
from xllm.engine.sampling import Edits, SampleRow, sample_batch


def check_sampler(trial: CheckContext) -> None:
    for vocab in (7, 333, 5003):
        if ops := trial.make(f"a vocabulary of {vocab}", methodcaller("sampler", vocab)):
            rows = _rows(trial, vocab)
            logits, batch = trial.random(len(rows), vocab, scale=2), sample_batch(rows)
            logits[0, [2, 5]] = 20  # a tie, under greedy
            logits[-1] = torch.nan
            expected = ops[1](logits, batch)
            tokens, logprobs, top_tokens, top_logprobs = trial.run(ops[0], logits, batch)
            for i, row in enumerate(rows):
                require(
                    tokens[i] == expected.tokens[i],
                    f"row {i} drew {tokens[i]}, not {expected.tokens[i]}: {row[:6]}",
                )
                if row.logprobs >= 0:
                    trial.compare(logprobs[i], expected.logprobs[i], tolerance=1e-4, floor=1)
                if row.logprobs > 0:
                    likeliest, named = (
                        expected.top_logprobs[i, : row.logprobs],
                        top_tokens[i, : row.logprobs].long(),
                    )
                    trial.compare(
                        top_logprobs[i, : row.logprobs], likeliest, tolerance=1e-4, floor=1
                    )
                    trial.compare(
                        logits[i].log_softmax(-1)[named], likeliest, tolerance=1e-4, floor=1
                    )
                    require(
                        len(set(named.tolist())) == row.logprobs, f"row {i} lists a token twice"
                    )
    batch = sample_batch([SampleRow(-1, -1, 0.8, 40, 0.9, key=key) for key in range(16)])
    trial.race(methodcaller("sampler", 65536), trial.random(16, 65536, scale=2), batch)


def _rows(trial: CheckContext, vocab: int) -> list[SampleRow]:
    edits, words = Edits(), -(-vocab // 32)
    for token in range(0, vocab, 2):
        edits.set(token, 1.5, [0.0, 3.0, -math.inf][token % 3])
    mask = (trial.integers(2**31 - 1, words) * 2 + 1).numpy().tobytes()
    kinds = [
        SampleRow(-1, 3),
        SampleRow(vocab - 1, 5),
        SampleRow(-1, 0, edits=edits, mask=mask),
        SampleRow(-1, -1, 1.0),
        SampleRow(-1, 1, 50.0, top_k=1),
        SampleRow(-1, -1, 5.0, top_k=3),
        SampleRow(-1, -1, 5.0, top_k=700),
        SampleRow(-1, -1, 2.0, top_p=0.3),
        SampleRow(-1, -1, 3.0, top_k=20, top_p=0.5),
        SampleRow(-1, -1, 3.0, min_p=0.4),
        SampleRow(-1, 2, 1.5, top_k=5, edits=edits, mask=mask),
    ]
    keys = [i * 0x9E37_79B9_7F4A_7C15 % 2**64 for i in range(3 * len(kinds))]
    drawn = [row._replace(key=key) for row, key in zip(kinds * 3, keys, strict=True)]
    return [*drawn, SampleRow(-1, -1, 1.0, mask=bytes(4 * words)), SampleRow(-1, -1, 1.0)]
