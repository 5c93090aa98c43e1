"""The engine over a stand-in device that checks every page it is told to read."""

import random
import subprocess
import sys
import zlib
from collections import Counter, defaultdict

from hypothesis import given, settings
from hypothesis import strategies as st

from xllm import SamplingParams
from xllm.engine.admission import Admission
from xllm.engine.core import Engine
from xllm.engine.pages import PagePool
from xllm.engine.request import Score
from xllm.engine.scheduler import Policy, Scheduler
from xllm.engine.step import Results

PAGE = 4


def successor(tokens):
    return zlib.crc32(bytes(tokens)) % 3


class Device:
    """Its keys are the tokens themselves, so a wrong or stale page changes the answer."""

    def __init__(self):
        self.slots, self.steps, self.calls = {}, [], []

    def forward(self, step):
        self.calls.append("forward")
        layout = step.layout
        contexts = self.contexts = []
        for row, place in step.carried.T:
            step.tokens[row] = self.results.tokens[place]
        assert len(set(layout.slots)) == len(layout.slots) > 0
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


class Rig:
    def __init__(self, pages=100, max_tokens=64, max_sequences=64, max_chunk=64, prefix_cache=True, overlap=False):
        self.policy = Policy(
            page_size=PAGE,
            max_tokens=max_tokens,
            max_sequences=max_sequences,
            max_chunk=max_chunk,
            prefix_cache=prefix_cache,
            max_prompt_beside_streams=64,
        )
        self.device, self.scheduler = Device(), Scheduler(PagePool(pages), self.policy)
        self.engine, self.events = Engine(self.scheduler, self.device, overlap=overlap), defaultdict(list)
        self.admission = Admission(
            vocab_size=256,
            context=999,
            pool_tokens=pages * PAGE,
            eos_tokens=frozenset(),
            sampling_defaults={},
            seeds=random.Random(0),
        )

    def add(self, prompt, max_tokens=1, **params):
        request = self.admission.admit(list(prompt), SamplingParams(max_tokens=max_tokens, **params))
        self.engine.add(request)
        return request

    def step(self):
        events = self.engine.step() if self.engine.requests else []
        for event in events:
            self.events[event.request_id, event.choice].append(event)
        lanes, pool = self.scheduler.lanes.values(), self.scheduler.pool
        assert pool.holders == Counter(page for lane in lanes for each in lane.running for page in each.pages)
        assert pool.free + len(pool.holders) == pool.size
        assert not any(each.pages for lane in lanes for each in lane.waiting)
        return [event.request_id for event in events]

    def finish(self):
        for _ in range(5000):
            if not self.engine.requests:
                return
            self.step()
        raise AssertionError("the engine is stuck")


requests = st.fixed_dictionaries(
    {
        "prompt": st.tuples(st.integers(0, 16), st.lists(st.integers(0, 1), min_size=1, max_size=8)).map(
            lambda parts: [7] * parts[0] + parts[1]
        ),
        "max_tokens": st.integers(0, 12),
        "n": st.integers(1, 3),
        "prompt_logprobs": st.sampled_from([None, None, 0]),
        "priority": st.sampled_from(["NORMAL", "NORMAL", "HIGH", "LOW"]),
        "offline": st.sampled_from([False, False, True]),
    }
)


@settings(max_examples=500)
@given(
    rig=st.builds(
        Rig,
        pages=st.integers(9, 20),
        max_tokens=st.integers(1, 40),
        max_sequences=st.integers(1, 8),
        max_chunk=st.none() | st.integers(1, 40),
        prefix_cache=st.booleans(),
        overlap=st.booleans(),
    ),
    script=st.lists(
        st.tuples(requests, st.integers(0, 4), st.none() | st.none() | st.integers(0, 20)), min_size=1, max_size=10
    ),
)
def test_every_request_gets_its_own_answer_and_no_page_leaks(rig, script):
    admitted, aborted = [], set()
    for request, steps, victim in script:
        admitted.append(rig.add(**request))
        for _ in range(steps):
            rig.step()
        if victim is not None and victim < len(admitted):
            aborted.add(admitted[victim].id)
            rig.engine.abort(admitted[victim].id)
    rig.finish()

    assert rig.scheduler.pool.free == rig.scheduler.pool.size
    assert not rig.scheduler.preempted
    for counts in rig.device.steps:
        assert len(counts) <= rig.policy.max_sequences
        if rig.policy.max_chunk:
            assert sum(counts) <= rig.policy.max_tokens
            assert max(counts) <= rig.policy.max_chunk
    for request in (each for each in admitted if each.id not in aborted):
        expected = list(request.prompt)
        for _ in range(request.max_tokens):
            expected.append(successor(expected))
        for choice in range(request.params.n):
            events = rig.events[request.id, choice]
            assert request.prompt + [event.token for event in events if event.token is not None] == expected
            assert [event.finish_reason for event in events] == [None] * (len(events) - 1) + ["length"]
            assert events[-1].cached_tokens < len(request.prompt)
        if request.params.prompt_logprobs is not None:
            scores = rig.events[request.id, 0][0].prompt_scores
            assert scores == [(token, successor(request.prompt[:i]), []) for i, token in enumerate(request.prompt) if i]


def test_a_prefix_that_arrives_in_a_crowd_is_computed_once():
    for max_chunk in (64, 8):
        rig = Rig(max_chunk=max_chunk)
        for last in range(5):
            rig.add([9] * 40 + [last])
        rig.finish()
        assert sum(map(sum, rig.device.steps)) == 40 + 5


def test_the_end_of_the_oldest_prefix_is_evicted_first():
    rig = Rig(pages=6)
    for prompt in ([1] * 13, [2] * 13, [1] * 13):
        last = rig.add(prompt)
        rig.finish()
    assert rig.events[last.id, 0][0].cached_tokens == 8


def test_a_long_prompt_does_not_keep_a_running_sequence_out_of_a_step():
    rig = Rig(max_tokens=16)
    stream = rig.add([1], 20)
    rig.step()
    rig.add([2] * 100)
    assert [stream.id in rig.step() for _ in range(6)] == [True] * 6


def test_higher_priorities_go_first_and_offline_last():
    rig = Rig(max_sequences=1)
    ranks = [{"offline": True, "priority": "HIGH"}, {"priority": "LOW"}, {}, {"priority": "HIGH"}]
    ids = [rig.add([1], **rank).id for rank in ranks]
    assert [rig.step()[0] for _ in ids] == ids[::-1]


def test_offline_work_gives_its_pages_to_online_work():
    rig = Rig(pages=10)
    offline = rig.add([1] * 30, 8, offline=True)
    rig.step()
    online = rig.add([2] * 30, 3)
    assert [rig.step() for _ in range(3)] == [[online.id]] * 3
    rig.finish()
    assert (len(rig.events[offline.id, 0]), rig.scheduler.preemptions) == (8, 1)


def test_offline_work_takes_a_small_share_of_a_step_with_online_work():
    rig = Rig()
    rig.add([1] * 200, offline=True)
    rig.add([2], 2)
    rig.finish()
    assert rig.device.steps[:3] == [[1, 4], [1, 4], [64]]


def test_with_overlap_a_step_is_queued_before_the_last_is_waited_for_and_none_is_wasted():
    rig = Rig(overlap=True)
    rig.add([1, 2], 3, frequency_penalty=1)
    rig.finish()
    assert rig.device.calls == ["forward", "sample", *["forward", "collect", "sample"] * 2, "collect"]


def test_the_scheduler_needs_no_torch():
    code = "import sys, xllm.engine.core; assert 'torch' not in sys.modules"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0
