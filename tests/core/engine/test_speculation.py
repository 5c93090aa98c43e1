"""How much is drafted, on a simulated clock. That drafts change nothing is in test_scheduler."""

import numpy as np
import pytest

from support.checkpoints import PROSE, VOCAB, write_checkpoint
from support.rig import Oracle, Rig, StandIn
from support.servers import in_thread, metrics
from xllm import LLM, SamplingParams
from xllm.engine.speculation.estimates import Curve
from xllm.engine.speculation.proposers import PromptLookup
from xllm.errors import ConfigError


class Timed(StandIn):
    """A step takes a second until it has so many rows, and then longer in proportion."""

    def __init__(self, free_rows):
        super().__init__()
        self.free_rows = free_rows
        self.now = 0.0

    def forward(self, step):
        super().forward(step)
        self.now += max(1, len(step.tokens) / self.free_rows)


def seconds(free_rows, sequences, right=None, cost=0.0, overlap=False):
    device = Timed(free_rows)

    class Costly(Oracle):
        def propose(self, counts):
            device.now += cost * max(counts.values())
            super().propose(counts)

    speculation = (
        {}
        if right is None
        else {"proposers": {"it": Costly(right)}, "adaptive": True, "clock": lambda: device.now}
    )
    rig = Rig(pages=2000, executor=device, overlap=overlap, **speculation)
    for first in range(sequences):
        rig.add([first], 400)
    rig.finish()
    return device.now


@pytest.mark.parametrize("overlap", [False, True])
def test_good_cheap_drafts_are_used_as_far_as_rows_are_free(overlap):
    assert seconds(4, 1, right=1.0, cost=0.05, overlap=overlap) < 0.33 * seconds(4, 1)


@pytest.mark.parametrize(
    ("free_rows", "sequences", "right", "cost"),
    [(4, 1, 0.0, 0.5), (4, 1, 1.0, 1.2), (1, 1, 0.5, 0.0), (2, 3, 0.9, 0.3)],
)
def test_drafts_that_cannot_help_cost_little(free_rows, sequences, right, cost):
    assert seconds(free_rows, sequences, right, cost) < 1.03 * seconds(free_rows, sequences)


def test_a_size_that_was_sampled_during_a_stall_gets_another_chance():
    curve = Curve()
    sizes = np.array([1, 4])
    curve.note(4, 3.2)
    for _ in range(400):
        curve.note(1, 1.0)
    assert curve(sizes)[1] < 2
    curve.note(4, 1.1)
    assert curve(sizes) == pytest.approx([1.0, 1.1], rel=0.01)


def test_lookup_continues_the_longest_repeat():
    rig = Rig()
    request = rig.add([5, 1, 2, 3, 4, 6, 7, 9, 2, 3, 4, 8, 5, 1, 2, 3, 4], 9)
    [sequence] = rig.engine.requests[request.id].sequences.values()
    PromptLookup().propose({sequence: 3})
    assert list(sequence.tokens[17:]) == [6, 7, 9]


@pytest.mark.parametrize("padding", [-19, 30])
def test_a_draft_model_may_pad_its_vocabulary_differently(tiny, llm, tmp_path, padding):
    draft = write_checkpoint(tmp_path, vocab_size=VOCAB + padding, num_hidden_layers=1)
    params = SamplingParams(
        seed=0, max_tokens=30, logit_bias={VOCAB - 1: 6}, regex="[a-z ]*", ignore_eos=False
    )
    with LLM(
        tiny, device="reference", draft_model=draft, enable_adaptive_speculation=False
    ) as drafting:
        prompt = [VOCAB - 1, 5, 6]
        assert (
            drafting.generate(prompt, params)[0].outputs == llm.generate(prompt, params)[0].outputs
        )
        assert drafting.stats().device.draft_tokens["draft_model"]


def test_a_perfect_draft_is_always_accepted_and_the_metrics_say_so(tiny):
    settings = {
        "draft_model": tiny,
        "enable_adaptive_speculation": False,
        "max_tokens_per_batch": 24,
    }
    with LLM(tiny, device="cpu", **settings) as llm, in_thread(llm) as client:
        params = SamplingParams(seed=0, max_tokens=60, frequency_penalty=0.3, ignore_eos=True, n=2)
        llm.generate(PROSE[:200], params)
        counts = metrics(client)
    drafted = counts["xllm_speculative_draft_tokens_total:draft_model"]
    assert drafted > 80
    assert counts["xllm_speculative_accepted_tokens_total:draft_model"] == drafted


def test_a_draft_that_cannot_serve_is_refused(tiny, tmp_path):
    with pytest.raises(ConfigError, match="tokenizer"):
        LLM(tiny, device="reference", draft_model=write_checkpoint(tmp_path, vocab_size=5000))
    with pytest.raises(ConfigError, match="quantized further"):
        LLM(tiny, device="reference", quantization="int4", speculative_algorithm="quantized")
