"""What a request returns."""

import html
import sys
from array import array
from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import partial
from typing import Literal

from attrs import Factory, define, frozen

FinishReason = Literal["stop", "length", "tool_calls"]


@frozen
class Logprob:
    """A token's log-probability under the model itself: before temperature, penalties and bias."""

    logprob: float
    rank: int | None
    """From 1. `None` for a token that is not among the likeliest that were asked for."""
    decoded_token: str


class Logprobs(Mapping[int, Logprob]):
    """By token id, for one position: the token that stands there first, then the likeliest others.

    A reply can have a million of them, so they are kept as three columns. Row 0 is the token that
    stands there, and each later row has the token of that rank, which may be the same.
    """

    __slots__ = ("logprobs", "texts", "tokens")

    def __init__(
        self, tokens: Iterable[int], logprobs: Iterable[float], texts: Iterable[str]
    ) -> None:
        self.tokens = array("i", tokens)
        self.logprobs = array("d", logprobs)
        self.texts = tuple(map(sys.intern, texts))

    def __getitem__(self, token: int) -> Logprob:
        if token not in self.tokens:
            raise KeyError(token)
        is_ranked = token in self.tokens[1:]
        row = self.tokens.index(token, 1) if is_ranked else 0
        return Logprob(self.logprobs[row], row or None, self.texts[row])

    def __iter__(self) -> Iterator[int]:
        return iter(dict.fromkeys(self.tokens))

    def __len__(self) -> int:
        return len(set(self.tokens))

    def __repr__(self) -> str:
        return repr(dict(self))


@define
class ToolCall:
    """A whole call of a tool, in a delta as in an output."""

    index: int
    id: str
    name: str
    arguments: str
    """The text of a valid JSON object."""


@define
class Delta:
    """The next piece of one choice. Its text may lag behind its tokens, and so be empty."""

    index: int
    text: str
    token_ids: list[int]
    logprobs: list[Logprobs] | None = None
    finish_reason: FinishReason | None = None
    stop_reason: str | int | None = None
    """The stop string or the id from `stop_token_ids` that ended it."""
    reasoning: str = ""
    tool_calls: list[ToolCall] = Factory(list)


@define
class CompletionOutput:
    """One choice: the sum of its deltas."""

    index: int
    text: str = ""
    token_ids: list[int] = Factory(list)
    logprobs: list[Logprobs] | None = None
    finish_reason: FinishReason | None = None
    stop_reason: str | int | None = None
    reasoning: str = ""
    tool_calls: list[ToolCall] = Factory(list)
    num_reasoning_tokens: int = 0

    @property
    def cumulative_logprob(self) -> float | None:
        if self.logprobs is None:
            return None
        return sum(
            entry[token].logprob for token, entry in zip(self.token_ids, self.logprobs, strict=True)
        )

    def extend(self, delta: Delta) -> None:
        if delta.text:
            self._append("text", delta.text)
        if delta.reasoning:
            self._append("reasoning", delta.reasoning)
        self.token_ids += delta.token_ids
        self.tool_calls += delta.tool_calls
        if self.logprobs is not None:
            self.logprobs += delta.logprobs or ()
        self.finish_reason = delta.finish_reason
        self.stop_reason = delta.stop_reason

    def _append(self, field: str, piece: str) -> None:
        """CPython grows a string in place, not by a copy, if only a local variable holds it."""
        text = getattr(self, field)
        setattr(self, field, "")
        text += piece
        setattr(self, field, text)


@frozen
class Usage:
    """The token counts of a request. Its prompt counts once, however many choices it has."""

    num_prompt_tokens: int
    num_generated_tokens: int
    num_cached_tokens: int
    """Prompt tokens that came from the prefix cache."""

    @property
    def num_total_tokens(self) -> int:
        return self.num_prompt_tokens + self.num_generated_tokens


@define
class RequestOutput:
    """A prompt and its choices."""

    request_id: str
    prompt: str | None
    """`None` if it was given as token ids."""
    prompt_token_ids: list[int]
    outputs: list[CompletionOutput]
    prompt_logprobs: list[Logprobs | None] | None = None
    """One entry for each prompt token, the first `None`."""
    num_cached_tokens: int = 0

    @property
    def sequences(self) -> list[CompletionOutput]:
        """`outputs`, as other engines call those of a beam search."""
        return self.outputs

    @property
    def finished(self) -> bool:
        return all(output.finish_reason for output in self.outputs)

    @property
    def usage(self) -> Usage:
        generated = sum(len(output.token_ids) for output in self.outputs)
        return Usage(len(self.prompt_token_ids), generated, self.num_cached_tokens)


@frozen(kw_only=True)
class Segment:
    """A part of a transcript. Times are in seconds from the start of the recording."""

    start: float
    end: float
    text: str
    """With the space that separates it from the segment before, in a language that has any."""
    token_ids: list[int]
    compression_ratio: float
    """Of the text, under zlib. Above 2.4 it is likely to repeat itself."""
    window_start: float
    """Of the window of audio that it came from. The next two are that window's."""
    avg_logprob: float
    no_speech_prob: float


@frozen
class Transcript:
    """What was said in a recording."""

    text: str
    language: str | None
    """A code such as `en`. `None` if none was given, and the recording is silent."""
    duration: float
    segments: list[Segment]

    def srt(self) -> str:
        """The segments as SubRip subtitles."""
        cues = (_cue(segment, ",") for segment in self.segments)
        return "".join(f"{number}\n{cue}" for number, cue in enumerate(cues, 1))

    def vtt(self) -> str:
        """The segments as WebVTT subtitles."""
        escape = partial(html.escape, quote=False)
        return "WEBVTT\n\n" + "".join(_cue(segment, ".", escape) for segment in self.segments)


def _cue(segment: Segment, decimal_mark: str, escape: Callable[[str], str] = str) -> str:
    """Its text is one line, since a blank one would end it."""

    def clock(seconds: float) -> str:
        whole, milliseconds = divmod(round(seconds * 1000), 1000)
        hours, minutes = divmod(whole // 60, 60)
        return f"{hours:02}:{minutes:02}:{whole % 60:02}{decimal_mark}{milliseconds:03}"

    text = escape(" ".join(segment.text.split()))
    return f"{clock(segment.start)} --> {clock(segment.end)}\n{text}\n\n"
