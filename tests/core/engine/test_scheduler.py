"""Scheduling, over a stand-in executor."""

import subprocess
import sys

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from support.rig import PAGE, Oracle, Rig, StandIn, successor, visible
from xllm.backend import ceil_div
from xllm.engine.cache.pages import Growth
from xllm.engine.speculation.proposers import Cost, DraftModel, PromptLookup
from xllm.worker.executor import LocalExecutor


def perfect_draft(rig, synchronous=True):
    """It has a cache of its own, unless the model has windows: then it is a copy."""
    runner = StandIn(drafts=True, windows=rig.executor.windows)
    is_copy = any(runner.windows)
    if is_copy:
        runner.slots = rig.executor.slots
        runner.states = rig.executor.states
    elif rig.states:
        rig.states.serves_draft_model = True
    draft = DraftModel(
        executor=LocalExecutor(runner),
        policy=rig.policy,
        vocab_size=256,
        shares_cache=is_copy,
        synchronous=synchronous,
        chance=1,
        cost=Cost(0, 0),
    )
    return {"perfect": draft}


PROPOSERS = [
    None,
    None,
    lambda rig: {"oracle": Oracle(0.7)},
    lambda rig: {"lookup": PromptLookup()},
    perfect_draft,
    lambda rig: perfect_draft(rig, synchronous=False),
]

prompts = st.builds(
    lambda shared, own: [7] * shared + own,
    st.integers(0, 16),
    st.lists(st.integers(0, 1), min_size=1, max_size=8),
)
calls = st.fixed_dictionaries(
    {
        "prompts": st.lists(prompts, min_size=1, max_size=4),
        "max_tokens": st.integers(0, 12),
        "n": st.integers(1, 3),
        "prompt_logprobs": st.sampled_from([None, None, 0]),
        "priority": st.sampled_from(["NORMAL", "NORMAL", "HIGH", "LOW"]),
        "offline": st.sampled_from([False, False, True]),
    }
)


def make_rig(spare_pages, windows, **settings):
    """With room for at least the longest request, which has 9 pages."""
    slides = settings["max_chunk"] is not None
    least = sum(ceil_div(window, PAGE) + 1 if window and slides else 9 for window in windows)
    return Rig(pages=least + spare_pages, windows=windows, **settings)


rigs = st.builds(
    make_rig,
    spare_pages=st.integers(0, 21),
    windows=st.sampled_from([(None,), (None,), (1,), (6,), (None, 5, 5), (10, 3)]),
    slots=st.sampled_from([0, 0, 0, 2, 3, 7, 30]),
    max_tokens=st.integers(1, 40),
    max_sequences=st.integers(1, 12),
    max_chunk=st.none() | st.integers(1, 40),
    prefix_cache=st.booleans(),
    overlap=st.booleans(),
    beside_streams=st.integers(1, 40),
    growth=st.sampled_from([None, Growth(lambda: 99, 2)]),
    proposers=st.sampled_from(PROPOSERS),
)
victims = st.none() | st.none() | st.integers(0, 20)


def check_answer(rig, request):
    windows = rig.executor.windows
    expected = list(request.prompt)
    for _ in range(request.max_tokens):
        expected.append(successor(visible(expected, windows)))

    for choice in range(request.params.n):
        events = rig.events[request.id, choice]
        tokens = [event.token for event in events if event.token is not None]
        assert request.prompt + tokens == expected
        assert not any(event.finish_reason for event in events[:-1])
        assert events[-1].finish_reason == "length"
        assert events[-1].cached_tokens < len(request.prompt)

    if request.params.prompt_logprobs is not None:
        prompt = request.prompt
        scores = [
            (prompt[i], successor(visible(prompt[:i], windows)), []) for i in range(1, len(prompt))
        ]
        assert rig.events[request.id, 0][0].prompt_scores == scores


