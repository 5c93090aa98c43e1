"""Whisper in the engine."""

import re

import numpy as np
import pytest
import torch
from transformers import WhisperForConditionalGeneration, WhisperProcessor

from support.servers import until
from support.speech import (
    RATE,
    REAL_WHISPER,
    assert_hears_as_transformers,
    chirps,
    judged,
    run_window,
    speak,
)
from xllm import LLM, RequestError, XllmError
from xllm.errors import GenerationError
from xllm.frontend.speech.audio import read_samples
from xllm.frontend.speech.transcription import Transcription
from xllm.models.whisper import WhisperEncoder

CLIPS = [chirps(0.9, seed) for seed in range(5)]
SENTENCES = [
    "The weather was cold in the morning, and the children walked to school together.",
    "After lunch we went to the market to buy some bread, milk and apples.",
    "My brother works in a small office near the river, where he answers the telephone.",
    "In the evening the family sat around the table and talked about the summer.",
    "Please remember to close the window before you leave the house tomorrow.",
    "The train from the city was late again, so we had time for another coffee.",
    "She found an old letter in the garden, under a big red stone.",
    "Nobody knew the answer to the last question, and the teacher was not happy.",
]


@pytest.mark.parametrize("device", ["reference", "cpu"])
def test_logprobs_match_transformers(device, tmp_path):
    assert_hears_as_transformers(device, tmp_path, "float32", 1e-4)


@pytest.mark.parametrize("timestamps", [False, True])
def test_tokens_follow_the_rules_of_transformers(whisper, whisper_folder, timestamps):
    for samples in CLIPS[:2]:
        tokens = run_window(whisper, samples, timestamps=timestamps).token_ids
        assert tokens == judged(whisper_folder, samples, tokens, timestamps=timestamps)[0]


def test_steps_run_as_graphs(whisper):
    whisper.transcribe(CLIPS[0])
    assert whisper.stats().device.graph_replays
    assert not whisper.stats().device.eager_steps.total()


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"enable_graph": False, "enable_schedule_overlap": True, "max_tokens_per_batch": 7},
        {"max_cache_size": 400_000, "num_speculative_tokens": 0},  # room for one window
    ],
)
def test_a_recording_gets_the_same_bits_in_any_company(whisper, whisper_folder, settings):
    """The prompt fills a page, which the prefix cache must not give to another recording."""
    options = {"prompt": "the same words before each of these recordings, in a whole page"}
    alone = [whisper.transcribe(clip, **options)[0] for clip in CLIPS]
    with LLM(whisper_folder, device="cpu", dtype="float32", **settings) as fresh:
        assert fresh.transcribe(CLIPS[::-1], **options) == alone[::-1]
    assert len({each.segments[0].avg_logprob for each in alone}) == len(CLIPS)


def test_detecting_the_language_encodes_nothing_twice(whisper, monkeypatch):
    calls = []
    encode = WhisperEncoder.encode
    monkeypatch.setattr(WhisperEncoder, "encode", lambda *given: calls.append(1) or encode(*given))
    [transcript] = whisper.transcribe(CLIPS[0])
    assert transcript.language in ("en", "zh", "de")
    assert len(calls) == 1


def test_an_abort_frees_the_audio(whisper):
    pool = whisper.internals.audio_queue.pool
    states = Transcription(whisper.input_processor, chirps(8), language="en").next_round()
    whisper.engine.submit([state.request for state in states], lambda event: None)
    whisper.engine.abort([state.request.id for state in states])

    whisper.transcribe(CLIPS[0])
    until(lambda: not pool.holders)
    assert whisper.stats().waiting == 0


def test_a_failure_of_the_encoder_is_the_recordings_own(whisper, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(WhisperEncoder, "encode", lambda *given: 1 / 0)
        with pytest.raises(GenerationError, match="the audio encoder failed"):
            whisper.transcribe(CLIPS[0])
    assert whisper.transcribe(CLIPS[0])[0].text


def test_a_stream_has_the_segments_of_the_whole(whisper):
    [whole] = whisper.transcribe(chirps(5), language="en")
    assert list(whisper.stream_transcription(chirps(5), language="en")) == whole.segments


def test_a_bad_recording_is_named(whisper):
    with pytest.raises(RequestError, match=r"^audio\[1\]: is damaged"):
        whisper.transcribe([CLIPS[0], b"text"])


def test_an_engine_in_its_own_process(whisper, whisper_folder):
    with LLM(whisper_folder, device="cpu", dtype="float32", engine_mode="process") as other:
        assert other.transcribe(CLIPS[0]) == whisper.transcribe(CLIPS[0])


@pytest.mark.parametrize(
    "settings",
    [
        {"tp_size": 2},
        {"draft_model": "other"},
        {"enable_lora": True},
        {"speculative_algorithm": "quantized"},
        {"backend": "llm"},
        {"model_impl": "transformers"},
    ],
)
def test_what_cannot_work_is_refused(whisper_folder, settings):
    with pytest.raises(XllmError, match="speech model"):
        LLM(whisper_folder, device="cpu", **settings)


def words(text):
    return re.findall(r"\w+", text.lower())


@pytest.fixture(scope="module")
def real():
    with LLM(REAL_WHISPER, device="cpu", dtype="float32") as loaded:
        yield loaded


@pytest.mark.real
def test_real_greedy_transcripts_equal_transformers(real):
    samples = np.concatenate(list(read_samples(speak(" ".join(SENTENCES[:2])))))
    processor = WhisperProcessor.from_pretrained(REAL_WHISPER)
    model = WhisperForConditionalGeneration.from_pretrained(REAL_WHISPER, dtype=torch.float32)
    features = processor(samples, sampling_rate=RATE, return_tensors="pt").input_features
    [expected] = processor.batch_decode(model.generate(features), skip_special_tokens=True)

    [transcript] = real.transcribe(samples)
    assert transcript.text == expected.strip()
    assert transcript.language == "en"


@pytest.mark.real
def test_a_long_recording_has_each_sentence_once(real):
    [transcript] = real.transcribe(speak(" ".join(SENTENCES)))
    heard = words(transcript.text)
    assert transcript.duration > 35
    assert len(heard) == pytest.approx(len(words(" ".join(SENTENCES))), abs=2)
    for word in ("morning", "market", "brother", "family", "remember", "city", "letter", "nobody"):
        assert heard.count(word) == 1


@pytest.mark.real
def test_noise_gives_no_text(real):
    hiss = np.random.default_rng(0).normal(0, 0.01, 5 * RATE)
    assert real.transcribe(hiss)[0].text == ""
