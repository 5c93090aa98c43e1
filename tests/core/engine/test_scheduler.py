"""Scheduling, over a stand-in device."""

import subprocess
import sys

from hypothesis import given, settings
from hypothesis import strategies as st

from support.rig import Device, Oracle, Rig, successor
from xllm.engine.speculation.proposers import Cost, DraftModel, PromptLookup

PROPOSERS = [
    None,
    None,
    lambda rig: {"oracle": Oracle(0.7)},
    lambda rig: {"lookup": PromptLookup()},
    lambda rig: {"perfect": DraftModel(Device(drafts=True), rig.policy, 256, False, 1, Cost(0, 0))},
]

requests = st.fixed_dictionaries(
    {
        "prompt": st.tuples(
            st.integers(0, 16), st.lists(st.integers(0, 1), min_size=1, max_size=8)
        ).map(lambda parts: [7] * parts[0] + parts[1]),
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
        beside_streams=st.integers(1, 40),
        proposers=st.sampled_from(PROPOSERS),
    ),
    script=st.lists(
        st.tuples(requests, st.integers(0, 4), st.none() | st.none() | st.integers(0, 20)),
        min_size=1,
        max_size=10,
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
    assert rig.stats.accepted_tokens["perfect"] == rig.stats.draft_tokens["perfect"]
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
            assert (
                request.prompt + [event.token for event in events if event.token is not None]
                == expected
            )
            assert [event.finish_reason for event in events] == [None] * (len(events) - 1) + [
                "length"
            ]
            assert events[-1].cached_tokens < len(request.prompt)
        if request.params.prompt_logprobs is not None:
            scores = rig.events[request.id, 0][0].prompt_scores
            assert scores == [
                (token, successor(request.prompt[:i]), [])
                for i, token in enumerate(request.prompt)
                if i
            ]


def test_a_prefix_that_arrives_in_a_crowd_is_computed_once():
    for max_chunk in (64, 8):
        rig = Rig(max_chunk=max_chunk)
        for last in range(5):
            rig.add([9] * 40 + [last])
        rig.finish()
        assert sum(map(sum, rig.device.steps)) == 40 + 5


def test_requests_share_cached_pages_only_if_their_salts_are_equal():
    rig = Rig()
    salts = [None, "", "None", "a", "b", "\ud800"]
    for expected in (0, 8):
        for salt in salts:
            request = rig.add([1] * 9, cache_salt=salt)
            rig.finish()
            assert rig.events[request.id, 0][0].cached_tokens == expected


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
    assert rig.device.steps[1:] == [[1, 8], [1, 8], [64], [20]]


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
    assert rig.device.calls == [
        "forward",
        "sample",
        *["forward", "collect", "sample"] * 2,
        "collect",
    ]


def test_the_scheduler_needs_no_torch():
    code = "import sys, xllm.engine.core; assert 'torch' not in sys.modules"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0
