"""The engine over a stand-in device that checks every page it is told to read."""

import random
import zlib
from collections import Counter, defaultdict

from xllm import SamplingParams
from xllm.engine.admission import Admission
from xllm.engine.cache.pages import PagePool
from xllm.engine.core import Engine
from xllm.engine.messages import Score
from xllm.engine.scheduler import Policy, Scheduler
from xllm.engine.speculation.proposers import Cost, Offer
from xllm.engine.speculation.speculator import Speculator
from xllm.engine.stats import DeviceStats
from xllm.engine.step import Results

PAGE = 4


def successor(tokens):
    return zlib.crc32(bytes(list(tokens))) % 3


class Device:
    """Its keys are the tokens themselves, so a wrong or stale page changes the answer."""

    def __init__(self, drafts=False):
        self.slots, self.steps, self.calls = {}, [], []
        self.drafts = drafts
        """A draft model may fill a shared page for two sequences at once."""

    def forward(self, step):
        self.calls.append("forward")
        layout = step.layout
        contexts = self.contexts = []
        for row, place in step.carried.T:
            step.tokens[row] = self.results.tokens[place]
        assert len(set(layout.slots)) == len(layout.slots) > 0 or self.drafts
        assert layout.pages.min() > 0
        self.slots.update(zip(layout.slots.tolist(), step.tokens.tolist(), strict=True))
        self.steps.append((layout.query_starts[1:] - layout.query_starts[:-1]).tolist())
        for i, count in enumerate(self.steps[-1]):
            pages, length = layout.pages[layout.page_starts[i] :], layout.context_lengths[i]
            context = [self.slots[pages[p // PAGE] * PAGE + p % PAGE] for p in range(length)]
            contexts += [context[:end] for end in range(length - count + 1, length + 1)]

    def sample(self, samplings, pooled_rows):
        self.calls.append("sample")
        self.results = Results([], [])
        for rows, batch in samplings:
            for row, forced in zip(rows, batch.forced.tolist(), strict=True):
                token = successor(self.contexts[row])
                self.results.tokens.append(token if forced < 0 else forced)
                self.results.scores.append(Score(self.results.tokens[-1], token, []))

    def collect(self):
        self.calls.append("collect")
        return self.results


class Oracle:
    """A proposer that is right in this share of its guesses."""

    cost = Cost(0.3, 0.3)

    def __init__(self, right):
        self._right, self._random = right, random.Random(0)

    def offer(self, sequence):
        return Offer(64, 0.7)

    def propose(self, counts):
        for sequence, count in counts.items():
            for _ in range(count):
                sequence.guess(successor(sequence.tokens) + (self._random.random() >= self._right))


class Rig:
    def __init__(
        self,
        pages=100,
        max_tokens=64,
        max_sequences=64,
        max_chunk=64,
        prefix_cache=True,
        overlap=False,
        beside_streams=64,
        device=None,
        proposers=None,
        adaptive=False,
        **pacing,
    ):
        self.policy = Policy(
            page_size=PAGE,
            max_tokens=max_tokens,
            max_sequences=max_sequences,
            max_chunk=max_chunk,
            prefix_cache=prefix_cache,
            max_prompt_beside_streams=beside_streams,
        )
        self.device, self.scheduler = device or Device(), Scheduler(PagePool(pages), self.policy)
        self.stats, proposers = DeviceStats(), proposers(self) if callable(proposers) else proposers
        guessing = {
            "proposers": proposers,
            "most": 5,
            "adaptive": adaptive,
            "stats": self.stats,
            **pacing,
        }
        speculator = proposers and Speculator(scheduler=self.scheduler, **guessing)
        self.engine = Engine(self.scheduler, self.device, overlap=overlap, speculator=speculator)
        self.events = defaultdict(list)
        self.admission = Admission(
            vocab_size=256,
            context=999,
            pool_tokens=pages * PAGE,
            eos_tokens=frozenset(),
            sampling_defaults={},
            seeds=random.Random(0),
        )

    def add(self, prompt, max_tokens=1, **params):
        request = self.admission.admit(
            list(prompt), SamplingParams(max_tokens=max_tokens, **params)
        )
        self.engine.add(request)
        return request

    def step(self):
        events = self.engine.step() if self.engine.requests else []
        for event in events:
            self.events[event.request_id, event.choice].append(event)
        lanes, pool = self.scheduler.lanes.values(), self.scheduler.pool
        assert pool.holders == Counter(
            page for lane in lanes for each in lane.running for page in each.pages
        )
        assert pool.free + len(pool.holders) == pool.size
        assert not any(each.pages for lane in lanes for each in lane.waiting)
        return [event.request_id for event in events]

    def finish(self):
        for _ in range(5000):
            if not self.engine.requests:
                return
            self.step()
        raise AssertionError("the engine is stuck")
