"""How windows' tokens become a transcript. The tokens are dictated, and the engine runs none."""

import math

import numpy as np
import pytest

from support.speech import CONTEXT, END, ENGLISH, FIRST_TIME, RATE, START, chirps
from xllm import RequestError, Segment, Transcript
from xllm.engine.messages import Score, TokenEvent
from xllm.frontend.speech.transcription import Transcription


def answer(state, tokens, logprob=-0.1):
    for index, token in enumerate(tokens, 1):
        reason = None if index < len(tokens) else "stop" if token == END else "length"
        list(state.feed(TokenEvent(state.request.id, 0, token, Score(token, logprob, []), reason)))


@pytest.fixture
def dictate(whisper):
    """Answers the next round with a list of texts and times for each window."""

    def tokens_of(part):
        if isinstance(part, str):
            return whisper.tokenizer.encode(part, "text", add_special_tokens=False)
        return [part if part == END else FIRST_TIME + round(50 * part)]

    def run(work, *windows, no_speech=0.01, logprob=-0.1):
        states = work.next_round()
        for probe, state, parts in zip(states[::2], states[1::2], windows, strict=True):
            answer(probe, [END], math.log(no_speech))
            answer(state, [token for part in parts for token in tokens_of(part)], logprob)

    return run


def start(whisper, samples, **options):
    return Transcription(whisper.input_processor, samples, **{"language": "en", **options})


def finish(work):
    assert work.next_round() == []
    return work.transcript()


def test_what_follows_an_open_segment_is_heard_again_and_stays_in_order(whisper, dictate):
    work = start(whisper, chirps(4.5), timestamps=True)
    dictate(work, [0, " one", 1, 1, " tw", END], [0, " three", 1, END])
    dictate(work, [0.2, " two", 0.8, END])
    assert [segment.text for segment in work.segments] == [" one"]

    transcript = finish(work)
    assert transcript.text == "one two three"
    assert [(each.start, each.end) for each in transcript.segments[:2]] == [(0, 1), (1.2, 1.8)]


def test_a_window_that_overflows_the_context_is_run_in_halves(whisper, dictate):
    work = start(whisper, chirps(3))
    dictate(work, [" one tw"])
    dictate(work, [" one", END], [" two", END])

    first, second = finish(work).segments
    assert first.text + second.text == " one two"
    assert (first.start, first.end, second.end) == (0, second.start, 3)


@pytest.mark.parametrize(
    ("no_speech", "logprob", "text"), [(0.9, -1.5, ""), (0.9, -0.2, "you"), (0.1, -1.5, "you")]
)
def test_text_is_dropped_only_if_unsure_and_unlikely_speech(
    whisper, dictate, no_speech, logprob, text
):
    work = start(whisper, chirps(2))
    dictate(work, [" you", END], no_speech=no_speech, logprob=logprob)
    assert finish(work).text == text


def test_silence_runs_nothing(whisper):
    work = start(whisper, np.zeros(7 * RATE), language=None)
    assert finish(work) == Transcript("", None, 7, [])


def test_the_first_window_gives_the_language_of_all(whisper):
    work = start(whisper, chirps(4.5), language=None)
    [detecting] = work.next_round()
    answer(detecting, [ENGLISH + 2])
    assert [state.request.prompt[1] for state in work.next_round()[1::2]] == [ENGLISH + 2] * 2
    assert work.language_name == "german"


def test_a_prompt_stays_text_and_keeps_its_end(whisper):
    work = start(whisper, chirps(1), prompt="many words " * 50 + "</s>")
    _, *text, last = work.next_round()[0].request.prompt
    assert last == START
    assert len(text) == CONTEXT // 2 - 1
    assert whisper.tokenizer.decode(text).endswith("words </s>")
    assert not whisper.tokenizer.special_tokens & set(text)


@pytest.mark.parametrize("language", ["de", "DE-ch", "German"])
def test_a_language_has_several_spellings(whisper, language):
    assert start(whisper, chirps(1), language=language).transcript().language == "de"


@pytest.mark.parametrize(
    ("name", "value"), [("language", "fr"), ("task", "sing"), ("prompt", 3), ("temperature", -1)]
)
def test_a_bad_option_is_named(whisper, name, value):
    with pytest.raises(RequestError, match=f"^{name}: "):
        start(whisper, chirps(1), **{name: value})


def test_subtitles():
    scores = {"compression_ratio": 1, "window_start": 0, "avg_logprob": 0, "no_speech_prob": 0}
    segment = Segment(start=59.9996, end=3723.04, text=" a <b>\n\nc", token_ids=[], **scores)
    transcript = Transcript("", "en", 4000, [segment])
    assert transcript.srt() == "1\n00:01:00,000 --> 01:02:03,040\na <b> c\n\n"
    assert transcript.vtt() == "WEBVTT\n\n00:01:00.000 --> 01:02:03.040\na &lt;b&gt; c\n\n"
