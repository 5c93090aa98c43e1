"""Beams over the stand-in executor: whatever is short, they find what a plain search finds."""

import random
import zlib

import pytest

from support.rig import PAGE, Oracle, Rig, StandIn, visible
from xllm.engine.messages import Candidate

STOP = 0


def candidates(context):
    chances = random.Random(zlib.crc32(bytes(context)))
    logprobs = [-3 * chances.random() - (token == STOP) for token in range(6)]
    found = [Candidate(token, logprob, logprob) for token, logprob in enumerate(logprobs)]
    return sorted(found, key=lambda candidate: -candidate.logprob)


class Ranking(StandIn):
    def sample(self, samplings, pooled_rows):
        first = len(self.results.tokens)
        for rows, _, beams in samplings:
            for indices, batch in beams:
                for index, count in zip(indices.tolist(), batch.logprobs, strict=True):
                    found = candidates(self.contexts[rows[index]])
                    self.results.candidates[first + index] = found[:count]
            first += len(rows)
        super().sample(samplings, pooled_rows)


def plain_search(prompt, width, length, windows=(None,)):
    """Without stop tokens."""
    beams = [(0, [])]
    for _ in range(length):
        longer = [
            (loss - logprob, [*tokens, token])
            for loss, tokens in beams
            for token, logprob, _ in candidates(visible(prompt + tokens, windows))
        ]
        beams = sorted(longer)[:width]
    return [tokens for _, tokens in beams]


def make_rig(windows=(None,), **settings):
    return Rig(executor=Ranking(windows=windows), windows=windows, **settings)


def found(rig, request):
    choices = (rig.events[request.id, choice] for choice in range(request.params.n))
    return [[event.token for event in events] for events in choices]


@pytest.mark.parametrize("seed", range(60))
def test_no_shortage_or_neighbour_changes_the_beams(seed):
    dice = random.Random(seed)
    windows = dice.choice([(None,), (None, 6)])
    rig = make_rig(
        windows,
        pages=dice.choice([7, 12, 200]) * len(windows),
        max_sequences=dice.choice([1, 3, 64]),
        max_tokens=dice.choice([5, 64]),
        max_chunk=dice.choice([None, 3, 64]),
        prefix_cache=dice.random() < 0.7,
        overlap=dice.random() < 0.5,
        slots=dice.choice([0, 0, 2, 30]),
        proposers=dice.choice([None, {"oracle": Oracle(0.7)}]),
    )
    searches = []
    for _ in range(3):
        prompts = [dice.choices(range(6), k=dice.randint(1, 13)) for _ in range(2)]
        width = dice.choice([1, 3, 10])
        priority = dice.choice(["HIGH", "NORMAL", "NORMAL"])
        searches += rig.add_together(prompts, 9, beam_width=width, n=width, priority=priority)
        rig.add([7, 7], 12)
        dropped = rig.add([8] * 5, 9, beam_width=4)
        for _ in range(dice.randrange(8)):
            rig.step()
        rig.scheduler.finish(dropped.id)
    rig.finish()

    for request in searches:
        assert found(rig, request) == plain_search(request.prompt, request.params.n, 9, windows)
    assert not rig.pool.holders
    assert rig.scheduler.waiting == 0
    assert not any(queue.jobs for queue in rig.scheduler.queues.values())


@pytest.mark.parametrize("prefix_cache", [True, False])
def test_beams_share_the_pages_of_their_prompt(prefix_cache):
    rig = make_rig(pages=999, prefix_cache=prefix_cache)
    rig.add([1] * 10 * PAGE, 6, beam_width=5)
    for _ in range(3):
        rig.step()
    assert len(rig.pool.holders) == 10 + 5

    rig.finish()
    assert len(rig.executor.steps) == 6
    assert max(map(max, rig.executor.steps[1:])) <= PAGE


def test_without_the_prefix_cache_searches_share_nothing():
    rig = make_rig(prefix_cache=False)
    for _ in range(2):
        request = rig.add([1] * 3 * PAGE, 2, beam_width=2)
        rig.finish()
    assert rig.events[request.id, 0][0].cached_tokens == 0


def test_a_beam_that_drops_out_leaves_its_last_page_to_another():
    rig = make_rig()
    rig.add([1] * (PAGE + 1), 3, beam_width=6)
    rig.finish()
    _, second, third = rig.executor.steps
    assert sorted(second) == [1, 2, 2, 2, 2, 2]
    assert max(third) == 2
