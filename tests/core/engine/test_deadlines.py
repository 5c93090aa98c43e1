"""The `deadline` strategy, on the rig's clock."""

import pytest

from support.rig import Rig
from xllm import RequestError, SamplingParams


def timed_rig(deadlines=True, **settings):
    """One that has measured its speed."""
    rig = Rig(pages=9999, deadlines=deadlines, **settings)
    rig.add([0] * 200)
    rig.finish()
    return rig


def first_tokens(rig):
    order = []
    while rig.engine.requests:
        order += rig.step()
    return list(dict.fromkeys(order))


@pytest.mark.parametrize("deadlines", [True, False])
def test_the_earliest_deadline_goes_first_if_the_strategy_is_on(deadlines):
    rig = timed_rig(deadlines)
    ids = [
        rig.add([number] * 100, ttft_slo_ms=slo).id
        for number, slo in enumerate([None, 9000, 1000], 1)
    ]
    assert first_tokens(rig) == (ids[::-1] if deadlines else ids)


def test_the_deadline_for_the_last_token_counts_too():
    rig = timed_rig()
    rig.add([1] * 100)
    urgent = rig.add([2] * 100, ttlt_slo_ms=1000)
    assert first_tokens(rig)[0] == urgent.id


def test_a_prompt_that_cannot_be_on_time_makes_no_other_late():
    rig = timed_rig()
    rig.add([1] * 500, ttft_slo_ms=300)
    possible = rig.add([2] * 250, ttft_slo_ms=400)
    assert rig.steps_until_done(possible) == 4


def test_what_the_prefix_cache_has_takes_no_time():
    rig = timed_rig()
    rig.add([1] * 100, ttft_slo_ms=9000)
    cached = rig.add([0] * 200 + [5], ttft_slo_ms=100)
    assert cached.id in rig.step()


def test_a_higher_priority_goes_before_any_deadline():
    rig = timed_rig()
    rig.add([1] * 100, ttft_slo_ms=1000)
    high = rig.add([2] * 100, priority="HIGH")
    assert first_tokens(rig)[0] == high.id


@pytest.mark.parametrize("deadlines", [True, False])
def test_prompts_leave_a_stream_its_pace(deadlines):
    rig = timed_rig(deadlines)
    stream = rig.add([1], 30, tpot_slo_ms=40)
    rig.step()
    started = rig.now()
    rig.add_together([[number] * 100 for number in range(2, 30)])
    rig.steps_until_done(stream)
    assert ((rig.now() - started) / 29 <= 0.040) == deadlines


def test_a_pace_that_cannot_be_kept_holds_no_prompt_back():
    rig = timed_rig()
    rig.add([1], 30, tpot_slo_ms=1)
    rig.step()
    assert rig.steps_until_done(rig.add([2] * 120)) <= 3


@pytest.mark.parametrize("seats", [1, 64])
@pytest.mark.parametrize("slo", [None, 1])
def test_no_request_starves(seats, slo):
    rig = timed_rig(max_sequences=seats)
    rig.add([200] * 64, 2, ttft_slo_ms=10_000)
    patient = rig.add([201] * 70, ttft_slo_ms=slo)
    for number in range(190):
        rig.add([number + 1] * 64, 2, ttft_slo_ms=10_000)
        if patient.id in rig.step():
            return
    pytest.fail("it never ran")


def test_the_strategy_changes_no_reply():
    def replies(deadlines):
        rig = timed_rig(deadlines, max_sequences=3, overlap=True)
        slos = [{"ttft_slo_ms": 2000 - 150 * n, "tpot_slo_ms": 20 + n} for n in range(10)]
        requests = [rig.add([n] * 50, 9, **slo) for n, slo in enumerate(slos)]
        rig.finish()
        return [[event.token for event in rig.events[each.id, 0]] for each in requests]

    assert replies(deadlines=True) == replies(deadlines=False)


def test_a_deadline_must_be_positive():
    with pytest.raises(RequestError, match=r"^tpot_slo_ms: must be a number above 0"):
        SamplingParams(tpot_slo_ms=0)
