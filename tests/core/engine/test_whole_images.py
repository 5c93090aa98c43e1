"""No step splits an image whose tokens see each other, and none waits for ever."""

import random

import numpy as np
import pytest
from attrs import evolve

from support.rig import Rig, StandIn
from xllm.engine.messages import EncodedImage

IMAGE_TOKEN = 200
IMAGE_TOKENS = 14


class Watching(StandIn):
    """Checks each image row's last key against the tokens of its step."""

    def forward(self, step):
        layout = step.layouts[0]
        last_keys = layout.last_visible()
        for row, token in enumerate(step.tokens):
            ahead = last_keys[row] - layout.positions[row]
            assert (step.tokens[row : row + ahead + 1] == IMAGE_TOKEN).all() or not ahead
            assert last_keys[row] < layout.context_lengths.repeat(np.diff(layout.query_starts))[row]
            assert token != IMAGE_TOKEN or last_keys[row] % 20 == 2 + IMAGE_TOKENS - 1
        super().forward(step)


def request_with_images(rig, rng):
    """Each 20 tokens have an image from their third on."""
    prompt = []
    images = []
    for _ in range(rng.randint(1, 3)):
        rows = np.arange(IMAGE_TOKENS) + len(prompt) + 2
        features = np.zeros((IMAGE_TOKENS, 1, 1), np.float32)
        images.append(EncodedImage(rng.choice([b"a", b"b"]), rows, features, bidirectional=True))
        prompt += [1, rng.randrange(2), *[IMAGE_TOKEN] * IMAGE_TOKENS, 1, 1, 1, 1]

    priority = rng.choice(["NORMAL", "HIGH"])
    request = rig.request(prompt, max_tokens=rng.randint(1, 8), priority=priority)
    return evolve(request, images=tuple(images))


@pytest.mark.parametrize("windows", [(None,), (None, 5), (5,)])
def test_images_stay_whole_in_small_steps_and_the_smallest_cache(windows):
    preemptions = 0
    for seed in range(8):
        rng = random.Random(seed)
        rig = Rig(
            pages=17 * (None in windows) + 6 * (5 in windows) + seed % 4,
            max_tokens=IMAGE_TOKENS + seed % 3,
            max_chunk=rng.choice([3, 64]),
            beside_streams=2,
            executor=Watching(windows=windows),
            windows=windows,
            lookahead=IMAGE_TOKENS,
        )
        for _ in range(8):
            rig.engine.add(request_with_images(rig, rng))
            for _ in range(rng.randrange(4)):
                rig.step()
        rig.finish()

        assert not rig.scheduler.out_of_memory
        assert len(rig.events) == 8
        preemptions += rig.scheduler.preemptions

    assert preemptions > 0