@settings(max_examples=500)
@given(rigs, st.lists(st.tuples(calls, st.integers(0, 4), victims), min_size=1, max_size=8))
def test_every_request_gets_its_own_answer_and_no_page_leaks(rig, script):
    requests = []
    for call, steps, victim in script:
        requests += rig.add_together(**call)
        for _ in range(steps):
            rig.step()
        if victim is not None and victim < len(requests):
            rig.scheduler.finish(requests.pop(victim).id)
    rig.finish()

    assert not rig.pool.holders
    assert not rig.scheduler.preempted
    assert rig.scheduler.waiting == 0
    assert not any(queue.jobs or queue.line for queue in rig.scheduler.queues.values())
    assert rig.stats.accepted_tokens["perfect"] == rig.stats.draft_tokens["perfect"]
    for counts in rig.executor.steps:
        assert len(counts) <= rig.policy.max_sequences
        if rig.policy.max_chunk:
            assert sum(counts) <= rig.policy.max_tokens
            assert max(counts) <= rig.policy.max_chunk
    for request in requests:
        check_answer(rig, request)


@pytest.mark.parametrize("max_chunk", [64, 8])
def test_a_prefix_that_arrives_in_a_crowd_is_computed_once(max_chunk):
    rig = Rig(max_chunk=max_chunk)
    for last in range(5):
        rig.add([9] * 40 + [last])
    rig.finish()
    assert sum(map(sum, rig.executor.steps)) == 40 + 5


def test_requests_share_cached_pages_only_if_their_salts_are_equal():
    rig = Rig()
    salts = [None, "None", "'None'", "a", "b"]
    for expected in (0, 8):
        for salt in salts:
            request = rig.add([1] * 9, cache_salt=salt)
            rig.finish()
            assert rig.events[request.id, 0][0].cached_tokens == expected


@pytest.mark.parametrize("overlap", [False, True])
@pytest.mark.parametrize("proposers", [None, perfect_draft])
@pytest.mark.parametrize("length", range(45, 51))
def test_the_next_turn_finds_every_full_page_of_the_reply(overlap, proposers, length):
    rig = Rig(overlap=overlap, proposers=proposers)
    first = rig.add([1] * 4, length)
    rig.finish()

    history = first.prompt + [event.token for event in rig.events[first.id, 0]]
    second = rig.add([*history, 9])
    rig.finish()
    assert rig.events[second.id, 0][0].cached_tokens == (len(history) - 1) // 4 * 4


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


def test_a_long_prompt_takes_small_steps_only_while_a_stream_waits():
    rig = Rig(beside_streams=8)
    rig.add([1], 3)
    rig.step()
    rig.add([2] * 100)
    rig.finish()
    assert rig.executor.steps[1:] == [[1, 8], [1, 8], [64], [20]]


def test_higher_priorities_go_first_and_offline_last():
    rig = Rig(max_sequences=1)
    rising = [{"offline": True, "priority": "HIGH"}, {"priority": "LOW"}, {}, {"priority": "HIGH"}]
    ids = [rig.add([1], **priority).id for priority in rising]
    assert [rig.step()[0] for _ in ids] == ids[::-1]


def test_offline_work_gives_its_pages_to_online_work():
    rig = Rig(pages=10)
    offline = rig.add([1] * 30, 8, offline=True)
    rig.step()
    online = rig.add([2] * 30, 3)
    assert [rig.step() for _ in range(3)] == [[online.id]] * 3

    rig.finish()
    assert len(rig.events[offline.id, 0]) == 8
    assert rig.scheduler.preemptions == 1


@pytest.mark.parametrize("low_prompt", [[2] * 5, [1] * 21], ids=["few pages", "shared pages"])
def test_nobody_is_preempted_for_a_newcomer_that_would_still_not_fit(low_prompt):
    rig = Rig(pages=12)
    rig.add([1] * 21, 3, priority="HIGH")
    rig.add(low_prompt, 3, priority="LOW")
    rig.step()
    rig.add([3] * 30)
    rig.finish()
    assert rig.scheduler.preemptions == 0


def test_offline_work_takes_a_small_share_of_a_step_with_online_work():
    rig = Rig()
    rig.add([1] * 200, offline=True)
    rig.add([2], 2)
    rig.finish()
    assert rig.executor.steps[:3] == [[1, 4], [1, 4], [64]]


def test_with_overlap_a_step_is_queued_before_the_last_is_waited_for_and_none_is_wasted():
    rig = Rig(overlap=True)
    rig.add([1, 2], 3, frequency_penalty=1)
    rig.finish()
    overlapped = ["forward", "collect", "sample"]
    assert rig.executor.calls == ["forward", "sample", *overlapped, *overlapped, "collect"]


def test_the_scheduler_needs_no_torch():
    code = "import sys, xllm.engine.core; assert 'torch' not in sys.modules"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0
