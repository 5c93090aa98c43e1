"""Sliding windows free their pages, over a stand-in executor."""

import pytest

from support.rig import PAGE, Rig
from xllm.errors import RequestError

ONLY_WINDOWS = (9,)
MIXED = (None, 9, 9)
TEXT = list(range(200))


def run(rig, prompt, max_tokens=1):
    """The reply, and how many tokens of the prompt were cached."""
    request = rig.add(prompt, max_tokens)
    rig.finish()
    events = rig.events[request.id, 0]
    assert events[-1].finish_reason == "length"
    return [event.token for event in events], events[0].cached_tokens


def test_a_context_larger_than_the_whole_cache_gives_the_same_reply():
    small = Rig(pages=3, windows=ONLY_WINDOWS)
    huge = Rig(pages=1000, windows=ONLY_WINDOWS)
    assert run(small, TEXT, 50) == run(huge, TEXT, 50)
    assert small.scheduler.preemptions == 0
    assert small.admission.max_length == small.admission.context


@pytest.mark.parametrize(
    ("pages", "windows", "max_chunk", "longest"),
    [
        (30, (None,), 64, 30),
        (30, MIXED, 64, 24),
        (30, MIXED, None, 10),
        (7, MIXED, 64, 2),
        (2, ONLY_WINDOWS, 64, 2),
    ],
)
def test_the_longest_sequence_runs_and_a_longer_one_is_refused(pages, windows, max_chunk, longest):
    rig = Rig(pages=pages, windows=windows, max_chunk=max_chunk)
    length = longest * PAGE
    assert rig.admission.max_length == length
    run(rig, TEXT[:length], 0)
    run(rig, [7], length - 1)
    with pytest.raises(RequestError, match=f"KV cache holds {length} tokens"):
        rig.add(TEXT[: length + 1], 0)


def test_decoding_holds_one_window_in_each_sliding_group():
    rig = Rig(pages=1000, windows=MIXED)
    rig.add(TEXT[:41], 10)
    rig.step()
    rig.step()
    assert len(rig.pool.holders) == 11 + 3 + 3


def test_a_prompt_takes_whole_chunks_while_there_is_room():
    rig = Rig(pages=20, windows=ONLY_WINDOWS)
    run(rig, TEXT)
    assert rig.executor.steps == [[64], [64], [64], [8]]


@pytest.mark.parametrize("overlap", [False, True])
@pytest.mark.parametrize(("pages", "windows"), [(3, ONLY_WINDOWS), (40, MIXED)])
def test_the_next_turn_needs_only_the_last_window(pages, windows, overlap):
    rig = Rig(pages=pages, windows=windows, overlap=overlap)
    reply, _ = run(rig, TEXT[:100], 22)
    history = TEXT[:100] + reply + [9]

    second, cached = run(rig, history, 5)
    assert cached == 120
    assert (second, 0) == run(Rig(pages=1000, windows=windows), history, 5)


def test_pages_behind_the_window_stay_cached_while_there_is_room():
    rig = Rig(pages=1000, windows=MIXED)
    run(rig, TEXT)
    _, cached = run(rig, TEXT[:50] + [0] * 50)
    assert cached == 48


def test_a_prefix_whose_window_is_evicted_is_computed_again():
    rig = Rig(pages=40, windows=MIXED)
    run(rig, TEXT[:120])
    assert run(rig, TEXT[:50], 5) == run(Rig(pages=1000, windows=MIXED), TEXT[:50], 5)


def test_a_crowd_computes_its_common_prefix_once():
    rig = Rig(pages=100, windows=MIXED, max_chunk=8)
    for last in range(5):
        rig.add([*TEXT[:40], last])
    rig.finish()
    assert sum(map(sum, rig.executor.steps)) == 40 + 5
