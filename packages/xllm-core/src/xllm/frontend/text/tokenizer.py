"""A checkpoint's tokenizer."""

import re
import secrets
from collections.abc import Iterable, Mapping, Sequence
from functools import cached_property
from itertools import takewhile
from typing import Any, NamedTuple, cast

import tokenizers
from attrs import Factory, frozen

from xllm.errors import TOO_LONG, RequestError
from xllm.frontend.text.escaping import check_unicode, is_control_token, token_pattern, unmark
from xllm.frontend.text.piecewise import PiecewiseEncoder

Message = Mapping[str, Any]

MAX_TOKENS = 2**20
"""In a text that need not fit the context."""


def _byte_alphabet() -> dict[str, int]:
    """Byte-level BPE writes a visible byte as itself, and the others as U+0100 and onward."""
    alphabet = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
    visible = [ord(character) for character in alphabet if ord(character) < 256]
    others = sorted(set(range(256)) - set(visible))
    return dict(zip(alphabet, visible + others, strict=True))


BYTE_ALPHABET = _byte_alphabet()
_BYTE_OF = {character: bytes([byte]) for character, byte in BYTE_ALPHABET.items()}


@frozen
class Pretrained:
    """The parts of a Transformers tokenizer that `Tokenizer` reads, under the same names."""

    backend_tokenizer: tokenizers.Tokenizer
    chat_template: str | dict[str, str] | None = None
    special_tokens_map: Mapping[str, Any] = Factory(dict)
    eos_token_id: int | None = None


@frozen
class TokenLimit:
    """The count at which tokenizing gives up, and the reason that the error then states."""

    tokens: int = MAX_TOKENS
    reason: str = f"the limit is {MAX_TOKENS}"
    truncates: bool = False
    """Whether it returns the tokens so far, which may be more, in place of an error."""


class PairFrame(NamedTuple):
    """The special tokens around two texts that a model reads together."""

    before: list[int]
    between: list[int]
    after: list[int]
    second_type: int | None
    """How many of all these precede the first token of type 1, if there is any."""


_DEFAULT_LIMIT = TokenLimit()


class Tokenizer:
    """Turns text into token ids and back. Thread-safe."""

    def __init__(self, pretrained: Any) -> None:
        self._codec = pretrained.backend_tokenizer
        self._codec.no_truncation()
        self._codec.no_padding()
        self._encoder = PiecewiseEncoder()
        self._byte_level = "ByteLevel" in repr(self._codec.decoder)
        self.decodes_by_bytes = isinstance(self._codec.decoder, tokenizers.decoders.ByteLevel)
        """Whether a text is just its tokens' bytes, so that no token changes another's text."""
        self._texts_alone: dict[int, str] = {}
        self.size: int = self._codec.get_vocab_size()

        templates = pretrained.chat_template or {}
        self.chat_templates: Mapping[str, str] = (
            templates if isinstance(templates, dict) else {"default": templates}
        )
        self.chat_template = "".join(self.chat_templates.values())
        """The source of all of them, to search in."""
        self.named_tokens: Mapping[str, Any] = dict(pretrained.special_tokens_map)
        """`bos_token` and the like, which templates use."""

        self._added = self._codec.get_added_tokens_decoder()
        self.eos_tokens = frozenset({pretrained.eos_token_id} - {None})
        self.special_tokens = frozenset(i for i, token in self._added.items() if token.special)
        self.control_tokens: Mapping[str, int] = {
            token.content: i
            for i, token in self._added.items()
            if is_control_token(token.content, special=token.special, template=self.chat_template)
        }
        """The tokens that only a template may write, by their text."""
        self._control_ids = frozenset(self.control_tokens.values())

    def encode(
        self, text: str, field: str, add_special_tokens: bool, limit: TokenLimit = _DEFAULT_LIMIT
    ) -> list[int]:
        """The ids of raw text, in which every control token counts."""
        check_unicode(text, field)
        tokens = _gather(self._encoder.pieces(self._codec, text, field), field, limit)
        return self._framed(tokens) if add_special_tokens else tokens

    def encode_escaped(
        self, prompt: str, field: str, add_special_tokens: bool, limit: TokenLimit = _DEFAULT_LIMIT
    ) -> list[int]:
        """The ids of a prompt with escaped text in it, where marked control tokens are text."""
        text = unmark(prompt)
        written = self.count_control_tokens(prompt)
        if self.count_control_tokens(text) == written:
            tokens = self.encode(text, field, False, limit)
            # A normalizer can make a control token out of other characters.
            if sum(map(self._control_ids.__contains__, tokens)) <= written:
                return self._framed(tokens) if add_special_tokens else tokens

        check_unicode(text, field)
        aliased = self._aliased_codec
        text = aliased.rewrite(self._control_pattern, prompt)
        pieces = self._encoder.pieces(aliased.codec, text, field)
        tokens = _gather(map(aliased.original_ids, pieces), field, limit)
        return self._framed(tokens) if add_special_tokens else tokens

    def decode(self, tokens: Sequence[int]) -> str:
        return str(self._codec.decode(tokens, skip_special_tokens=False))

    def decode_alone(self, token: int) -> str:
        """As `decode([token])`, but remembered."""
        text = self._texts_alone.get(token)
        if text is None:
            text = self.decode([token])
            self._texts_alone[token] = text
        return text

    def token_bytes(self, token: int) -> bytes:
        """What the token adds in the middle of a text, which need not be whole characters."""
        piece: str = self._codec.id_to_token(token) or ""
        if token in self._added:
            return piece.encode()
        if self._byte_level:
            return b"".join(_BYTE_OF.get(character) or character.encode() for character in piece)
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

    def count_control_tokens(self, text: str) -> int:
        """How many a text spells, not counting those that are escaped."""
        return sum(1 for _ in self._control_pattern.finditer(text))

    def _framed(self, tokens: list[int]) -> list[int]:
        before, after = self.frame
        return before + tokens + after

    @cached_property
    def frame(self) -> tuple[list[int], list[int]]:
        """The special tokens that go before and after any text."""
        sample = self._codec.encode("a", add_special_tokens=True)
        length = len(self._codec.encode("a", add_special_tokens=False))
        start = len(list(takewhile(bool, sample.special_tokens_mask)))
        return sample.ids[:start], sample.ids[start + length :]

    @cached_property
    def pair_frame(self) -> PairFrame:
        sample = self._codec.encode("a", "a", add_special_tokens=True)
        length = len(self._codec.encode("a", add_special_tokens=False))
        of_texts = [i for i, is_special in enumerate(sample.special_tokens_mask) if not is_special]
        first, second = of_texts[0], of_texts[length]

        ids = sample.ids
        second_type = sample.type_ids.index(1) - length if 1 in sample.type_ids else None
        return PairFrame(
            ids[:first], ids[first + length : second], ids[second + length :], second_type
        )

    @cached_property
    def _control_pattern(self) -> re.Pattern[str]:
        return token_pattern(self.control_tokens)

    @cached_property
    def _aliased_codec(self) -> "_AliasedCodec":
        return _AliasedCodec(self._codec, self.control_tokens)


