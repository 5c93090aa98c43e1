"""Text from tokens as they arrive."""

from collections.abc import Container, Sequence

from xllm.frontend.text.tokenizer import Tokenizer

_REPLACEMENT = "\N{REPLACEMENT CHARACTER}"
_CONTEXT = 4  # tokens, and so at least the bytes of one character
_LONGEST_WAIT = 32


class Detokenizer:
    """Decodes each token after a few earlier ones, since its text may depend on them, as a leading space does."""

    def __init__(self, tokenizer: Tokenizer, prompt: Sequence[int], hidden: Container[int]) -> None:
        self._decode, self._hidden = tokenizer.decode, hidden
        self._window = [token for token in prompt[-_CONTEXT:] if token not in hidden]
        while self._decode(self._window).startswith(_REPLACEMENT):
            del self._window[0]
        self._known, self._sent = len(self._window), len(self._decode(self._window))

    def push(self, token: int) -> str:
        """The new text, less a character whose bytes may not all be here."""
        if token in self._hidden:
            return ""
        self._window.append(token)
        text = self._decode(self._window)
        if not text.endswith(_REPLACEMENT):
            new, self._window = text[self._sent :], self._window[self._known :]
            self._known, self._sent = len(self._window), len(self._decode(self._window))
            return new
        if len(self._window) - self._known < _LONGEST_WAIT:
            return ""
        new, self._window = (
            text[self._sent : -1],
            self._window[-_CONTEXT:],
        )  # keeps the work per token bounded
        self._known, self._sent = 0, len(self._decode(self._window)) - 1
        return new

    def flush(self) -> str:
        """What is still held back, with U+FFFD for bytes that are not UTF-8."""
        return self._decode(self._window)[self._sent :]
