"""Text from tokens as they arrive."""

from collections.abc import Container, Sequence

from xllm.frontend.text.tokenizer import Tokenizer

_REPLACEMENT = "\N{REPLACEMENT CHARACTER}"
_CONTEXT = 4  # tokens, and so at least the bytes of one character
_LONGEST_WAIT = 32  # tokens; keeps the work for each bounded in a run of bytes that are not UTF-8


class Detokenizer:
    """An incremental detokenizer.

    It decodes each token in a window with a few earlier ones, since its text may depend on them,
    as a leading space does.
    """

    def __init__(self, tokenizer: Tokenizer, prompt: Sequence[int], hidden: Container[int]) -> None:
        self._decode = tokenizer.decode
        self._decode_alone = tokenizer.decode_alone
        self._by_bytes = tokenizer.decodes_by_bytes
        self._hidden = hidden
        self._window: list[int] = []
        self._sent_tokens = 0
        self._sent_characters = 0

        context = [token for token in prompt[-_CONTEXT:] if token not in hidden]
        while self._decode(context).startswith(_REPLACEMENT):
            del context[0]
        self._start_window(context)

    def push(self, token: int) -> str:
        """The new text, less a character whose bytes may not all be here."""
        if token in self._hidden:
            return ""
        if self._by_bytes and self._sent_tokens == len(self._window):
            alone = self._decode_alone(token)
            if _REPLACEMENT not in alone:  # whole characters, and nothing is held back
                self._start_window([token])
                return alone

        self._window.append(token)
        text = self._decode(self._window)
        new_text = text[self._sent_characters :]

        if not text.endswith(_REPLACEMENT):
            self._start_window(self._window[self._sent_tokens :])
            return new_text
        if len(self._window) - self._sent_tokens < _LONGEST_WAIT:
            return ""

        # Give up on all but the last character, which may still be completed.
        self._start_window(self._window[-_CONTEXT:])
        self._sent_tokens = 0
        self._sent_characters -= 1
        return new_text[:-1]

    def flush(self) -> str:
        """What is still held back, with U+FFFD for bytes that are not UTF-8."""
        return self._decode(self._window)[self._sent_characters :]

    def _start_window(self, sent: list[int]) -> None:
        self._window = sent
        self._sent_tokens = len(sent)
        text = self._decode_alone(sent[0]) if len(sent) == 1 else self._decode(sent)
        self._sent_characters = len(text)
