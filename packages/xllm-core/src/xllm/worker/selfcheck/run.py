"""The course of the start-up check: collectives, each op as it is made, and then the graphs."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

import torch
from torch import Tensor

from xllm.backend.active import Backend
from xllm.console import log
from xllm.engine.commands import Step
from xllm.errors import BackendError
from xllm.worker.dummy_steps import sequence_step
from xllm.worker.graph_runner import GraphRunner
from xllm.worker.loader import Ranks, gatherer
from xllm.worker.selfcheck.compare import Comparison, Mismatch
from xllm.worker.selfcheck.kernels import KernelChooser
from xllm.worker.selfcheck.verdicts import Verdict, VerdictCache

_TOKENS = 4
_NARROW_REPLAY_TOLERANCE = 0.2  # padding changes the rounding, and that adds up over the layers


class SelfCheck:
    """One rank's start-up check. All ranks make the same calls."""

    def __init__(self, backend: Backend, ranks: Ranks | None) -> None:
        self._backend = backend
        self._ranks = ranks
        self._gather = gatherer(ranks)
        self._cache = VerdictCache(backend)
        self._chooser = KernelChooser(backend, self._cache, ranks.settle if ranks else None)

    @contextmanager
    def loading(self, hidden_size: int) -> Iterator[None]:
        """Ops that are made within this are checked, and those that fail are replaced."""
        if self._ranks and "collectives" not in self._backend.declined:
            self._check_collectives(self._ranks, hidden_size)

        unchecked = self._backend.choose
        self._backend.choose = self._chooser
        try:
            yield
        finally:
            self._backend.choose = unchecked

    def graphs(self, runners: list[GraphRunner], model_type: str) -> None:
        """Take the runners' graphs away unless a replay gives what an eager step gives."""
        kernels = {subject: each.chosen for subject, each in self._chooser.verdicts.items()}
        subject = repr(("graphs", model_type, kernels, self._ranks and self._ranks.shard))

        verdict = self._cache.read(subject)
        if any(self._gather(verdict is None)) or verdict is None:
            comparison = Comparison(self._backend)
            verdict = _replay_verdict(comparison, runners[0])
            if comparison.conclusive:
                self._cache.write(subject, verdict)

        if reason := next(filter(None, self._gather(verdict.wrong.get("graphs"))), None):
            log.warning("graphs failed their start-up check, so steps run eagerly", reason=reason)
            self._backend.failed_checks.add("graphs")
            for runner in runners:
                runner.free_graphs()
                runner.graphs = None

    def _check_collectives(self, ranks: Ranks, width: int) -> None:
        """Stop if a sum or a gather is wrong. This is too quick to be worth caching."""
        comparison = Comparison(self._backend)
        tolerance = comparison.allowed(ranks.collectives)
        terms = comparison.data.random(ranks.shard.size, 3, width)
        own = terms[ranks.shard.rank]
        [total] = comparison.run(ranks.collectives.sum, own)
        [joined] = comparison.run(ranks.collectives.gather, own, [width] * len(terms))
        try:
            comparison.compare_rows(total, terms.sum(0), tolerance)
            comparison.compare_rows(joined, torch.cat([*terms], dim=1), tolerance)
        except Mismatch as wrong:
            raise BackendError(f"the op collectives failed its start-up check: {wrong}") from None


def _replay_verdict(comparison: Comparison, runner: GraphRunner) -> Verdict:
    """The replay has another token, position and context than the capture had."""
    length = min(_TOKENS, runner.limits.context, runner.limits.page_size)
    tokens = comparison.data.integers(runner.model.vocab_size, length).tolist()
    if length == 1:
        comparison.conclusive = False
        return Verdict()

    def step(start: int, end: int) -> Step:
        return sequence_step(runner.model, runner.limits.page_size, tokens[start:end], end)

    def last_hidden(run: Callable[[Step, list[Tensor]], Tensor]) -> Tensor:
        runner.eagerly(step(0, length - 1), [])
        [hidden] = comparison.stream.fetch(run(step(length - 1, length), [])[:1].clone())
        return hidden

    with comparison.stream.scope():
        runner(step(0, 1), [])
        replays = runner.stats.graph_replays
        replayed = last_hidden(runner)
        expected = last_hidden(runner.eagerly)

    comparison.conclusive = runner.stats.graph_replays > replays
    is_narrow = comparison.target.activation_dtype != torch.float32
    try:
        tolerance = _NARROW_REPLAY_TOLERANCE if is_narrow else comparison.allowed(runner)
        comparison.compare_rows(replayed, expected, tolerance)
    except Mismatch as mismatch:
        return Verdict(wrong={"graphs": f"a replay {mismatch}"})
    return Verdict()
