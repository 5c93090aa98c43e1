"""Where a recurrent model's prefix hits come from, over the stand-in executor."""

import pytest

from support.rig import PAGE, TURN_END, Oracle, Rig
from xllm.engine.cache.pages import Growth

SYSTEM = [*range(10, 50), TURN_END]
DOCUMENT = [50 + i % 200 for i in range(600)]


def question(number):
    return [number] * 20


def cached(rig, prompt, max_tokens=1):
    request = rig.add(prompt, max_tokens)
    rig.finish()
    return rig.events[request.id, 0][0].cached_tokens


def reply_to(rig, prompt, max_tokens):
    request = rig.add(prompt, max_tokens)
    rig.finish()
    return [event.token for event in rig.events[request.id, 0]]


def computed(rig):
    return sum(map(sum, rig.executor.steps))


@pytest.mark.parametrize("overlap", [False, True])
@pytest.mark.parametrize("proposers", [None, {"oracle": Oracle(0.8)}])
def test_the_next_turn_starts_at_the_end_of_the_reply(proposers, overlap):
    rig = Rig(slots=4, proposers=proposers, overlap=overlap)
    history = SYSTEM + question(1)
    history += reply_to(rig, history, 90)

    assert cached(rig, history + question(2)) > len(history) - 2 * PAGE - 2


def test_a_long_reply_does_not_crowd_out_the_snapshots_of_its_prompt():
    rig = Rig(slots=5)
    prompt = SYSTEM + question(1)
    reply_to(rig, prompt, 200)
    rewritten = prompt[:-3] + question(2)

    assert cached(rig, rewritten) == (len(prompt) - 8) // PAGE * PAGE


def test_the_second_request_with_a_system_prompt_hits():
    rig = Rig(slots=9)

    assert cached(rig, SYSTEM + question(1)) == 0
    assert cached(rig, SYSTEM + question(2)) == 40


def test_a_second_question_about_a_text_reads_little_and_a_third_only_what_is_new():
    rig = Rig(slots=9, pages=999)

    assert cached(rig, DOCUMENT + question(1)) == 0
    assert cached(rig, DOCUMENT + question(2)) == 620 - 256
    assert cached(rig, DOCUMENT + question(3)) == 600


@pytest.mark.parametrize("max_chunk", [None, 64, 8])
def test_choices_compute_their_prompt_once(max_chunk):
    rig = Rig(slots=9, pages=999, max_chunk=max_chunk, max_tokens=999)
    rig.add(DOCUMENT[:200], n=5)
    rig.finish()

    assert computed(rig) == 200 + 4 * 8


def test_a_crowd_computes_its_system_prompt_once():
    rig = Rig(slots=30, pages=999, max_tokens=999, beside_streams=999)
    rig.add_together([SYSTEM + question(number) for number in range(6)])
    rig.finish()

    assert computed(rig) == 40 + 6 * 21


def test_short_prompts_do_not_make_a_host_pool_grow_without_end():
    rig = Rig(slots=999, pages=9999, growth=Growth(lambda: 9999, 2))
    for number in range(100):
        cached(rig, question(number))

    assert rig.states.pool.capacity < 70


def test_sequences_wait_for_a_slot():
    rig = Rig(slots=2)
    requests = rig.add_together([question(number) for number in range(5)], max_tokens=9)
    rig.finish()

    assert max(map(len, rig.executor.steps)) == 2
    assert [len(rig.events[request.id, 0]) for request in requests] == [9] * 5
    assert not rig.states.pool.holders
