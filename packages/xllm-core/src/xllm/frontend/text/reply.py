"""One choice's tokens, through the detokenizer, the parsers and the stop strings."""

from collections.abc import Callable, Sequence

from attrs import frozen

from xllm.frontend.text.detokenizer import Detokenizer
from xllm.frontend.text.harmony import HarmonyParser
from xllm.frontend.text.reasoning import ReasoningParser
from xllm.frontend.text.stops import StopMatcher
from xllm.frontend.text.tokenizer import Tokenizer
from xllm.frontend.text.tool_parser import ToolParser
from xllm.outputs import Delta, ToolCall
from xllm.params import SamplingParams


@frozen(kw_only=True)
class Markup:
    """How to read a reply. The default is plain text that continues the prompt."""

    reasoning: Callable[[], ReasoningParser | HarmonyParser] | None = None
    tools: Callable[[], ToolParser] | None = None
    parallel_tool_calls: bool = True
    markers: tuple[str, ...] = ()
    """Special tokens that the parsers must see."""
    starts_text: bool = False
    """Whether to decode it as a text of its own, whose first word SentencePiece gives no space."""


class ReplyText:
    """The text of one choice. Stop strings apply to its answer, not to reasoning or tool calls."""

    def __init__(
        self, tokenizer: Tokenizer, prompt: Sequence[int], params: SamplingParams, markup: Markup
    ) -> None:
        hidden = tokenizer.special_tokens if params.skip_special_tokens else frozenset()
        if markup.markers:
            hidden -= set(map(tokenizer.token_id, markup.markers))
        self._detokenizer = Detokenizer(tokenizer, [] if markup.starts_text else prompt, hidden)

        # Part of a JSON value or of a choice would look like a finished answer, and be none.
        must_be_whole = params.json_schema is not None or params.choice is not None
        stops = () if must_be_whole else params.stop
        self._stops = StopMatcher(stops, keep_match=params.include_stop_str_in_output)

        self._reasoning = markup.reasoning() if markup.reasoning else None
        self._tools = markup.tools() if markup.tools else None
        self._parallel_tool_calls = markup.parallel_tool_calls
        self._params = params
        self._num_tokens = 0
        self._has_called = False

    @property
    def thinking(self) -> bool:
        return self._reasoning is not None and self._reasoning.thinking

    def fill(self, delta: Delta) -> None:
        """Add the text to a delta that has its tokens and the engine's finish reason."""
        self._num_tokens += len(delta.token_ids)
        last = delta.finish_reason is not None
        text = self._detokenize(delta)

        if self._reasoning:
            delta.reasoning, text = self._reasoning.push(text, last=last)
        if self._tools:
            self._add_parts(delta, self._tools.push(text, last=last))
        else:
            self._add_text(delta, text)

        if delta.finish_reason:
            delta.text += self._stops.flush()
        if delta.finish_reason == "stop" and self._has_called:
            delta.finish_reason = "tool_calls"

    def _detokenize(self, delta: Delta) -> str:
        text = ""
        if delta.finish_reason != "stop" or self._params.include_stop_str_in_output:
            text = "".join(map(self._detokenizer.push, delta.token_ids))
        if delta.finish_reason:
            text += self._detokenizer.flush()
        return text

    def _add_parts(self, delta: Delta, parts: list[str | ToolCall]) -> None:
        for part in parts:
            if self._stops.matched:
                return
            if isinstance(part, str):
                self._add_text(delta, part)
            elif self._has_called and not self._parallel_tool_calls:
                delta.finish_reason = "stop"
                return
            else:
                delta.text += self._stops.flush()
                delta.tool_calls.append(part)
                self._has_called = True

    def _add_text(self, delta: Delta, text: str) -> None:
        in_call = self._tools is not None and self._tools.cut_short
        active = self._num_tokens >= self._params.min_tokens and not in_call
        delta.text += self._stops.push(text, active=active)
        if self._stops.matched:
            delta.finish_reason = "stop"
            delta.stop_reason = self._stops.matched
