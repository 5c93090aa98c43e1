"""The check of the sampler, which must draw the very tokens that the reference draws."""

from xllm.backend.sampling import SamplerSpec
from xllm.conformance.context import CheckContext
from xllm.engine.sampling import SampleRow, sample_batch
from xllm.worker.selfcheck.sampler import compare_samples, sample_rows


def check_sampler(context: CheckContext) -> None:
    for vocab_size in (7, 333, 5003):
        made = context.make(f"a vocabulary of {vocab_size}", SamplerSpec(vocab_size=vocab_size))
        if made:
            op, _ = made
            compare_samples(context, op, sample_rows(context.data, vocab_size, 3), vocab_size)

    rows = [SampleRow(-1, -1, temperature=0.8, top_k=40, top_p=0.9, key=key) for key in range(16)]
    logits = context.data.random(len(rows), 65536, scale=2)
    context.race(lambda backend: backend.sampler(65536), logits, sample_batch(rows))
