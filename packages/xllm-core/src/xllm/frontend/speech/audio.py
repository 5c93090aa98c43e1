"""Recordings, decoded bit by bit to one channel at Whisper's rate."""

import io
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
from numpy.typing import NDArray

from xllm.checkpoint.speech import SAMPLE_RATE
from xllm.errors import RequestError

Audio = str | os.PathLike[str] | bytes | NDArray[np.floating[Any]]
"""A file's path or its content, or the samples of one channel at 16 kHz."""
Samples = NDArray[np.float32]

MAX_SECONDS = 4 * 3600

# FFmpeg also reads playlists, which would have it open other files and hosts.
_CONTAINERS = {"format_whitelist": "wav,mp3,flac,ogg,mov,matroska,aac,aiff,mpeg"}
_FORMATS = "WAV, MP3, FLAC, OGG, M4A, MP4, WebM, AAC, AIFF or MPEG"
_LOUDEST = 1e6  # full scale is 1, but some floating-point files count as integers do


def read_samples(audio: Audio) -> Iterator[Samples]:
    """A recording in consecutive parts, so that a long one is never in memory whole."""
    count = 0
    for samples in _parts(audio):
        count += len(samples)
        _check_length(count / SAMPLE_RATE)
        if not np.abs(samples).max(initial=0) < _LOUDEST:
            raise RequestError("audio", "has samples that are not finite, or far beyond full scale")
        yield samples


def _parts(audio: Audio) -> Iterator[Samples]:
    if isinstance(audio, bytes):
        yield from _decode(io.BytesIO(audio))
    elif isinstance(audio, str | os.PathLike):
        with Path(audio).expanduser().open("rb") as file:
            yield from _decode(file)
    elif isinstance(audio, np.ndarray) and audio.ndim == 1 and audio.dtype.kind == "f":
        yield audio.astype(np.float32, copy=False)
    else:
        wanted = "a path, a file's bytes, or a one-dimensional array of floats at 16 kHz"
        raise RequestError("audio", f"must be {wanted}")


def _decode(file: BinaryIO) -> Iterator[Samples]:
    import av

    try:
        with av.open(file, "r", container_options=_CONTAINERS) as source:
            if not source.streams.audio:
                raise RequestError("audio", "has no audio track")
            _check_length((source.duration or 0) / av.time_base)

            resampler = av.AudioResampler("flt", "mono", SAMPLE_RATE, frame_size=SAMPLE_RATE)
            for frame in _frames(source):
                for second in resampler.resample(frame):
                    yield np.asarray(second.to_ndarray()[0], np.float32)
    except RequestError:
        raise
    except (av.FFmpegError, ValueError, OSError):
        problem = f"is damaged, or is not audio in one of these formats: {_FORMATS}"
        raise RequestError("audio", problem) from None


def _frames(source: Any) -> Iterator[Any]:
    """Those of the first audio track, and then `None`. As players do, it skips a bad packet."""
    import av

    good_packets = bad_packets = 0
    for packet in source.demux(audio=0):
        try:
            frames = packet.decode()
        except av.InvalidDataError:
            bad_packets += 1
        else:
            good_packets += bool(frames)
            yield from frames
    if bad_packets > good_packets:
        raise ValueError("most packets are damaged")
    yield None


def _check_length(seconds: float) -> None:
    if seconds > MAX_SECONDS:
        raise RequestError("audio", f"is longer than the limit of {MAX_SECONDS} seconds")
