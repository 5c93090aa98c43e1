"""How encoder jobs share the stepping thread, with each other and with the steps."""

import itertools
from concurrent.futures import Future
from types import SimpleNamespace

import pytest

from support.servers import until
from xllm import SamplingParams
from xllm.engine import loop as engine_loop
from xllm.engine.encoder_jobs import EncoderJob, EncoderJobs, urgency
from xllm.errors import DeviceError


class Bench:
    """Jobs that are named by a letter, and the order in which their pieces have run."""

    def __init__(self):
        self.jobs = EncoderJobs(lambda call: call())
        self.pieces = ""
        self.ended = []

    def job(self, name, size, pieces=None, may_start=lambda: True, **params):
        return EncoderJob(
            pieces=pieces or self.work(name, size),
            size=size,
            urgency=urgency(SamplingParams(**params)),
            on_done=self.ended.append,
            on_error=self.ended.append,
            may_start=may_start,
        )

    def add(self, name, size, index_in_call=0, **options):
        job = self.job(name, size, **options)
        self.jobs.add(job, index_in_call)
        return job

    def work(self, name, count):
        for _ in range(count):
            self.pieces += name
            yield
        return name

    def run(self, most=1000):
        for job in itertools.islice(iter(self.jobs.next_job, None), most):
            self.jobs.run_piece(job)


@pytest.fixture
def bench():
    return Bench()


def test_like_jobs_run_one_after_another_and_callers_alternate(bench):
    for index, name in enumerate("abc"):
        bench.add(name, 2, index)
    bench.add("x", 2)

    bench.run()

    assert bench.pieces == "aaxxbbcc"
    assert bench.ended == list("axbc")


def test_a_stream_of_single_jobs_does_not_starve_a_call_of_many(bench):
    for index, name in enumerate("abc"):
        bench.add(name, 1, index)
    for _ in range(3):
        bench.add("x", 1)
        bench.run(most=2)
    bench.add("x", 1)
    bench.run()

    assert bench.pieces.index("c") < bench.pieces.rindex("x")


def test_a_small_job_passes_a_large_one_which_still_gets_its_turns(bench):
    bench.add("a", 6)
    bench.add("b", 6)
    bench.run(most=1)
    bench.add("x", 2)

    bench.run()

    assert bench.pieces == "axaxaaaabbbbbb"


def test_an_urgent_job_runs_before_one_that_has_started(bench):
    bench.add("a", 2, offline=True)
    bench.run(most=1)
    bench.add("b", 3)
    bench.add("c", 3, priority="HIGH")

    bench.run()

    assert bench.pieces == "acccbbba"


def test_a_cancelled_job_runs_no_further_piece(bench):
    started, waiting, _ = (bench.add(name, 2) for name in "abc")
    bench.run(most=1)

    bench.jobs.cancel(started)
    bench.jobs.cancel(waiting)
    bench.run()

    assert bench.pieces == "acc"
    assert bench.ended == ["c"]


def test_a_job_waits_for_room_and_for_a_future(bench):
    room = []
    decoded = Future()
    bench.add("a", 1, pieces=(each for each in [decoded]), may_start=lambda: bool(room))
    assert bench.jobs.next_job() is None

    room.append(True)
    bench.run()
    assert bench.ended == []

    decoded.set_result(None)
    bench.run()
    assert bench.ended == [None]


def test_a_job_fails_alone_unless_the_device_has_failed(bench):
    def failing(error):
        raise error
        yield

    mistake = ValueError()
    bench.add("a", 1, pieces=failing(mistake))
    bench.add("b", 1)
    bench.add("c", 1, pieces=failing(DeviceError()))

    with pytest.raises(DeviceError):
        bench.run()
    assert bench.ended == [mistake, "b"]


def test_pieces_get_as_much_time_as_the_steps_and_then_all_of_it(bench, monkeypatch):
    """By a made-up clock, a step takes one tick and a piece three."""
    ticks = {"-": 1, "a": 3}
    clock = SimpleNamespace(monotonic=lambda: sum(map(ticks.get, bench.pieces)) / 64)
    monkeypatch.setattr(engine_loop, "time", clock)

    def step():
        bench.pieces += "-"
        if bench.pieces.count("-") == 8:
            engine.requests.clear()
        return []

    def add(*requests):
        loop.encoder_jobs.add(bench.job("a", 6))
        engine.requests["stream"] = None

    engine = SimpleNamespace(requests={}, step=step, add=add)
    loop = engine_loop.EngineLoop(engine)
    loop.add([])
    until(lambda: bench.ended)
    loop.close()

    assert bench.pieces == "-a---a---a-aaa"


def test_no_piece_runs_while_the_loop_is_frozen(bench):
    loop = engine_loop.EngineLoop(SimpleNamespace(requests={}))
    loop.freeze(True)
    loop.encoder_jobs.add(bench.job("a", 2))
    for _ in range(20):
        loop.call(lambda engine: None)
    assert bench.pieces == ""

    loop.freeze(False)
    until(lambda: bench.ended)
    loop.close()
