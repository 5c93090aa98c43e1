"""Runs a step on the device: forward, project, sample."""

import numpy as np
import torch
from attrs import frozen
from numpy.typing import NDArray
from torch import Tensor

from xllm.backend import Linear, SampleBatch, Sampled, Sampler
from xllm.engine.forward import Forward
from xllm.engine.request import Score
from xllm.engine.step import Step, StepResult
from xllm.engine.stream import CheckedStream


@frozen
class Runner:
    forward: Forward
    head: Linear
    sampler: Sampler
    stream: CheckedStream

    def __call__(self, step: Step) -> StepResult:
        with self.stream.scope():
            hidden = self.forward(step)
            sampled = [self.sampler(self.head(self._rows(hidden, rows)), batch) for rows, batch in step.samples]
            fetched = iter(self.stream.fetch(*(tensor for each in sampled for tensor in each)))
        result = StepResult([], [])
        for _, batch in step.samples:
            on_host = Sampled(*(next(fetched) for _ in Sampled._fields))
            result.tokens.extend(on_host.tokens.tolist())
            result.scores.extend(_scores(on_host, batch))
        return result

    def _rows(self, hidden: Tensor, rows: NDArray[np.int32]) -> Tensor:
        first, last = int(rows[0]), int(rows[-1])
        if last - first + 1 == len(rows):
            return hidden[first : last + 1]
        return hidden.index_select(0, self.stream.place(torch.from_numpy(rows), hidden.device))


def _scores(sampled: Sampled, batch: SampleBatch) -> list[Score | None]:
    if batch.most_logprobs < 0:
        return [None] * len(batch.logprobs)
    return [
        Score(token, logprob, list(zip(ids[:top], values[:top], strict=True))) if top >= 0 else None
        for top, token, logprob, ids, values in zip(
            batch.logprobs.tolist(), *(t.tolist() for t in sampled), strict=True
        )
    ]
