"""Calls of one priority share the engine, whichever resource is short."""

import itertools
from collections import Counter
from types import SimpleNamespace

import pytest
from attrs import evolve

from support.rig import Oracle, Rig
from xllm.engine import sampling
from xllm.engine.queues import BULK_ABOVE
from xllm.errors import GenerationError

SHORTAGES = {
    "budget": {"pages": 9999, "max_sequences": 999},
    "seats": {"pages": 9999, "max_sequences": 12},
    "pages": {"pages": 30, "max_sequences": 999},
}


def distinct(count, length=2):
    return [[i % 250, i // 250] + [9] * (length - 2) for i in range(count)]


def run(rig, steps):
    return [rig.step() for _ in range(steps)]


@pytest.mark.parametrize("shortage", SHORTAGES)
@pytest.mark.parametrize("bulk_tokens", [1, 100])
def test_a_small_request_does_not_wait_for_a_large_one(shortage, bulk_tokens):
    rig = Rig(beside_streams=8, **SHORTAGES[shortage])
    rig.add_together(distinct(1000), bulk_tokens)
    run(rig, 10)
    assert rig.steps_until_done(rig.add([255] * 6)) <= 3


def test_the_choices_of_one_prompt_give_way_too():
    rig = Rig(max_sequences=4)
    rig.add([1], 100, n=4)
    run(rig, 2)
    assert rig.steps_until_done(rig.add([2])) == 1


def test_a_large_request_alone_fills_every_step():
    rig = Rig(pages=9999, max_sequences=999, beside_streams=8)
    rig.add_together(distinct(300, length=5), 6)
    run(rig, 30)
    assert {sum(counts) for counts in rig.executor.steps} == {64}


@pytest.mark.parametrize("prompt_length", [2, 30])
@pytest.mark.parametrize("stream_first", [False, True])
def test_steps_stay_narrow_beside_a_stream(prompt_length, stream_first):
    rig = Rig(pages=9999, max_sequences=999, beside_streams=8)
    if not stream_first:
        rig.add_together(distinct(300, prompt_length), 40, n=4)
        run(rig, 20)
    stream = rig.add([255], 50)
    run(rig, 3)
    if stream_first:
        rig.add_together(distinct(300, prompt_length), 40, n=4)

    assert all(stream.id in ids for ids in run(rig, 30))
    assert max(map(sum, rig.executor.steps[-30:])) <= 1 + 8 + 8


@pytest.mark.parametrize("shortage", SHORTAGES)
def test_two_large_requests_get_about_as_many_tokens(shortage):
    rig = Rig(beside_streams=8, **SHORTAGES[shortage])
    first = {request.id for request in rig.add_together(distinct(2000), 8)}
    run(rig, 10)
    rig.add_together(distinct(2000), 8)
    run(rig, 20)
    tokens = Counter(each in first for ids in run(rig, 60) for each in ids)
    assert 0.4 < tokens[True] / tokens.total() < 0.6


def test_a_short_prompt_passes_a_long_one():
    rig = Rig(pages=999, max_tokens=16)
    rig.add([1] * 900)
    run(rig, 3)
    assert rig.steps_until_done(rig.add([2] * 10)) <= 2


def test_prompts_of_one_length_finish_in_order_of_arrival():
    rig = Rig(pages=999, max_tokens=16)
    requests = [rig.add(prompt) for prompt in distinct(4, length=64)]
    assert [rig.steps_until_done(request) for request in requests] == [4] * 4


@pytest.mark.parametrize("pages", [999, 42])
def test_a_flood_of_short_prompts_does_not_starve_a_long_one(pages):
    rig = Rig(pages=pages, max_tokens=16)
    short_prompts = iter(distinct(999, length=8))
    rig.add(next(short_prompts), 5)
    rig.step()
    long = rig.add([255] * 165)
    for _ in range(100):
        rig.add(next(short_prompts), 5)
        rig.add(next(short_prompts), 5)
        rig.step()
    assert long.id not in rig.engine.requests


def test_jobs_do_not_take_seats_back_and_forth():
    rig = Rig(pages=9999, max_sequences=9)
    for _ in range(3):
        rig.add_together(distinct(20), 40)
        run(rig, 5)
    rig.finish()
    assert rig.scheduler.preemptions <= 2 * BULK_ABOVE


def test_waiting_choices_are_counted_but_not_built():
    rig = Rig()
    requests = rig.add_together(distinct(4096), n=128)
    assert rig.scheduler.waiting == 4096 * 128
    assert sum(len(choices.sequences) for choices in rig.engine.requests.values()) == 1

    for request in requests:
        rig.scheduler.finish(request.id)
    assert rig.scheduler.waiting == 0


class Grammar:
    """A constraint that allows every token, and takes so long for each on a simulated clock."""

    mask = None

    def __init__(self, monkeypatch, seconds):
        ticks = itertools.count(step=seconds)
        monkeypatch.setattr(sampling, "time", SimpleNamespace(thread_time=ticks.__next__))

    def fork(self):
        return self

    def advance(self, token):
        pass


def add_constrained(rig, grammar, **params):
    request = evolve(rig.request([1], **params), constraint=grammar)
    rig.engine.add(request)
    return request


@pytest.mark.parametrize(("seconds", "widest"), [(0.0001, 40), (0.03, 4), (0.25, 2)])
def test_slow_grammars_take_turns_beside_a_stream(monkeypatch, seconds, widest):
    rig = Rig(pages=999)
    stream = rig.add([2], 250)
    request = add_constrained(rig, Grammar(monkeypatch, seconds), max_tokens=5, n=40)
    steps = run(rig, 210)

    assert request.id not in rig.engine.requests
    assert all(stream.id in ids for ids in steps)
    assert max(ids.count(request.id) for ids in steps) == widest


@pytest.mark.parametrize(("seconds", "drafts"), [(0.0001, True), (0.06, False)])
def test_a_slow_grammar_gets_no_draft_tokens(monkeypatch, seconds, drafts):
    rig = Rig(proposers={"oracle": Oracle(1)})
    add_constrained(rig, Grammar(monkeypatch, seconds), max_tokens=20)
    rig.finish()
    assert bool(rig.stats.draft_tokens["oracle"]) == drafts


def test_a_grammar_that_gives_up_names_its_field(monkeypatch):
    class Ambiguous(Grammar):
        def advance(self, token):
            raise GenerationError("too ambiguous", "grammar")

    rig = Rig()
    request = add_constrained(rig, Ambiguous(monkeypatch, 0), max_tokens=5)
    rig.finish()
    [event] = rig.events[request.id, 0]
    assert "too ambiguous" in event.error
    assert event.error_field == "grammar"
