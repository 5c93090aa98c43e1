"""One choice's tokens, through the detokenizer, the stop strings and the parsers."""

from collections.abc import Callable, Sequence

from attrs import frozen

from xllm.frontend.text.detokenizer import Detokenizer
from xllm.frontend.text.reasoning import ReasoningParser
from xllm.frontend.text.stops import StopMatcher
from xllm.frontend.text.tokenizer import Tokenizer
from xllm.frontend.text.tool_parser import ToolParser
from xllm.outputs import Delta
from xllm.params import SamplingParams


@frozen(kw_only=True)
class Markup:
    """What to look for in a reply."""

    reasoning: Callable[[], ReasoningParser] | None = None
    tools: Callable[[], ToolParser] | None = None
    markers: tuple[str, ...] = ()
    """Special tokens that the parsers must see."""


class ReplyText:
    def __init__(
        self, tokenizer: Tokenizer, prompt: Sequence[int], params: SamplingParams, markup: Markup
    ) -> None:
        hidden = tokenizer.special_tokens if params.skip_special_tokens else frozenset()
        if markup.markers:
            hidden -= set(map(tokenizer.token_id, markup.markers))
        self._detokenizer = Detokenizer(tokenizer, prompt, hidden)
        self._stops = StopMatcher(params.stop, keep_match=params.include_stop_str_in_output)
        self._reasoning = markup.reasoning() if markup.reasoning else None
        self._tools = markup.tools() if markup.tools else None
        self._params, self._tokens = params, 0

    @property
    def thinking(self) -> bool:
        return self._reasoning is not None and self._reasoning.thinking

    def fill(self, delta: Delta) -> None:
        """Add the text to a delta that has its tokens and the engine's finish reason."""
        self._tokens += len(delta.token_ids)
        shown = delta.finish_reason != "stop" or self._params.include_stop_str_in_output
        text = "".join([self._detokenizer.push(token) for token in delta.token_ids if shown])
        if delta.finish_reason:
            text += self._detokenizer.flush()
        text = self._stops.push(text, active=self._tokens >= self._params.min_tokens)
        if self._stops.matched:
            delta.finish_reason, delta.stop_reason = "stop", self._stops.matched
        if last := delta.finish_reason is not None:
            text += self._stops.flush()
        if self._reasoning:
            delta.reasoning, text = self._reasoning.push(text, last=last)
        if self._tools:
            text, delta.tool_calls = self._tools.push(text, last=last)
            if delta.finish_reason == "stop" and self._tools.complete:
                delta.finish_reason = "tool_calls"
        delta.text = text
