"""A checkpoint's tokenizer and chat template."""

import re
from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Any, cast

from transformers.convert_slow_tokenizer import bytes_to_unicode

from xllm.errors import RequestError, describe

Message = Mapping[str, Any]

_RESERVED = {"chat_template", "conversation", "messages", "tokenize", "tools"}


class Tokenizer:
    """Safe to use from several threads."""

    def __init__(self, pretrained: Any) -> None:
        self._templates, self._codec = pretrained, pretrained.backend_tokenizer
        self._codec.no_truncation()
        self._codec.no_padding()
        self.eos_tokens = frozenset({self._templates.eos_token_id} - {None})
        template = self._templates.chat_template or ""
        self.chat_template: str = (
            "".join(template.values()) if isinstance(template, dict) else template
        )
        self._added = self._codec.get_added_tokens_decoder()
        self.special_tokens = frozenset(i for i, token in self._added.items() if token.special)
        self.size: int = self._codec.get_vocab_size()
        self._byte_level = "ByteLevel" in repr(self._codec.decoder)

    def encode(self, text: str, field: str, add_special_tokens: bool) -> list[int]:
        try:
            text.encode()
        except UnicodeEncodeError as error:
            raise RequestError(
                field, f"is not valid Unicode: a lone surrogate at character {error.start}"
            ) from None
        [encoding] = self._codec.encode_batch_fast(
            [text], add_special_tokens=add_special_tokens
        )  # frees the GIL
        return list(encoding.ids)

    def decode(self, tokens: Sequence[int]) -> str:
        return str(self._codec.decode(tokens, skip_special_tokens=False))

    def token_bytes(self, token: int) -> bytes:
        """What the token adds in the middle of a text, which need not be whole characters."""
        piece = self._codec.id_to_token(token) or ""
        if token in self._added:
            return str(piece).encode()
        if self._byte_level:
            return b"".join(
                self._byte_of.get(character) or character.encode() for character in piece
            )
        if re.fullmatch("<0x[0-9A-F]{2}>", piece):
            return bytes.fromhex(piece[3:5])
        return piece.replace("\N{LOWER ONE EIGHTH BLOCK}", " ").encode()

    def token_text(self, token: int) -> str:
        return self.token_bytes(token).decode(errors="replace")

    def token_id(self, piece: str) -> int | None:
        """The id of a piece of text that is one token."""
        return cast(int | None, self._codec.token_to_id(piece))

    def serialized(self) -> str:
        return str(self._codec.to_str())

    def render_chat(
        self, messages: Sequence[Message], tools: Any, variables: Mapping[str, Any]
    ) -> str:
        """The template runs in Jinja's sandbox. It writes its own special tokens, so encode this without adding any."""
        if not self.chat_template:
            raise RequestError(
                "messages", "this model has no chat template; give it a plain prompt"
            )
        if reserved := _RESERVED & variables.keys():
            raise RequestError("chat_template_kwargs", f"may not set {min(reserved)}")
        variables = {
            "add_generation_prompt": not variables.get("continue_final_message"),
            **variables,
        }
        try:
            return str(
                self._templates.apply_chat_template(
                    messages, tools=tools, tokenize=False, **variables
                )
            )
        except Exception as error:
            raise RequestError(
                "messages", f"the chat template refused them: {describe(error)}"
            ) from error

    @cached_property
    def longest_token(self) -> int:
        """In characters."""
        return max(map(len, self._codec.get_vocab()))

    @cached_property
    def _byte_of(self) -> dict[str, bytes]:
        return {character: bytes([byte]) for byte, character in bytes_to_unicode().items()}
