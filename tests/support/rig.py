"""The engine over a stand-in executor that checks every page it is told to read."""

import random
import zlib
from collections import Counter, defaultdict
from itertools import chain

import numpy as np

from xllm import SamplingParams
from xllm.backend import state_plan
from xllm.engine.admission import Admission
from xllm.engine.cache.layout import CacheLayout, GroupSpec
from xllm.engine.cache.pages import PagePool
from xllm.engine.cache.states import StateStore
from xllm.engine.commands import Results
from xllm.engine.core import Engine
from xllm.engine.messages import Score
from xllm.engine.scheduler import Policy, Scheduler
from xllm.engine.speculation.proposers import Cost, Offer
from xllm.engine.speculation.speculator import Speculator
from xllm.engine.stats import DeviceStats
from xllm.worker.executor import LocalExecutor

PAGE = 4
LOG_ROWS = 4
TURN_END = 9


def successor(tokens):
    """The token that the stand-in samples after these."""
    return zlib.crc32(bytes(list(tokens))) % 3


def visible(tokens, windows):
    """What cache groups with these windows see of the tokens, one group after the other."""
    return [token for window in windows for token in tokens[-(window or 0) :]]


class StandIn:
    """An executor whose keys are the tokens themselves, so a stale page changes the answer."""

    def __init__(self, drafts=False, windows=(None,)):
        self.windows = windows
        self.drafts = drafts
        """A draft model may fill a shared page for two sequences at once."""
        self.slots = {}
        self.states = {}
        """For each slot of a recurrent state: the tokens that are settled, and those logged."""
        self.steps = []
        """For each step, the tokens of each sequence."""
        self.calls = []
        self.results = Results()

    def forward(self, step):
        self.calls.append("forward")
        for row, index in step.carried.T:
            step.tokens[row] = self.sampled[index]
        for group, layout in enumerate(step.layouts):
            self._store(group, layout, step.tokens.tolist())

        counts = np.diff(step.layouts[0].query_starts).tolist()
        self.steps.append(counts)
        groups = enumerate(zip(step.layouts, self.windows, strict=True))
        seen = [self._read(group, layout, window) for group, (layout, window) in groups]
        self.contexts = [list(chain.from_iterable(of_row)) for of_row in zip(*seen, strict=True)]
        if state_plan.STATE_PLAN in step.named:
            self._recur(step)

    def _recur(self, step):
        """A state is all the tokens that it has seen, which must be those that attention sees."""
        plan = step.named[state_plan.STATE_PLAN].values.tolist()
        read = set()
        written = []
        for first in step.layouts[0].query_starts[:-1].tolist():
            rows = plan[first : first + plan[first][state_plan.LATER] + 1]
            source, replayed, target, settled, early, early_after = rows[0][state_plan.SOURCE :]
            before, log = self.states[source] if source else ([], [])
            run = log[:replayed] + step.tokens[first : first + len(rows)].tolist()
            assert len(run) == replayed + len(rows)
            assert settled >= replayed or (settled == 0 and source == target)
            assert len(run) - settled <= LOG_ROWS
            assert len(before + run) == step.layouts[0].positions[first] + len(rows)
            last_context = self.contexts[first + len(rows) - 1]
            assert visible(before + run, self.windows) == last_context

            copies = [(early, early_after)]
            copies += [(row[state_plan.SNAPSHOT], replayed + i) for i, row in enumerate(rows, 1)]
            written += [(slot, (before + run[:after], [])) for slot, after in copies if slot]
            written.append((target, (before + run[:settled], run[settled:])))
            if source != target:
                read.add(source)

        assert len(dict(written)) == len(written)
        assert not dict(written).keys() & {0, *read}
        self.states.update(written)

    def _store(self, group, layout, tokens):
        assert len(layout.slots) > 0
        assert len(set(layout.slots)) == len(layout.slots) or self.drafts
        assert layout.pages.min() > 0
        for slot, token in zip(layout.slots.tolist(), tokens, strict=True):
            self.slots[slot] = group, token

    def _read(self, group, layout, window):
        """The tokens that each row sees. Like a plain kernel, it reads freed entries too."""
        seen = []
        for i, length in enumerate(layout.context_lengths.tolist()):
            pages = layout.pages[layout.page_starts[i] : layout.page_starts[i + 1]].tolist()
            stored = [self.slots[pages[p // PAGE] * PAGE + p % PAGE] for p in range(length)]
            writers, context = zip(*stored, strict=True)
            assert set(writers) == {group}

            count = layout.query_starts[i + 1] - layout.query_starts[i]
            ends = range(length - count + 1, length + 1)
            seen += [visible(context[:end], [window]) for end in ends]
        return seen

    def sample(self, samplings, pooled_rows):
        self.calls.append("sample")
        self.sampled = []
        for rows, batch, _ in samplings:
            for row, forced in zip(rows, batch.forced.tolist(), strict=True):
                sampled = successor(self.contexts[row])
                token = sampled if forced < 0 else forced
                self.sampled.append(token)
                self.results.tokens.append(token)
                self.results.scores.append(Score(token, sampled, []))

    def collect(self):
        self.calls.append("collect")
        results = self.results
        self.results = Results()
        return results


class Oracle:
    """A proposer that is right in a given share of its draft tokens."""

    cost = Cost(0.3, 0.3)

    def __init__(self, right):
        self._right = right
        self._random = random.Random(0)

    def offer(self, sequence):
        return Offer(64, 0.7)

    def propose(self, offers):
        for sequence, offer in offers.items():
            for _ in range(offer.tokens):
                is_wrong = self._random.random() >= self._right
                sequence.add_draft(successor(sequence.tokens) + is_wrong)

    def settle(self, sequence, accepted):
        pass


class Rig:
    """An engine over a `StandIn`, whose accounts are checked after every step."""

    def __init__(
        self,
        pages=100,
        max_tokens=64,
        max_sequences=64,
        max_chunk=64,
        prefix_cache=True,
        overlap=False,
        beside_streams=64,
        growth=None,
        executor=None,
        proposers=None,
        adaptive=False,
        windows=(None,),
        slots=0,
        lookahead=0,
        deadlines=False,
        **pacing,
    ):
        self.policy = Policy(
            page_size=PAGE,
            max_tokens=max_tokens,
            max_sequences=max_sequences,
            max_chunk=max_chunk,
            prefix_cache=prefix_cache,
            max_prompt_beside_streams=beside_streams,
            deadlines=deadlines,
        )
        self.executor = executor or StandIn(windows=windows)
        self.pool = PagePool(pages, growth)
        self.states = None
        if slots:
            self.states = StateStore(
                pool=PagePool(slots, growth),
                page_size=PAGE,
                log_rows=LOG_ROWS,
                takes_snapshots=prefix_cache,
                turn_ends=[TURN_END],
            )
        groups = [GroupSpec(self.pool, window, lookahead) for window in windows]
        self.scheduler = Scheduler(CacheLayout(groups, self.states), self.policy, self.now)
        self.stats = DeviceStats()

        speculator = None
        if proposers:
            speculator = Speculator(
                scheduler=self.scheduler,
                proposers=proposers(self) if callable(proposers) else proposers,
                most=5,
                adaptive=adaptive,
                stats=self.stats,
                **pacing,
            )
        self.engine = Engine(
            self.scheduler, LocalExecutor(self.executor), overlap=overlap, speculator=speculator
        )
        self.events = defaultdict(list)
        self.admission = Admission(
            vocab_size=256,
            context=9999,
            pool_tokens=self.scheduler.cache.longest_sequence(9999),
            eos_tokens=frozenset(),
            sampling_defaults={},
            seeds=random.Random(0),
        )

    def now(self):
        """The scheduler's clock: a step takes 10 ms, and 1 ms for each token."""
        return sum(10 + sum(counts) for counts in self.executor.steps) / 1000

    def request(self, prompt, max_tokens=1, **params):
        return self.admission.admit(list(prompt), SamplingParams(max_tokens=max_tokens, **params))

    def add(self, prompt, max_tokens=1, **params):
        [request] = self.add_together([prompt], max_tokens, **params)
        return request

    def add_together(self, prompts, max_tokens=1, **params):
        """Submit them in one call."""
        requests = [self.request(prompt, max_tokens, **params) for prompt in prompts]
        self.engine.add(*requests)
        return requests

    def step(self):
        """Returns the request id of each event."""
        events = self.engine.step() if self.engine.requests else []
        for event in events:
            self.events[event.request_id, event.choice].append(event)

        queues = self.scheduler.queues.values()
        running = [sequence for queue in queues for sequence in queue.running]
        tables = [table for sequence in running for table in sequence.tables]
        held = Counter(page for table in tables for page in set(table))
        assert self.pool.holders == held
        if self.states:
            slots = Counter(slot for sequence in running for slot in sequence.state.held)
            assert self.states.pool.holders == slots
        assert not any(sequence.tables for queue in queues for sequence in queue.line)
        return [event.request_id for event in events]

    def steps_until_done(self, request):
        for count in range(5000):
            if request.id not in self.engine.requests:
                return count
            self.step()
        raise AssertionError("the engine is stuck")

    def finish(self):
        for choices in list(self.engine.requests.values()):
            self.steps_until_done(choices.request)
