"""OpenAI's client against a real Whisper."""

import openai
import pytest

from support.servers import as_process
from support.speech import REAL_WHISPER, speak


@pytest.fixture(scope="module")
def audio(tmp_path_factory):
    log = tmp_path_factory.mktemp("server") / "log"
    with as_process(log, REAL_WHISPER, "--dtype=float32") as (_, client):
        yield openai.OpenAI(base_url=str(client.base_url.join("/v1")), api_key="key").audio


def test_transcriptions(audio):
    options = {"model": "whisper-1", "file": ("a.wav", speak("Good morning. How are you today?"))}
    *deltas, done = audio.transcriptions.create(**options, stream=True)
    assert "how are you today" in done.text.lower()
    assert "".join(event.delta for event in deltas) == done.text

    verbose = audio.transcriptions.create(
        **options, response_format="verbose_json", timestamp_granularities=["segment"]
    )
    type(verbose).model_validate(verbose.model_dump())
    assert verbose.language == "english"
    assert 1 < verbose.segments[-1].end <= verbose.duration


def test_translations(audio):
    file = ("a.wav", speak("Guten Morgen. Ich habe eine Frage. Wo ist mein Auto?", voice="de"))
    subtitles = audio.translations.create(model="whisper-1", file=file, response_format="srt")
    assert subtitles.startswith("1\n00:00:00,000 --> ")
    assert "question" in subtitles


def test_a_file_that_is_not_audio(audio):
    with pytest.raises(openai.BadRequestError, match="is not audio"):
        audio.transcriptions.create(model="whisper-1", file=("a.wav", b"text"))
