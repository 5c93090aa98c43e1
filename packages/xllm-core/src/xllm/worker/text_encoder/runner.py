"""A text encoder on a device: its forward pass, the pooling and the head."""

from array import array
from collections.abc import Iterable, Sequence
from itertools import accumulate, count
from typing import NamedTuple

import numpy as np
import torch
from attrs import define, field
from torch import Tensor

from xllm.backend import Bucket, Graphs, Linear, StepFunction, StepInputs, power_above
from xllm.config import EngineConfig
from xllm.console import log
from xllm.engine.messages import Request
from xllm.engine.stats import DeviceStats
from xllm.errors import describe
from xllm.models.text_encoder import SEQUENCE_STARTS, TOKEN_TYPES, TextEncoder
from xllm.worker.stream import CheckedStream
from xllm.worker.text_encoder.pooling import Rows, pool

LEAST_BUCKET = 16


class _Buffer(NamedTuple):
    """The device memory for all inputs of a step, which one copy fills."""

    values: Tensor
    inputs: StepInputs
    """Views of it, with all rows live."""


class _Graph(NamedTuple):
    buffer: _Buffer
    replay: StepFunction


@define(kw_only=True)
class TextEncoderRunner:
    """An `Encode`. Where the backend can, it captures a graph for each power of two of rows."""

    model: TextEncoder
    modes: Sequence[str]
    head: Sequence[Linear]
    stream: CheckedStream
    device: torch.device
    activation_dtype: torch.dtype
    static_shapes: bool
    config: EngineConfig
    stats: DeviceStats
    graphs: Graphs | None = None
    _captured: dict[int, _Graph | None] = field(factory=dict, init=False)
    """By their rows. `None` where capture has failed, which is not tried again."""

    def __call__(self, requests: list[Request]) -> Rows:
        starts = [0, *accumulate(len(request.prompt) for request in requests)]
        with self.stream.scope():
            hidden, inputs = self._forward(requests, starts)
            if inputs.stops_early:
                pooled = self._first_rows(hidden, inputs, requests, starts)
                return self._fetch(self._through_head(pooled))

            vectors = self._pool(self._fetch(hidden), requests, starts)
            if not self.head:
                return vectors
            return self._fetch(self._through_head(self._upload(vectors)))[: len(requests)]

    def _forward(self, requests: list[Request], starts: list[int]) -> tuple[Tensor, StepInputs]:
        """The hidden state of each row. More rows may follow, which mean nothing."""
        live = starts[-1]
        graph = self._graph_for(requests, starts)
        if isinstance(graph, str):
            self.stats.eager_steps[graph] += 1
            buffer = self._buffer(self._padded(live), self._padded(len(requests)))
            forward: StepFunction = self.model
        else:
            self.stats.graph_replays += 1
            buffer, forward = graph

        inputs = self._fill(buffer, requests, starts)
        return forward(inputs).hidden, inputs

    def _graph_for(self, requests: list[Request], starts: list[int]) -> _Graph | str:
        """The graph, or the reason to run eagerly."""
        if not self.config.enable_graph:
            return "disabled"
        if self.graphs is None:
            return "unsupported"
        if starts[-1] > self.config.max_tokens_for_graph_mode > 0:
            return "too_many_tokens"

        rows = power_above(starts[-1], least=LEAST_BUCKET)
        if rows not in self._captured:
            buffer = self._buffer(rows, sequences=rows)
            self._fill(buffer, requests, starts)  # capturing may run it
            self._captured[rows] = self._capture(self.graphs, buffer, Bucket(rows))
        return self._captured[rows] or "capture_failed"

    def _capture(self, graphs: Graphs, buffer: _Buffer, bucket: Bucket) -> _Graph | None:
        try:
            replay = graphs.capture(self.model, buffer.inputs, bucket)
        except Exception as error:
            message = "graph capture failed, so these steps run eagerly"
            log.warning(message, bucket=bucket, reason=describe(error))
            return None
        self.stats.graph_captures += 1
        return _Graph(buffer, replay)

    def _buffer(self, rows: int, sequences: int) -> _Buffer:
        values = torch.empty(3 * rows + sequences + 1, dtype=torch.int32, device=self.device)
        stops_early = tuple(self.modes) == ("cls",) and not self.static_shapes
        named = {TOKEN_TYPES: values[2 * rows : 3 * rows], SEQUENCE_STARTS: values[3 * rows :]}
        inputs = StepInputs(
            values[:rows], values[rows : 2 * rows], None, [], rows, named, stops_early
        )
        return _Buffer(values, inputs)

    def _fill(self, buffer: _Buffer, requests: list[Request], starts: list[int]) -> StepInputs:
        """The sequences that the buffer has to spare are empty."""
        tokens: list[int] = []
        positions: list[int] = []
        token_types: list[int] = []
        for request in requests:
            length = len(request.prompt)
            of_first_type = (self.model.token_types > 1 and request.second_text) or length
            tokens += request.prompt
            positions += _positions(request.prompt, self.model.padding_token)
            token_types += [0] * of_first_type + [1] * (length - of_first_type)

        live = len(tokens)
        padding = [0] * (buffer.inputs.live - live)
        values = tokens + padding + positions + padding + token_types + padding + starts
        values += [live] * (buffer.values.numel() - len(values))
        self.stream.upload(buffer.values, torch.frombuffer(array("i", values), dtype=torch.int32))
        return buffer.inputs._replace(live=live)

    def _first_rows(
        self, hidden: Tensor, inputs: StepInputs, requests: list[Request], starts: list[int]
    ) -> Tensor:
        pairs = zip(requests, starts, strict=False)
        rows = torch.tensor([start + request.pooled_from for request, start in pairs])
        return self.model.finish(
            hidden[: inputs.live], inputs, self.stream.to_device(rows, self.device)
        )

    def _pool(self, hidden: Rows, requests: list[Request], starts: list[int]) -> Rows:
        texts = zip(requests, starts, starts[1:], strict=False)
        return np.array(
            [pool(hidden[start:end], each.pooled_from, self.modes) for each, start, end in texts]
        )

    def _through_head(self, x: Tensor) -> Tensor:
        for op in self.head:
            x = op(x)
        return x

    def _upload(self, vectors: Rows) -> Tensor:
        padded = np.pad(vectors, [(0, self._padded(len(vectors)) - len(vectors)), (0, 0)])
        values = torch.from_numpy(padded).to(self.activation_dtype)
        return self.stream.to_device(values, self.device)

    def _fetch(self, values: Tensor) -> Rows:
        [fetched] = self.stream.fetch(values)
        return fetched.float().numpy()

    def _padded(self, size: int) -> int:
        return power_above(size, least=LEAST_BUCKET) if self.static_shapes else size


def _positions(tokens: list[int], padding_token: int | None) -> Iterable[int]:
    """As `EncoderDesign.padding_token` says."""
    if padding_token is None:
        return range(len(tokens))
    following = count(padding_token + 1)
    return [token if token == padding_token else next(following) for token in tokens]
