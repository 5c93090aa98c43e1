"""A KV cache in host memory grows only as far as the machine has memory free."""

import pytest

from support.rig import PAGE, Rig
from xllm.engine.cache.pages import Growth


class Machine:
    """Memory for so many pages, which a rig's pages take from when they are first written."""

    def __init__(self, pages, **settings):
        self.pages = pages
        self.measurements = 0
        self.rig = Rig(pages=1000, growth=Growth(self._spare_pages, increment=4), **settings)

    @property
    def resident(self):
        return len({slot // PAGE for slot in self.rig.executor.slots})

    def _spare_pages(self):
        self.measurements += 1
        return self.pages - self.resident


def last_event(rig, request):
    return rig.events[request.id, 0][-1]


def test_the_prefix_cache_is_reused_when_memory_is_short_and_grows_when_it_returns():
    machine = Machine(20)
    for first in range(30):
        machine.rig.add([first] * 20)
        machine.rig.finish()
    assert machine.resident == 20

    machine.pages = 1000
    for first in range(30, 60):
        machine.rig.add([first] * 20)
        machine.rig.finish()
    assert machine.resident == 20 + 30 * 5


@pytest.mark.parametrize("overlap", [False, True])
def test_requests_wait_or_are_preempted_rather_than_exceed_the_memory(overlap):
    machine = Machine(30, max_tokens=8, max_chunk=2, overlap=overlap)
    requests = [machine.rig.add([first] * 40, 30) for first in range(8)]
    machine.rig.finish()
    assert machine.resident <= 30
    assert {last_event(machine.rig, request).finish_reason for request in requests} == {"length"}


@pytest.mark.parametrize("overlap", [False, True])
@pytest.mark.parametrize(("prompt", "max_tokens"), [(100, 1), (10, 100)])
def test_a_request_that_can_no_longer_fit_fails_alone(overlap, prompt, max_tokens):
    rig = Machine(12, overlap=overlap).rig
    large = rig.add([1] * prompt, max_tokens)
    small = rig.add([2] * 10, 5)
    rig.finish()
    assert "too little free memory" in last_event(rig, large).error
    assert last_event(rig, small).finish_reason == "length"
    assert not rig.pool.holders


def test_memory_is_measured_once_for_several_pages():
    machine = Machine(1000)
    machine.rig.add([1], 40 * PAGE)
    machine.rig.finish()
    assert machine.measurements == 10