class _AliasedCodec:
    """A tokenizer's twin that knows the control tokens only by aliases, which no user can type.

    Their usual spelling is then ordinary text. Since a prompt is still tokenized as a whole,
    spaces and merges around that text come out as they do anywhere else.
    """

    def __init__(self, original: Any, control_tokens: Mapping[str, int]) -> None:
        self.codec = tokenizers.Tokenizer(original.model)  # shares the vocabulary's memory
        self.codec.normalizer = original.normalizer
        self.codec.pre_tokenizer = original.pre_tokenizer
        secret = secrets.token_hex(8)
        self._aliases = {text: f"<{secret}_{i}>" for text, i in control_tokens.items()}

        added = original.get_added_tokens_decoder()
        twins = {i: self._twin(token) for i, token in added.items()}
        self.codec.add_tokens(list(twins.values()))

        # Some vocabularies can merge ordinary text into a control token. That is spelled out.
        model = original.model
        self._originals = {
            i: [piece.id for character in text for piece in model.tokenize(character)]
            for text, i in control_tokens.items()
            if model.token_to_id(text) == i and text != getattr(model, "unk_token", None)
        }
        for i, twin in twins.items():
            twin_id = cast(int, self.codec.token_to_id(twin.content))
            self._originals[twin_id] = [i]

    def rewrite(self, control_pattern: re.Pattern[str], prompt: str) -> str:
        """An escaped prompt without its marks, and with an alias for each real control token."""
        return unmark(control_pattern.sub(lambda match: self._aliases[match[0]], prompt))

    def original_ids(self, tokens: list[int]) -> list[int]:
        return [original for token in tokens for original in self._originals.get(token, (token,))]

    def _twin(self, token: Any) -> Any:
        alias = self._aliases.get(token.content)
        if alias is None:
            return token
        return tokenizers.AddedToken(
            alias, lstrip=token.lstrip, rstrip=token.rstrip, normalized=False
        )


def _gather(pieces: Iterable[list[int]], field: str, limit: TokenLimit) -> list[int]:
    tokens: list[int] = []
    for piece in pieces:
        tokens += piece
        if len(tokens) > limit.tokens:
            if limit.truncates:
                break
            problem = f"has at least {len(tokens)} tokens, but {limit.reason}"
            raise RequestError(field, problem, TOO_LONG)
    return tokens
