"""What is drafted, and how much. That drafts change no output is in test_scheduler."""

from unittest import mock

import numpy as np
import pytest
import torch
from attrs import evolve
from PIL import Image

from support.checkpoints import PROSE, VOCAB, write_checkpoint
from support.rig import Oracle, Rig, StandIn
from support.servers import in_thread, metrics
from support.vision import write_vision_checkpoint
from xllm import LLM, SamplingParams
from xllm.engine.sampling import SampleRow, sample_batch
from xllm.engine.speculation.confidence import Confidence
from xllm.engine.speculation.estimates import Curve
from xllm.engine.speculation.proposers import Cost, DraftModel, Offer, PromptLookup
from xllm.errors import ConfigError
from xllm.worker import draft_loop
from xllm.worker.executor import LocalExecutor
from xllm_cpu.kernels.sampler import RowSampler
from xllm_cpu.launcher import Launcher

ASYNCHRONOUS = """
from xllm.backend import Capabilities

@hookimpl
def xllm_detect():
    return Detection(priority=-5, devices=("acme",), capabilities=Capabilities(asynchronous=True))
"""
ALWAYS = {"enable_adaptive_speculation": False}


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
    """The simulated time for some replies, with drafts that are right in a given share."""
    device = Timed(free_rows)

    class Costly(Oracle):
        def propose(self, offers):
            device.now += cost * max(offer.tokens for offer in offers.values())
            super().propose(offers)

    rig = Rig(
        pages=2000,
        executor=device,
        overlap=overlap,
        proposers=None if right is None else {"costly": Costly(right)},
        adaptive=True,
        clock=lambda: device.now,
    )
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


@pytest.mark.parametrize("has_rival", [False, True])
def test_a_proposer_that_becomes_ready_is_tried_at_once_however_dear_it_seems(has_rival):
    device = Timed(free_rows=4)

    class Late(Oracle):
        cost = Cost(5, 5)
        is_ready = False

        def offer(self, sequence):
            return super().offer(sequence) if self.is_ready else None

    late = Late(1.0)
    rivals = {"rival": Oracle(1.0)} if has_rival else {}
    rig = Rig(
        executor=device, proposers=rivals | {"late": late}, adaptive=True, clock=lambda: device.now
    )
    rig.add([1], 100)
    for _ in range(5):
        rig.step()

    late.is_ready = True
    rig.step()
    assert rig.stats.accepted_tokens["late"]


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

    lookup = PromptLookup()
    lookup.propose({sequence: lookup.offer(sequence)})
    assert list(sequence.tokens[17:]) == [6, 7, 9, 2, 3]


def drafting_rig(*, synchronous, runner=None, kind=DraftModel):
    """A rig with a draft model that is always right, and that model's runner."""
    runner = runner or StandIn(drafts=True)

    def proposers(rig):
        draft = kind(
            executor=LocalExecutor(runner),
            policy=rig.policy,
            vocab_size=256,
            shares_cache=False,
            synchronous=synchronous,
            chance=1,
            cost=Cost(0, 0),
        )
        return {"perfect": draft}

    return Rig(proposers=proposers), runner


def test_hints_save_a_lone_sequence_rounds_on_a_synchronous_device():
    rounds = {}
    for synchronous in (False, True):
        rig, runner = drafting_rig(synchronous=synchronous)
        rig.add([1], 121)
        rig.finish()
        assert rig.stats.accepted_tokens["perfect"] == 100
        rounds[synchronous] = runner.calls.count("forward")

    assert rounds[False] == 100
    assert rounds[True] < 90


class Unsure(StandIn):
    """A draft model that draws token 0 by a hair, and the others by far."""

    def collect(self):
        results = super().collect()
        results.margins = [9.0 if token else 0.01 for token in results.tokens]
        return results


@pytest.mark.parametrize("penalty", [0.0, 0.1])
def test_a_draft_ends_with_its_first_doubtful_token(penalty):
    drafts = []

    class Cautious(DraftModel):
        def propose(self, offers):
            super().propose({each: Offer(5, 1, least_chance=0.9) for each in offers})
            drafts.extend([draft.token for draft in each.drafts] for each in offers)

    rig, _ = drafting_rig(synchronous=True, runner=Unsure(drafts=True), kind=Cautious)
    with mock.patch.object(draft_loop, "find_repeat", return_value=None):  # no hints
        rig.add([1], 100, presence_penalty=penalty)
        for _ in range(8):
            rig.step()

    assert all(0 not in tokens[:-1] for tokens in drafts)
    assert all(tokens[-1] == 0 or len(tokens) == 5 for tokens in drafts)
    assert len(set(map(len, drafts))) > 1


