"""`/v1/audio/transcriptions` and `/v1/audio/translations`."""

import math
from collections.abc import Iterable
from functools import partial
from typing import Annotated, ClassVar, Literal

from pydantic import Field, field_validator
from starlette.responses import Response

from xllm.errors import RequestError, list_item
from xllm.frontend.speech.prompts import Task
from xllm.frontend.speech.transcription import Transcription
from xllm.outputs import Delta, Segment, Transcript, Usage
from xllm.params import SCHEDULING
from xllm.server.errors import Json, json_response
from xllm.server.protocols.base import Body, Reply, Served
from xllm.server.protocols.unsupported import SPEECH

Format = Literal["json", "text", "srt", "vtt", "verbose_json"]

_TIMED_FORMATS = ("srt", "vtt", "verbose_json")
_FRAMES_PER_SECOND = 100


class TranscriptionBody(Body):
    """A form with a recording, to be written down in its own language."""

    unsupported = SPEECH
    task: ClassVar[Task] = "transcribe"

    file: Annotated[bytes, Field(strict=True)]
    language: str | None = None
    prompt: str | None = None
    response_format: Format = "json"
    temperature: Annotated[float, Field(ge=0, le=2)] = 0
    seed: int | None = None
    timestamp_granularities: list[Literal["segment"]] = []

    @field_validator("timestamp_granularities", mode="before")
    @classmethod
    def _as_list(cls, given: object) -> object:
        listed = given if isinstance(given, list) else [given]
        if "word" in listed:
            raise ValueError("times of single words are not supported; ask for segment")
        return listed

    def reply(self, served: Served, request_id: str) -> "TranscriptReply":
        is_timed = self.response_format in _TIMED_FORMATS
        if self.stream and is_timed:
            raise RequestError("stream", "needs the response_format json or text")

        options = {"language", "prompt", "temperature", "seed", *SCHEDULING}
        work = Transcription(
            served.input_processor,
            self.file,
            task=self.task,
            timestamps=is_timed,
            starts_small=self.stream,
            **self.model_dump(include=options),
        )
        reply = TranscriptReply(request_id, served.name, self, work)
        reply.next_round()  # so that a file which is not audio is refused before a stream starts
        return reply


class TranslationBody(TranscriptionBody):
    """A form with a recording, to be written down in English."""

    task = "translate"


class TranscriptReply(Reply):
    """A transcript. Its `states` are those of the current round, and its events come after each."""

    def __init__(
        self, reply_id: str, model: str, body: TranscriptionBody, work: Transcription
    ) -> None:
        super().__init__(reply_id, model, [])
        self._body = body
        self._work = work
        self._sent_segments = 0

    @property
    def usage(self) -> Usage:
        return self._work.usage

    def next_round(self) -> None:
        """May be slow. It leaves no `states` once the transcript is complete."""
        with list_item("audio", "file"):
            self.states = self._work.next_round()

    def events(self, prompt_index: int, delta: Delta) -> list[Json]:
        """None: a window's text may yet be dropped as noise, or be made again in halves."""
        return []

    def new_text(self) -> Iterable[Json]:
        """The events for the segments that have become final since the last call."""
        for segment in self._work.segments[self._sent_segments :]:
            text = segment.text if self._sent_segments else segment.text.lstrip()
            self._sent_segments += 1
            yield {"type": "transcript.text.delta", "delta": text}

    def closing(self) -> list[Json]:
        return [{"type": "transcript.text.done", "text": self._work.transcript().text}]

    def whole(self) -> Json:
        transcript = self._work.transcript()
        usage = {"type": "duration", "seconds": math.ceil(transcript.duration)}
        reply = {"text": transcript.text, "usage": usage}
        if self._body.response_format == "json":
            return reply
        return reply | self._details(transcript)

    def response(self, headers: dict[str, str]) -> Response:
        """The whole reply, in the format that was asked for."""
        transcript = self._work.transcript()
        as_text = partial(Response, headers=headers, media_type="text/plain")
        match self._body.response_format:
            case "text":
                return as_text(transcript.text + "\n")
            case "srt":
                return as_text(transcript.srt())
            case "vtt":
                return as_text(transcript.vtt(), media_type="text/vtt")
        return json_response(self.whole(), headers=headers)

    def _details(self, transcript: Transcript) -> Json:
        return {
            "task": self._body.task,
            "language": self._work.language_name or "",
            "duration": transcript.duration,
            "segments": [self._segment(*each) for each in enumerate(transcript.segments)],
        }

    def _segment(self, index: int, segment: Segment) -> Json:
        return {
            "id": index,
            "seek": round(segment.window_start * _FRAMES_PER_SECOND),
            "start": segment.start,
            "end": segment.end,
            "text": segment.text,
            "tokens": segment.token_ids,
            "temperature": self._body.temperature,
            "avg_logprob": segment.avg_logprob,
            "compression_ratio": segment.compression_ratio,
            "no_speech_prob": segment.no_speech_prob,
        }
