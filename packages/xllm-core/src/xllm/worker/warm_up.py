"""Steps before serving: to capture graphs and compile kernels, and to measure memory."""

from collections.abc import Iterable
from itertools import cycle, islice

import numpy as np
from attrs import evolve
from PIL import Image

from xllm.backend import StepLimits, StepShape
from xllm.backend.cases import CaseData
from xllm.backend.graphs import TARGET_STATES
from xllm.engine.commands import NO_ROWS, Executor, Forward, Sample, Sampling
from xllm.engine.sampling import SampleRow, sample_batch
from xllm.engine.step import LOGIT_ROWS
from xllm.models.vision import Vision
from xllm.waits import waiting_for
from xllm.worker.dummy_steps import scratch_step
from xllm.worker.encoder_runner import run_pieces
from xllm.worker.graph_runner import GraphRunner
from xllm.worker.model_runner import ModelRunner
from xllm.worker.selfcheck.sampler import sample_rows
from xllm.worker.stream import CheckedStream

_SAMPLED_ROWS = (2, 8, 16, 32, 64, 128, LOGIT_ROWS)
_IMAGE_SIZE = 448, 448


def sampling_kinds(data: CaseData, vocab_size: int) -> list[SampleRow]:
    """A row for each way to sample: greedy, cut, masked, with logprobs and so on."""
    return [SampleRow(forced=-1, logprobs=-1), *sample_rows(data, vocab_size, 1)]


def run_largest_step(runner: ModelRunner, tokens: int, kinds: list[SampleRow]) -> None:
    """The step that takes the most memory. `kinds` is empty for a model that does not sample."""
    _forward(runner, StepShape(0, (tokens,)))
    _sample(runner, kinds, min(tokens, LOGIT_ROWS))


@waiting_for("Warming up")
def warm_up(runner: ModelRunner, kinds: list[SampleRow]) -> None:
    """Run the steps that the backend lists, each set of named inputs, and the sampler."""
    forward = runner.model
    limits = forward.limits
    # Long contexts read the whole scratch page, so it must hold numbers first.
    _forward(runner, StepShape(0, (limits.page_size,)))

    list_shapes = getattr(forward.graphs, "warm_up_shapes", _some_sizes)
    shapes = list(list_shapes(limits))
    with waiting_for("Compiling and capturing steps", len(shapes)) as wait:
        _run_shapes(runner, wait.track(shapes))
    _run_named_inputs(runner)

    most_rows = min(limits.tokens, LOGIT_ROWS)
    _forward(runner, StepShape(0, (most_rows,)))
    for kind in kinds:
        _sample(runner, [kind], 1)
    for rows in sorted({min(rows, most_rows) for rows in _SAMPLED_ROWS}):
        _sample(runner, kinds[:1], rows)
        _sample(runner, kinds, rows)


def warm_up_tower(vision: Vision, stream: CheckedStream) -> None:
    """Encode one tile of a blank image."""
    tiles = vision.prepare(Image.new("RGB", _IMAGE_SIZE)).tiles
    for _ in run_pieces(stream, vision.tower.encode(tiles[:1])):
        pass


def run_one_token(executor: Executor, forward: GraphRunner) -> None:
    """Compile and capture what decoding needs. It may run between an engine's steps."""
    greedy = sample_batch([SampleRow(forced=-1, logprobs=-1)])
    executor.submit(Forward(scratch_step(forward.model, forward.limits, StepShape(1))))
    executor.submit(Sample([Sampling(np.zeros(1, np.int32), greedy)], []))
    executor.collect()


def _some_sizes(limits: StepLimits) -> list[StepShape]:
    """For a backend that lists no steps, or runs this model eagerly."""
    sizes = {min(4**power, limits.tokens) for power in range(8)}
    decodes = {StepShape(min(size, limits.sequences)) for size in sizes}
    return [*sorted(decodes), *(StepShape(0, (size,)) for size in sorted(sizes))]


def _run_shapes(runner: ModelRunner, shapes: Iterable[StepShape]) -> None:
    """Of the steps that one graph would serve, only the first is run."""
    forward = runner.model
    seen = set()
    for shape in shapes:
        step = scratch_step(forward.model, forward.limits, shape)
        key = forward.graph_key(step)
        kind = shape._replace(context=0) if isinstance(key, str) else key
        if kind not in seen:
            seen.add(kind)
            runner.forward(step)
            if TARGET_STATES in forward.model.named_inputs:  # a draft head's other kind of step
                runner.forward(evolve(step, named={TARGET_STATES: NO_ROWS}))


def _run_named_inputs(runner: ModelRunner) -> None:
    forward = runner.model
    step = scratch_step(forward.model, forward.limits, StepShape(0, (2,)))
    absent = {name: NO_ROWS for name in forward.model.named_inputs if name not in step.named}
    if absent:
        runner.forward(evolve(step, named=absent | step.named))


def _forward(runner: ModelRunner, shape: StepShape) -> None:
    runner.forward(scratch_step(runner.model.model, runner.model.limits, shape))


def _sample(runner: ModelRunner, kinds: list[SampleRow], rows: int) -> None:
    """From the leading rows of the latest step, and wait for it."""
    samplings = []
    if kinds:
        batch = sample_batch(list(islice(cycle(kinds), rows)))
        samplings.append(Sampling(np.arange(rows, dtype=np.int32), batch))
    runner.sample(samplings, [])
    runner.collect()
