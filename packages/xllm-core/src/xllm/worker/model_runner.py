"""The executor that runs steps on a device in this process."""

from collections.abc import Iterator

import numpy as np
import torch
from attrs import define, field
from numpy.typing import NDArray
from torch import Tensor

from xllm.backend import Linear, SampleBatch, Sampled, Sampler
from xllm.backend.accelerator import power_above
from xllm.engine.messages import Score
from xllm.engine.sampling import padded
from xllm.engine.step import Results, Sampling, Step
from xllm.worker.graph_runner import GraphRunner
from xllm.worker.stream import CheckedStream, Fetch


@define
class ModelRunner:
    model: GraphRunner
    head: Linear
    sampler: Sampler
    stream: CheckedStream
    static_shapes: bool
    _hidden: Tensor = field(init=False)
    _tokens: list[Tensor] = field(init=False, factory=list)
    _pending: tuple[list[Sampling], int, Fetch] = field(init=False)

    def forward(self, step: Step) -> None:
        with self.stream.scope():
            self._hidden = self.model(step, self._tokens)

    def sample(self, samplings: list[Sampling], pooled_rows: list[int]) -> None:
        with self.stream.scope():
            wanted = (
                [self._rows(np.array(pooled_rows, np.int32)).clone()] if pooled_rows else []
            )  # outlives a replay
            self._tokens = []
            for rows, batch in samplings:
                logits = self.head(self._rows(rows))
                sampled = self.sampler(
                    logits, batch if len(logits) == len(rows) else padded(batch, len(logits))
                )
                self._tokens.append(sampled.tokens)
                wanted += sampled if batch.most_logprobs >= 0 else sampled[:1]
            self._pending = samplings, len(pooled_rows), self.stream.start_fetch(*wanted)

    def collect(self) -> Results:
        samplings, pooled, fetch = self._pending
        fetched = iter(self.stream.finish(fetch))
        results = Results([], [], next(fetched)[:pooled].float().numpy() if pooled else None)
        for rows, batch in samplings:
            tokens = next(fetched).tolist()[: len(rows)]
            results.tokens.extend(tokens)
            results.scores.extend(
                [None] * len(rows) if batch.most_logprobs < 0 else _scores(batch, tokens, fetched)
            )
        return results

    def _rows(self, rows: NDArray[np.int32]) -> Tensor:
        first, last, count = int(rows[0]), int(rows[-1]), len(rows)
        if self.static_shapes:
            rows = np.resize(rows, power_above(count, least=8))
        elif last - first + 1 == count:
            return self._hidden[first : last + 1]
        return self._hidden.index_select(
            0, self.stream.place(torch.from_numpy(rows), self.model.device)
        )


def _scores(batch: SampleBatch, tokens: list[int], fetched: Iterator[Tensor]) -> list[Score | None]:
    columns = [next(fetched).tolist() for _ in Sampled._fields[1:]]
    return [
        Score(token, logprob, list(zip(ids[:top], values[:top], strict=True))) if top >= 0 else None
        for top, token, logprob, ids, values in zip(
            batch.logprobs.tolist(), tokens, *columns, strict=False
        )
    ]
