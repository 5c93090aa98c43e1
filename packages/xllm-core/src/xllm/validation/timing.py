"""The measurements that several stages share."""

import random

from xllm.bench.subjects import Subject
from xllm.validation.models import letters
from xllm.validation.stage import Finding, Job

_PROMPT_TOKENS = 32


def one_stream_rate(job: Job, subject: Subject) -> float:
    """Tokens a second in the better of two replies.

    The short prompt counts as one step. Timing from the first token would reward its late delivery.
    """
    tokens = 64 if job.small else 256
    rates = []
    for seed in range(2):
        timing = subject.complete(letters(random.Random(seed), _PROMPT_TOKENS), tokens)
        rates.append(timing.output_tokens / (timing.arrivals[-1] - timing.started))
    return max(rates)


def against(job: Job, name: str, value: float, baseline: str) -> Finding:
    """The ratio to an earlier finding, which is named `STAGE: NAME`."""
    if not job.earlier.get(baseline):
        stage, _, _ = baseline.partition(":")
        return Finding(name, status="skipped", detail=f"it needs the result of stage {stage}")
    return Finding(name, value / job.earlier[baseline])
