"""Text from tokens as they arrive."""

from collections.abc import Sequence

from xllm.text.tokenizer import Tokenizer

_REPLACEMENT = "\N{REPLACEMENT CHARACTER}"
_CONTEXT = 4  # tokens, and so at least the bytes of one character
_LONGEST_WAIT = 32


class Detokenizer:
    """Decodes each token after a few earlier ones, since its text may depend on them, as a leading space does."""

    def __init__(self, tokenizer: Tokenizer, prompt: Sequence[int], *, skip_special_tokens: bool) -> None:
        self._tokenizer, self._skip = tokenizer, skip_special_tokens
        self._window = list(prompt[-_CONTEXT:])
        while self._window and self._decode(self._window).startswith(_REPLACEMENT):
            del self._window[0]
        self._known, self._sent = len(self._window), len(self._decode(self._window))

    def push(self, token: int) -> str:
        """The new text, less a character whose bytes may not all be here."""
        self._window.append(token)
        text = self._decode(self._window)
        if not text.endswith(_REPLACEMENT):
            new = text[self._sent :]
            if context := self._decode(self._window[self._known :]):
                self._window, self._sent = self._window[self._known :], len(context)
            else:  # a token without text is no context for the next
                self._sent = len(text)
                del self._window[_LONGEST_WAIT:]
            self._known = len(self._window)
            return new
        if len(self._window) - self._known < _LONGEST_WAIT:
            return ""
        new, self._window = text[self._sent : -1], self._window[-_CONTEXT:]  # keeps the work per token bounded
        self._known, self._sent = 0, len(self._decode(self._window)) - 1
        return new

    def flush(self) -> str:
        """What is still held back, with U+FFFD for bytes that are not UTF-8."""
        return self._decode(self._window)[self._sent :]

    def _decode(self, tokens: list[int]) -> str:
        return self._tokenizer.decode(tokens, skip_special_tokens=self._skip)
