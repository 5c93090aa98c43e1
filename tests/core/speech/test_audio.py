"""Audio files, and cutting them into windows."""

import numpy as np
import pytest

from support.speech import RATE, audio_file, chirps
from xllm import RequestError
from xllm.frontend.speech import audio
from xllm.frontend.speech.audio import read_samples
from xllm.frontend.speech.windows import Window, cut_into_windows

TONE = (0.3 * np.sin(2 * np.pi * 440 * np.arange(2 * RATE) / RATE)).astype(np.float32)


def decoded(file):
    return np.concatenate(list(read_samples(file)))


@pytest.mark.parametrize(
    ("container", "codec", "rate", "layout"),
    [
        ("wav", "pcm_u8", 8000, "mono"),
        ("wav", "pcm_f32le", 96000, "5.1"),
        ("mp3", "libmp3lame", 44100, "stereo"),
        ("flac", "flac", 22050, "stereo"),
        ("ogg", "libopus", 48000, "mono"),
        ("ipod", "aac", 44100, "stereo"),
        ("webm", "libopus", 48000, "stereo"),
        ("adts", "aac", 32000, "mono"),
        ("aiff", "pcm_s16be", 11025, "mono"),
    ],
)
def test_a_tone_keeps_its_length_and_pitch(container, codec, rate, layout):
    samples = decoded(audio_file(TONE, container, codec, rate, layout))
    assert len(samples) == pytest.approx(len(TONE), abs=0.1 * RATE)
    assert np.abs(np.fft.rfft(samples[-RATE:])).argmax() == 440


def test_a_path_gives_every_sample(tmp_path):
    samples = chirps(2.3)
    (tmp_path / "a b.wav").write_bytes(audio_file(samples, codec="pcm_f32le"))
    assert np.array_equal(decoded(tmp_path / "a b.wav"), samples)


def test_junk_after_an_mp3_is_skipped():
    file = audio_file(TONE, "mp3", "libmp3lame", 44100)
    assert len(decoded(file + b"junk" * 200)) == pytest.approx(len(TONE), abs=0.1 * RATE)


@pytest.mark.parametrize("content", [b"", b"only text", b"RIFF1234WAVE", b"\x89PNG\r\n\x1a\n" * 99])
def test_other_files_are_refused(content):
    with pytest.raises(RequestError, match="is not audio"):
        decoded(content)


def test_a_playlist_opens_no_other_file(tmp_path, monkeypatch):
    (tmp_path / "other.wav").write_bytes(audio_file(TONE))
    monkeypatch.chdir(tmp_path)
    with pytest.raises(RequestError, match="is not audio"):
        decoded(b"ffconcat version 1.0\nfile other.wav\n")


@pytest.mark.parametrize("given", [7, np.zeros((2, 99)), np.zeros(99, np.int16), TONE * np.nan])
def test_other_values_are_refused(given):
    with pytest.raises(RequestError, match=r"^audio: "):
        decoded(given)


@pytest.mark.parametrize("given", [TONE, audio_file(TONE)], ids=["samples", "file"])
def test_the_length_has_a_limit(given, monkeypatch):
    monkeypatch.setattr(audio, "MAX_SECONDS", 1)
    with pytest.raises(RequestError, match="limit of 1 seconds"):
        next(read_samples(given))


def test_windows_end_in_pauses_and_hold_every_sample_once():
    samples = np.random.default_rng(0).normal(0, 0.1, 70 * RATE).astype(np.float32)
    for start, length in [(22, 0.5), (28, 0.1), (49, 0.5)]:  # the second is inside a word
        samples[int(start * RATE) : int((start + length) * RATE)] *= 0.05

    windows = list(cut_into_windows(np.array_split(samples, 9), 30 * RATE))
    assert [window.start / RATE for window in windows] == pytest.approx([0, 22.25, 49.25], abs=0.15)
    assert np.array_equal(np.concatenate([window.samples for window in windows]), samples)


def test_an_offset_is_silent_and_quiet_speech_is_not():
    assert Window(0, np.full(RATE, 0.2, np.float32)).is_silent
    assert not Window(0, chirps(1) / 100).is_silent
