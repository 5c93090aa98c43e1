"""A checkpoint's tokenizer and chat template."""

import re
from collections.abc import Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

from transformers import AutoTokenizer
from transformers.convert_slow_tokenizer import bytes_to_unicode

from xllm.errors import CheckpointError, RequestError, describe

Message = Mapping[str, Any]


class Tokenizer:
    """Safe to use from several threads."""

    def __init__(self, folder: Path, config: Any) -> None:
        if not any((folder / name).exists() for name in ("tokenizer.json", "tokenizer.model", "vocab.json")):
            raise CheckpointError(f"{folder} has no tokenizer.json")
        try:
            self._templates: Any = AutoTokenizer.from_pretrained(folder, config=config, trust_remote_code=False)
            self._codec = self._templates.backend_tokenizer
        except Exception as error:
            raise CheckpointError(f"cannot load the tokenizer in {folder}: {describe(error)}") from error
        self._codec.no_truncation()
        self._codec.no_padding()
        self.eos_tokens = frozenset({self._templates.eos_token_id} - {None})
        self.has_chat_template = bool(self._templates.chat_template)
        self._added = {i: token.content for i, token in self._codec.get_added_tokens_decoder().items()}
        self._byte_level = "ByteLevel" in repr(self._codec.decoder)

    def encode(self, text: str, limit: int, *, add_special_tokens: bool = True, field: str = "prompt") -> list[int]:
        """Text that cannot possibly fit in `limit` tokens is refused without being tokenized."""
        if len(text) > limit and len(text) > limit * self._longest_token:
            raise RequestError(field, f"has {len(text)} characters, too many for the context of {limit} tokens")
        try:
            text.encode()
        except UnicodeEncodeError as error:
            raise RequestError(field, f"is not valid Unicode: a lone surrogate at character {error.start}") from None
        [encoding] = self._codec.encode_batch_fast([text], add_special_tokens=add_special_tokens)  # frees the GIL
        return list(encoding.ids)

    def decode(self, tokens: Sequence[int], *, skip_special_tokens: bool = False) -> str:
        return str(self._codec.decode(tokens, skip_special_tokens))

    def token_bytes(self, token: int) -> bytes:
        """What the token adds in the middle of a text, which need not be whole characters."""
        piece = self._codec.id_to_token(token) or ""
        if token in self._added:
            return str(piece).encode()
        if self._byte_level:
            return b"".join(self._byte_of.get(character) or character.encode() for character in piece)
        if re.fullmatch("<0x[0-9A-F]{2}>", piece):
            return bytes.fromhex(piece[3:5])
        return piece.replace("\N{LOWER ONE EIGHTH BLOCK}", " ").encode()

    def token_text(self, token: int) -> str:
        return self.token_bytes(token).decode(errors="replace")

    def render_chat(self, messages: Sequence[Message], **options: Any) -> str:
        """The template writes its own special tokens, so encode this without adding any."""
        if not self.has_chat_template:
            raise RequestError("messages", "this model has no chat template; give it a plain prompt")
        if not messages:
            raise RequestError("messages", "is empty")
        plain = [_plain(message, f"messages[{i}]") for i, message in enumerate(messages)]
        options = {"add_generation_prompt": not options.get("continue_final_message"), **options}
        if reserved := {"chat_template", "tokenize", "conversation"} & options.keys():
            raise RequestError("chat_template_kwargs", f"may not set {min(reserved)}")
        try:
            return str(self._templates.apply_chat_template(plain, tokenize=False, **options))
        except Exception as error:
            raise RequestError("messages", f"the chat template refused them: {describe(error)}") from error

    @cached_property
    def _longest_token(self) -> int:
        return max(map(len, self._codec.get_vocab()))

    @cached_property
    def _byte_of(self) -> dict[str, bytes]:
        return {character: bytes([byte]) for byte, character in bytes_to_unicode().items()}


def _plain(message: Message, field: str) -> Message:
    """A message as templates expect it: its content one string, and no role that only OpenAI has."""
    if not isinstance(message, Mapping) or not isinstance(message.get("role"), str):
        raise RequestError(field, "must be a mapping with a role and a content")
    content = message.get("content") or ""
    if isinstance(content, list):
        for part in content:
            kind = part.get("type") if isinstance(part, Mapping) else None
            if kind != "text" or not isinstance(part.get("text"), str):
                raise RequestError(f"{field}.content", f"this model takes text parts only, not one of type {kind!r}")
        content = "\n".join(part["text"] for part in content)
    if not isinstance(content, str):
        raise RequestError(f"{field}.content", "must be a string or a list of parts")
    return {**message, "role": "system" if message["role"] == "developer" else message["role"], "content": content}
