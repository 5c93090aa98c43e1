"""One recording on its way to a transcript, in rounds of requests that run as one batch."""

import math
import zlib
from collections.abc import Iterator, Sequence
from itertools import islice
from typing import Any, NamedTuple, get_args

from xllm.checkpoint.speech import SAMPLE_RATE, SAMPLES_PER_ROW
from xllm.checks import FLAG, TEXT, one_of
from xllm.engine.messages import AudioWindow
from xllm.errors import RequestError
from xllm.frontend.input_processor import InputProcessor
from xllm.frontend.output_processor import RequestState
from xllm.frontend.speech.audio import Audio, read_samples
from xllm.frontend.speech.prompts import Task
from xllm.frontend.speech.windows import Window, cut_into_windows
from xllm.frontend.text.escaping import TemplateInput
from xllm.outputs import Segment, Transcript, Usage
from xllm.params import SCHEDULING, SamplingParams

# Whisper's own test for a window without speech.
_NO_SPEECH_ABOVE = 0.6
_UNSURE_BELOW = -1.0

_LEAST_HALVED_SHARE = 1 / 3  # of a full window, so that one is halved at most three times


class _Running(NamedTuple):
    window: Window
    no_speech: RequestState
    transcript: RequestState


class _Span(NamedTuple):
    """Tokens of text, between two indices into their window's samples."""

    start: int
    end: int
    tokens: list[int]


