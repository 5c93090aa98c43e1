"""From a text, or a pair of texts, to a request whose answer is one vector."""

import copy

from attrs import evolve, frozen

from xllm.checks import integer
from xllm.engine.admission import Admission
from xllm.errors import TOO_LONG, RequestError
from xllm.frontend.output_processor import RequestState
from xllm.frontend.text.escaping import Escaper, TemplateInput
from xllm.frontend.text.reply import Markup
from xllm.frontend.text.tokenizer import Tokenizer, TokenLimit
from xllm.models.checkpoint import Checkpoint
from xllm.params import SamplingParams

TO_THE_CONTEXT = -1
"""As `truncate_prompt_tokens`: cut only what the model cannot read."""


@frozen
class Truncation:
    """How a request asks for its inputs to be cut. Unless it does, a long one is refused."""

    truncate_prompt_tokens: int | None = None
    """The most tokens of an input, with the special tokens."""
    max_tokens_per_doc: int | None = None
    """0 asks for nothing, as on vLLM."""

    def __attrs_post_init__(self) -> None:
        total = self.truncate_prompt_tokens
        if total != TO_THE_CONTEXT and (problem := integer(1).or_none().problem(total)):
            raise RequestError("truncate_prompt_tokens", f"unless it is -1, it {problem}")
        if problem := integer(0).or_none().problem(self.max_tokens_per_doc):
            raise RequestError("max_tokens_per_doc", problem)

    @property
    def is_asked(self) -> bool:
        return bool(self.truncate_prompt_tokens or self.max_tokens_per_doc)

    def room(self, context: int, fixed: int) -> int:
        """How many tokens of text an input may keep, beside so many that are never cut."""
        asked = self.truncate_prompt_tokens or TO_THE_CONTEXT
        total = context if asked == TO_THE_CONTEXT else min(asked, context)
        if total <= fixed:
            problem = f"leaves no room for text: {total} tokens, and {fixed} are the model's own"
            raise RequestError("truncate_prompt_tokens", problem)
        return total - fixed


class VectorInputs:
    """Makes the requests of an embedding model or a classifier. Thread-safe."""

    def __init__(
        self,
        checkpoint: Checkpoint,
        tokenizer: Tokenizer,
        escaper: Escaper,
        admission: Admission,
        limit: TokenLimit,
    ) -> None:
        """`limit` is where tokenizing gives up."""
        assert checkpoint.pooling
        self.pooling = checkpoint.pooling
        self.labels = checkpoint.labels
        self.settings = checkpoint.text_settings
        self.width = self.pooling.width(checkpoint.text_config.hidden_size)
        self._tokenizer = tokenizer
        self._escaper = escaper
        self._admission = admission
        self._limits = {False: limit, True: evolve(limit, truncates=True)}

    def with_admission(self, admission: Admission) -> "VectorInputs":
        changed = copy.copy(self)
        changed._admission = admission
        return changed

    def named_prompt(self, name: str | None) -> str:
        """What the checkpoint puts before a text of this kind."""
        if name is None:
            return self.settings.default_prompt
        if name not in self.settings.prompts:
            problem = f"must be one of the model's: {', '.join(self.settings.prompts)}"
            raise RequestError("prompt_name", problem)
        return self.settings.prompts[name]

    def single(
        self, text: str | list[int], params: SamplingParams, cut: Truncation, prompt: str = ""
    ) -> RequestState:
        """Token ids are taken as they are, with no `prompt` before them."""
        if not text:
            raise RequestError("prompt", "is empty")
        if not isinstance(text, str):
            return self._admit(text[: self._room(cut, fixed=0)], params)

        before, after = self._tokenizer.frame
        tokens = self._raw_tokens(prompt + text, cut)
        prompt_length = len(self._raw_tokens(prompt, cut)) if prompt else 0
        if cut.max_tokens_per_doc:
            tokens = tokens[: prompt_length + cut.max_tokens_per_doc]
        tokens = before + tokens[: self._room(cut, fixed=len(before) + len(after))] + after

        skips_prompt = prompt and not self.pooling.include_prompt
        pooled_from = min(len(before) + prompt_length, len(tokens) - 1) if skips_prompt else 0
        return self._admit(tokens, params, pooled_from=pooled_from)

    def pair_tokens(self, text: str, cut: Truncation) -> list[int]:
        """Those of one text of a pair. It cannot write a separator: a control token is text."""
        escaped = TemplateInput(self._escaper).text(self._cased(text), "prompt")
        return self._tokenizer.encode_escaped(escaped, "prompt", False, self._limits[cut.is_asked])

    def pair(
        self, first: list[int], second: list[int], params: SamplingParams, cut: Truncation
    ) -> RequestState:
        frame = self._tokenizer.pair_frame
        second = second[: cut.max_tokens_per_doc or None]
        room = self._room(cut, fixed=len(frame.before + frame.between + frame.after))
        if room is not None:
            first, second = _cut_longest_first(first, second, room)

        tokens = frame.before + first + frame.between + second + frame.after
        second_text = 0 if frame.second_type is None else frame.second_type + len(first)
        return self._admit(tokens, params, second_text=second_text)

    def _raw_tokens(self, text: str, cut: Truncation) -> list[int]:
        limit = self._limits[cut.is_asked]
        return self._tokenizer.encode(self._cased(text), "prompt", False, limit)

    def _cased(self, text: str) -> str:
        return text.lower() if self.settings.lower_case else text

    def _room(self, cut: Truncation, fixed: int) -> int | None:
        return cut.room(self._admission.max_length, fixed) if cut.is_asked else None

    def _admit(
        self, tokens: list[int], params: SamplingParams, pooled_from: int = 0, second_text: int = 0
    ) -> RequestState:
        most = self._admission.max_length
        if len(tokens) > most:
            advice = f"to cut it, set truncate_prompt_tokens to {TO_THE_CONTEXT}"
            problem = f"has {len(tokens)} tokens, but the model reads at most {most}; {advice}"
            raise RequestError("prompt", problem, TOO_LONG)

        request = evolve(
            self._admission.admit(tokens, params),
            pooling="mean" if self.pooling.modes == ("mean",) else "last",
            pooled_from=pooled_from,
            second_text=second_text,
        )
        return RequestState(request, self._tokenizer, None, Markup())


def _cut_longest_first(
    first: list[int], second: list[int], room: int
) -> tuple[list[int], list[int]]:
    """As the tokenizers library does it: the shorter text keeps up to half of the room."""
    shorter = min(len(first), len(second), room // 2)
    if len(first) > len(second):
        return first[: room - shorter], second[:shorter]
    return first[:shorter], second[: room - shorter]
