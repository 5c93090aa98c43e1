"""A model on a device: its forward pass, its head and the sampler."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import torch
from attrs import define, field
from numpy.typing import NDArray
from torch import Tensor

from xllm.backend import Linear, SampleBatch, Sampled, Sampler, power_above
from xllm.backend.graphs import ADAPTER_SLOTS, DRAFT_STATES, TARGET_STATES
from xllm.backend.reference.sampler import likeliest_allowed
from xllm.engine.commands import BeamRows, NamedRows, Results, Sampling, Step
from xllm.engine.messages import Candidate, Score
from xllm.engine.sampling import padded
from xllm.models.lora import Adapters, applying
from xllm.worker.graph_runner import GraphRunner
from xllm.worker.stream import CheckedStream, Fetch

_LEAST_STATIC_ROWS = 8


class _Uncollected(NamedTuple):
    """A call of `sample` whose results are on their way to the host."""

    samplings: list[Sampling]
    pooled_rows: int
    has_margins: bool
    fetch: Fetch


@define
class ModelRunner:
    """The `Runner` of a model that is loaded in this process."""

    model: GraphRunner
    head: Linear
    sampler: Sampler
    stream: CheckedStream
    static_shapes: bool
    adapters: Adapters | None = None
    head_graph: Linear | None = None
    """The head without adapters, if the backend can capture it."""
    _adapter_slots: NamedRows | None = field(init=False, default=None)
    """Of the latest step."""
    target: "ModelRunner | None" = field(default=None, kw_only=True)
    """For a draft head: the runner of the model whose steps it follows."""
    _hidden: Tensor = field(init=False)
    _sampled_tokens: list[Tensor] = field(init=False, factory=list)
    """Of the latest `sample`, on the device."""
    _uncollected: list[_Uncollected] = field(init=False, factory=list)

    def forward(self, step: Step) -> None:
        self._adapter_slots = step.named.get(ADAPTER_SLOTS)
        with self.stream.scope():
            source = self if step.state_rows is None else self._take_states(step, step.state_rows)
            self._hidden = self.model(step, source._sampled_tokens)
            self.model.on_device.clear()

    def sample(self, samplings: list[Sampling], pooled_rows: list[int]) -> None:
        with self.stream.scope():
            wanted = []
            if pooled_rows:
                hidden = self._hidden_rows(np.array(pooled_rows, np.int32))
                wanted.append(hidden.clone())  # the next replay overwrites the original

            self._sampled_tokens = []
            margins = None
            for sampling in samplings:
                logits = self._logits(sampling.rows)
                for beams in sampling.beams:
                    indices = self.stream.to_device(torch.from_numpy(beams.indices), logits.device)
                    wanted += likeliest_allowed(logits.index_select(0, indices), beams.batch)

                tokens, *scores, margins = self._draw(logits, sampling)
                self._sampled_tokens.append(tokens)
                wanted += [tokens] if margins is None else [tokens, margins]
                if sampling.batch.most_logprobs >= 0:
                    wanted += scores

            fetch = self.stream.start_fetch(*wanted)
            has_margins = margins is not None
            self._uncollected.append(_Uncollected(samplings, len(pooled_rows), has_margins, fetch))

    def collect(self) -> Results:
        uncollected = self._uncollected
        self._uncollected = []
        fetched = iter(self.stream.finish(*[each.fetch for each in uncollected]))

        results = Results()
        for samplings, pooled_rows, has_margins, _ in uncollected:
            if pooled_rows:
                results.hidden = next(fetched)[:pooled_rows].float().numpy()
            for rows, batch, beams in samplings:
                for each in beams:
                    results.candidates |= _read_candidates(each, len(results.tokens), fetched)
                tokens = next(fetched).tolist()[: len(rows)]
                results.tokens += tokens
                if has_margins:
                    results.margins += next(fetched).tolist()[: len(rows)]
                results.scores += _read_scores(batch, tokens, fetched)
        return results

    def _take_states(self, step: Step, rows: NDArray[np.int32]) -> "ModelRunner":
        """Give a draft head's step its states. Returns the runner whose step made them."""
        assert self.target is not None
        name = TARGET_STATES if TARGET_STATES in step.named else DRAFT_STATES
        source = self.target if name == TARGET_STATES else self
        self.model.on_device[name] = source._copied_rows(rows)  # a capture may overwrite them
        return source

    def _draw(self, logits: Tensor, sampling: Sampling) -> Sampled:
        batch = sampling.batch
        if self.static_shapes and len(logits) > len(sampling.rows):
            batch = padded(batch, len(logits))
        return self.sampler(logits, batch)

    def _logits(self, rows: NDArray[np.int32]) -> Tensor:
        hidden = self._hidden_rows(rows)
        slots = self._head_slots(rows, hidden.shape[0])
        if slots is None and self.head_graph:
            return self.head_graph(hidden)
        with applying(self.adapters, slots):
            return self.head(hidden)

    def _head_slots(self, rows: NDArray[np.int32], padded_rows: int) -> Tensor | None:
        """The adapters of the sampled rows, if the head needs them."""
        slots = self._adapter_slots
        if not (slots and len(slots.rows) and self.adapters and self.adapters.changes_head):
            return None
        of_rows = slots.values[np.resize(rows, padded_rows)]
        return self.stream.to_device(torch.from_numpy(of_rows), self.model.device)

    def _hidden_rows(self, rows: NDArray[np.int32]) -> Tensor:
        """`rows` rise. With static shapes, more rows follow."""
        first = int(rows[0])
        end = int(rows[-1]) + 1
        if end - first == len(rows) and not self.static_shapes:
            return self._hidden[first:end]
        return self._copied_rows(rows)

    def _copied_rows(self, rows: NDArray[np.int32]) -> Tensor:
        if self.static_shapes:
            rows = np.resize(rows, power_above(len(rows), least=_LEAST_STATIC_ROWS))
        indices = self.stream.to_device(torch.from_numpy(rows), self.model.device)
        return self._hidden.index_select(0, indices)


def _read_candidates(
    beams: BeamRows, first: int, fetched: Iterator[Tensor]
) -> dict[int, list[Candidate]]:
    """The results of `likeliest_allowed` are next in `fetched`. `first` is added to the indices."""
    columns = [next(fetched).tolist() for _ in Candidate._fields]
    rows = zip(beams.indices.tolist(), beams.batch.logprobs.tolist(), *columns, strict=True)
    return {first + index: list(map(Candidate, *row))[:count] for index, count, *row in rows}


def _read_scores(
    batch: SampleBatch, tokens: list[int], fetched: Iterator[Tensor]
) -> list[Score | None]:
    """If the batch asks for any, the other fields of its `Sampled` are next in `fetched`."""
    scores: list[Score | None] = [None] * len(tokens)
    if batch.most_logprobs < 0:
        return scores

    logprobs = next(fetched).tolist()
    top_tokens = next(fetched).tolist()
    top_logprobs = next(fetched).tolist()
    for row, count in enumerate(batch.logprobs.tolist()):
        if count >= 0:
            top = zip(top_tokens[row][:count], top_logprobs[row][:count], strict=True)
            scores[row] = Score(tokens[row], logprobs[row], list(top))
    return scores