def test_confidence_is_learnt_from_the_tokens_up_to_the_first_rejection():
    confidence = Confidence()
    before = confidence.chances
    for _ in range(200):
        confidence.note([0.01, 9.0, 1.0], accepted=1)

    assert confidence.chances[0] > 0.9
    assert confidence.chances[-1] < 0.2
    assert confidence.chances[1:-1] == before[1:-1]


@pytest.mark.parametrize("temperature", [0.0, 0.7])
def test_a_margin_is_how_far_the_drawn_logit_can_fall(temperature):
    sampler = RowSampler(Launcher(1), 100)
    logits = torch.randn(20, 100, generator=torch.Generator().manual_seed(0))
    batch = sample_batch([SampleRow(-1, -1, temperature, key=row) for row in range(20)])
    drawn = sampler(logits, batch)

    def is_kept(share):
        lowered = logits.clone()
        lowered[range(20), drawn.tokens] -= share * drawn.margins
        return sampler(lowered, batch).tokens == drawn.tokens

    assert is_kept(0.99).all()
    assert not is_kept(1.01).any()


@pytest.mark.parametrize("synchronous", [False, True])
def test_a_grammar_advances_once_for_each_accepted_draft_token(synchronous):
    advanced = []

    class Anything:
        mask = None

        def fork(self):
            return self

        def advance(self, token):
            advanced.append(token)

    rig, _ = drafting_rig(synchronous=synchronous)
    request = evolve(rig.request([1], 25), constraint=Anything())
    rig.engine.add(request)
    rig.finish()

    assert rig.stats.accepted_tokens["perfect"] == 20
    assert advanced == [event.token for event in rig.events[request.id, 0][:-1]]


def test_an_asynchronous_device_is_waited_for_once_in_a_draft(install, tiny, llm):
    install("acme", ASYNCHRONOUS)
    prompts = [[5, 6, 7], [8, 9]]
    params = [
        SamplingParams(seed=0, max_tokens=length, logit_bias={9: 2.0}, ignore_eos=True)
        for length in (14, 1 + 3 * 8)
    ]
    settings = {"draft_model": tiny, "enable_schedule_overlap": False, **ALWAYS}
    with LLM(tiny, device="acme", **settings) as acme:
        waits_before = acme.stats().device.stream_waits
        outputs = acme.generate(prompts, params)
        stats = acme.stats().device

    # The prompts' step, and three steps of one draft and one verification.
    assert stats.stream_waits - waits_before == 1 + 3 * 2
    assert stats.draft_tokens["draft_model"] == (7 + 4) + 3 * 7
    assert stats.accepted_tokens == stats.draft_tokens
    for output, expected in zip(outputs, llm.generate(prompts, params), strict=True):
        assert output.outputs == expected.outputs


def test_the_quantized_copy_drafts_at_the_positions_that_follow_an_image(tmp_path):
    model = write_vision_checkpoint(tmp_path, "qwen3_vl")
    image = Image.new("RGB", (160, 160), "red")
    chat = [{"role": "user", "content": [{"type": "image", "image": image}]}]
    with LLM(model, device="reference", speculative_algorithm="quantized", **ALWAYS) as llm:
        llm.chat(chat, SamplingParams(temperature=0, max_tokens=41, ignore_eos=True))
        assert llm.stats().device.accepted_tokens["quantized"] >= 32


@pytest.mark.parametrize("padding", [-19, 30])
def test_a_draft_model_may_pad_its_vocabulary_differently(tiny, llm, tmp_path, padding):
    draft = write_checkpoint(tmp_path, vocab_size=VOCAB + padding, num_hidden_layers=1)
    prompt = [VOCAB - 1, 5, 6]
    params = SamplingParams(seed=0, max_tokens=30, logit_bias={VOCAB - 1: 6}, regex="[a-z ]*")
    [expected] = llm.generate(prompt, params)

    with LLM(tiny, device="reference", draft_model=draft, **ALWAYS) as drafting:
        [output] = drafting.generate(prompt, params)
        assert output.outputs == expected.outputs
        assert drafting.stats().device.draft_tokens["draft_model"]


def test_a_perfect_draft_is_always_accepted_and_the_metrics_say_so(tiny):
    settings = {"draft_model": tiny, "max_tokens_per_batch": 24, **ALWAYS}
    params = SamplingParams(seed=0, max_tokens=60, frequency_penalty=0.3, ignore_eos=True, n=2)
    with LLM(tiny, device="cpu", **settings) as llm, in_thread(llm) as client:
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
