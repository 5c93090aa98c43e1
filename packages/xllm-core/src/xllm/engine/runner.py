"""The executor that runs steps on a device in this process."""

from collections.abc import Iterator

import numpy as np
import torch
from attrs import define, field
from numpy.typing import NDArray
from torch import Tensor

from xllm.backend import Linear, SampleBatch, Sampled, Sampler
from xllm.engine.forward import Forward
from xllm.engine.request import Score
from xllm.engine.sampling import padded
from xllm.engine.step import Results, Sampling, Step
from xllm.engine.stream import CheckedStream, Fetch


@define
class Runner:
    model: Forward
    head: Linear
    sampler: Sampler
    stream: CheckedStream
    static_shapes: bool
    _hidden: Tensor = field(init=False)
    _tokens: list[Tensor] = field(init=False, factory=list)
    _pending: tuple[list[Sampling], Fetch] = field(init=False)

    def forward(self, step: Step) -> None:
        with self.stream.scope():
            self._hidden = self.model(step, self._tokens)

    def sample(self, samplings: list[Sampling]) -> None:
        with self.stream.scope():
            sampled = [self._sample(*sampling) for sampling in samplings]
            self._tokens = [each.tokens for each in sampled]
            wanted = [
                each if batch.most_logprobs >= 0 else each[:1]
                for each, (_, batch) in zip(sampled, samplings, strict=True)
            ]
            self._pending = samplings, self.stream.start_fetch(*(tensor for each in wanted for tensor in each))

    def collect(self) -> Results:
        (samplings, fetch), results = self._pending, Results([], [])
        fetched = iter(self.stream.finish(fetch))
        for rows, batch in samplings:
            tokens = next(fetched).tolist()[: len(rows)]
            results.tokens.extend(tokens)
            results.scores.extend([None] * len(rows) if batch.most_logprobs < 0 else _scores(batch, tokens, fetched))
        return results

    def _sample(self, rows: NDArray[np.int32], batch: SampleBatch) -> Sampled:
        first, last, count = int(rows[0]), int(rows[-1]), len(rows)
        if self.static_shapes:
            count = max(1 << (count - 1).bit_length(), 8)
            rows, batch = np.resize(rows, count), padded(batch, count)
        elif last - first + 1 == count:
            return self.sampler(self.head(self._hidden[first : last + 1]), batch)
        indices = self.stream.place(torch.from_numpy(rows), self.model.device)
        return self.sampler(self.head(self._hidden.index_select(0, indices)), batch)


def _scores(batch: SampleBatch, tokens: list[int], fetched: Iterator[Tensor]) -> list[Score | None]:
    columns = [next(fetched).tolist() for _ in Sampled._fields[1:]]
    return [
        Score(token, logprob, list(zip(ids[:top], values[:top], strict=True))) if top >= 0 else None
        for top, token, logprob, ids, values in zip(batch.logprobs.tolist(), tokens, *columns, strict=False)
    ]