class Transcription:
    """Yields rounds of requests, each of which must have run before the next is asked for.

    A round has the next windows of the recording, and those that the last round left unfinished.
    Asking for one may be slow.
    """

    def __init__(
        self,
        input_processor: InputProcessor,
        audio: Audio,
        *,
        language: str | None = None,
        task: Task = "transcribe",
        prompt: str | None = None,
        timestamps: bool = False,
        temperature: float = 0.0,
        seed: int | None = None,
        starts_small: bool = False,
        **scheduling: Any,
    ) -> None:
        """With `starts_small` the first round has one window, so that text comes sooner.

        `scheduling` has fields of `SamplingParams`: the priority, and deadlines for each window.
        """
        if unknown := scheduling.keys() - set(SCHEDULING):
            raise TypeError(f"{min(unknown)} is not an option of a transcription")
        prompts = input_processor.speech
        if prompts is None:
            raise RequestError("model", "does not take audio; that needs a model such as Whisper")
        _check(language=language, task=task, prompt=prompt, timestamps=timestamps)
        if task == "translate" and not prompts.tokens.is_multilingual:
            raise RequestError("model", "knows English only, so it cannot translate")

        self._prompts = prompts
        self._task = task
        self._timestamps = timestamps
        self._params = SamplingParams(temperature=temperature, seed=seed, logprobs=0, **scheduling)
        self._opening = prompts.opening(_previous_text(input_processor, prompt))
        self._language = prompts.language_code(language) if language else None
        if not prompts.tokens.is_multilingual:
            self._language = "en"

        self.segments: list[Segment] = []
        """Those that are final, and that no other will precede."""
        self.usage = Usage(0, 0, 0)
        self._samples = 0
        self._early: list[Segment] = []
        """Those that follow a window which is unfinished."""
        self._rounds = self._run(audio, 1 if starts_small else prompts.most_windows)

    def next_round(self) -> list[RequestState]:
        """Empty once the transcript is complete."""
        return next(self._rounds, [])

    @property
    def language_name(self) -> str | None:
        """In English and in lower case, as OpenAI's API gives it."""
        return self._prompts.language_names.get(self._language or "")

    def transcript(self) -> Transcript:
        text = "".join(segment.text for segment in self.segments).lstrip()
        return Transcript(text, self._language, self._samples / SAMPLE_RATE, self.segments)

    def _run(self, audio: Audio, count: int) -> Iterator[list[RequestState]]:
        fresh = self._audible_windows(audio)
        unfinished: list[Window] = []
        while windows := [*unfinished, *islice(fresh, max(count - len(unfinished), 0))]:
            encoded = [self._prompts.audio(window.samples) for window in windows]
            if self._language is None:
                yield from self._detect_language(encoded[0])

            running = list(map(self._start, windows, encoded))
            yield [state for each in running for state in (each.no_speech, each.transcript)]

            left = [window for each in running for window in self._finish(each)]
            unfinished = [window for window in left if not window.is_silent]
            self._release(before=unfinished[0].start / SAMPLE_RATE if unfinished else math.inf)
            count = min(4 * count, self._prompts.most_windows)

    def _audible_windows(self, audio: Audio) -> Iterator[Window]:
        for window in cut_into_windows(read_samples(audio), self._prompts.window_samples):
            self._samples = window.end
            if not window.is_silent:
                yield window

    def _detect_language(self, audio: AudioWindow) -> Iterator[list[RequestState]]:
        state = self._prompts.language_request(audio, self._params)
        yield [state]
        codes = {token: code for code, token in self._prompts.language_tokens.items()}
        self._language = codes[state.output.outputs[0].token_ids[0]]

    def _start(self, window: Window, audio: AudioWindow) -> _Running:
        assert self._language
        no_speech = self._prompts.no_speech_request(audio, self._opening, self._params)
        transcript = self._prompts.transcript_request(
            audio,
            self._opening,
            self._params,
            language=self._language,
            task=self._task,
            timestamps=self._timestamps,
        )
        return _Running(window, no_speech, transcript)

    def _finish(self, running: _Running) -> Sequence[Window]:
        """Keep a window's segments. Returns the parts of it that must be run again."""
        window = running.window
        output = running.transcript.output.outputs[0]
        self._count(running.transcript.output.usage)
        no_speech_prob = math.exp(running.no_speech.output.outputs[0].cumulative_logprob or 0)
        avg_logprob = (output.cumulative_logprob or 0) / len(output.token_ids)
        is_cut_off = output.finish_reason == "length"
        is_doubtful = avg_logprob < _UNSURE_BELOW or is_cut_off
        if no_speech_prob > _NO_SPEECH_ABOVE and is_doubtful:
            return []
        is_long = len(window.samples) > _LEAST_HALVED_SHARE * self._prompts.window_samples
        if is_cut_off and is_long:
            return window.halves()  # it has more to say than fits the context, or is in a loop

        spans, heard = self._spans(output.token_ids, len(window.samples))
        for span in spans:
            text = self._prompts.tokenizer.decode(span.tokens)
            if text.strip():
                segment = Segment(
                    start=(window.start + span.start) / SAMPLE_RATE,
                    end=(window.start + span.end) / SAMPLE_RATE,
                    text=text,
                    token_ids=span.tokens,
                    window_start=window.start / SAMPLE_RATE,
                    avg_logprob=avg_logprob,
                    no_speech_prob=no_speech_prob,
                    compression_ratio=len(text.encode()) / len(zlib.compress(text.encode())),
                )
                self._early.append(segment)
        return window.split(heard)[1:]

    def _spans(self, tokens: list[int], length: int) -> tuple[list[_Span], int]:
        """A window's segments, and how many of its `length` samples they account for.

        Where Whisper opens a segment that it cannot close, it asks to hear the rest again.
        """
        special = self._prompts.tokens
        spans: list[_Span] = []
        start: int | None = None
        text: list[int] = []
        for token in tokens:
            if token in special.timestamps:
                time = min(special.timestamps.index(token) * SAMPLES_PER_ROW, length)
                if start is not None:
                    spans.append(_Span(start, time, text))
                start = time if start is None else None
                text = []
            elif token != special.end:
                text.append(token)

        if not spans:
            return [_Span(start or 0, length, text)], length
        return spans, length if start is None else spans[-1].end

    def _release(self, before: float) -> None:
        self._early.sort(key=lambda segment: segment.window_start)
        self.segments += [each for each in self._early if each.window_start < before]
        self._early = [each for each in self._early if each.window_start >= before]

    def _count(self, usage: Usage) -> None:
        self.usage = Usage(
            self.usage.num_prompt_tokens + usage.num_prompt_tokens,
            self.usage.num_generated_tokens + usage.num_generated_tokens,
            self.usage.num_cached_tokens + usage.num_cached_tokens,
        )


def _check(**options: object) -> None:
    checks = {
        "language": TEXT.or_none(),
        "task": one_of(*get_args(Task)),
        "prompt": TEXT.or_none(),
        "timestamps": FLAG,
    }
    for name, value in options.items():
        if problem := checks[name].problem(value):
            raise RequestError(name, problem)


def _previous_text(input_processor: InputProcessor, prompt: str | None) -> list[int]:
    """A prompt's tokens. What spells a special token in it stays text."""
    if not prompt or prompt.isspace():
        return []
    text = TemplateInput(input_processor.renderer.escaper).text(f" {prompt.strip()}", "prompt")
    return input_processor.encode_escaped(text, "prompt", add_special_tokens=False)
