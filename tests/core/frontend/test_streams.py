"""Whatever the pieces that text arrives in, the result is that of the whole."""

import pytest
import tokenizers
from hypothesis import given
from hypothesis import strategies as st
from transformers import PreTrainedTokenizerFast

from support.checkpoints import VOCAB, make_tokenizer
from xllm.frontend.text.detokenizer import Detokenizer
from xllm.frontend.text.reasoning import ReasoningParser
from xllm.frontend.text.stops import StopMatcher
from xllm.frontend.text.tokenizer import Tokenizer

SPACE = "\N{LOWER ONE EIGHTH BLOCK}"


def sentencepiece():
    pieces = ["<s>", SPACE, "a", "b", f"{SPACE}a", *(f"<0x{byte:02X}>" for byte in range(256))]
    model = tokenizers.models.BPE(
        {piece: i for i, piece in enumerate(pieces)}, [(SPACE, "a")], byte_fallback=True
    )
    codec, decoders = tokenizers.Tokenizer(model), tokenizers.decoders
    codec.pre_tokenizer = tokenizers.pre_tokenizers.Metaspace(prepend_scheme="first")
    steps = [
        decoders.Replace(SPACE, " "),
        decoders.ByteFallback(),
        decoders.Fuse(),
        decoders.Strip(" ", 1, 0),
    ]
    codec.decoder = decoders.Sequence(steps)
    return PreTrainedTokenizerFast(tokenizer_object=codec, bos_token="<s>")


BYTE_LEVEL, SENTENCEPIECE = Tokenizer(make_tokenizer()), Tokenizer(sentencepiece())


def streamed(tokenizer, prompt, tokens):
    detokenizer = Detokenizer(tokenizer, prompt, tokenizer.special_tokens)
    return "".join(map(detokenizer.push, tokens)) + detokenizer.flush()


@given(st.lists(st.integers(6, VOCAB - 1), max_size=80))
def test_any_tokens_give_their_bytes_with_replacements(tokens):
    expected = b"".join(map(BYTE_LEVEL.token_bytes, tokens)).decode(errors="replace")
    assert streamed(BYTE_LEVEL, [], tokens) == BYTE_LEVEL.decode(tokens) == expected


@pytest.mark.parametrize("tokenizer", [BYTE_LEVEL, SENTENCEPIECE])
@given(st.text("ab é漢🙂\n", max_size=10), st.text("ab é漢🙂\n", max_size=30))
def test_a_continuation_keeps_its_spaces_and_characters(tokenizer, start, rest):
    prompt, whole = (
        tokenizer.encode(text, "prompt", False) for text in (f"b{start}b", f"b{start}b{rest}")
    )
    if whole[: len(prompt)] == prompt:
        assert streamed(tokenizer, prompt, [0, *whole[len(prompt) :]]) == rest


def test_a_long_run_of_bad_bytes_comes_out_and_spares_what_follows():
    bad = BYTE_LEVEL.encode("é", "prompt", False)[1]
    for count in range(28, 70):
        tokens = [bad] * count + BYTE_LEVEL.encode("🙂🙂", "prompt", False)
        assert streamed(BYTE_LEVEL, [], tokens) == "\ufffd" * count + "🙂🙂"


@given(
    st.lists(st.text("abc", max_size=4)),
    st.lists(st.text("abc", min_size=1, max_size=4), max_size=3),
)
def test_text_ends_at_the_stop_string_that_is_complete_first(pieces, stops):
    matcher, out, whole = StopMatcher(stops), "", "".join(pieces)
    for piece in pieces:
        out += "" if matcher.matched else matcher.push(piece)
    matches = [(whole.find(stop) + len(stop), whole.find(stop)) for stop in stops if stop in whole]
    assert out + matcher.flush() == whole[: min(matches)[1] if matches else None]


def test_only_the_start_of_a_match_is_held_back():
    matcher = StopMatcher(["END"])
    assert [matcher.push(piece) for piece in ("the E", "N", "VY E", "ND.")] == [
        "the ",
        "",
        "ENVY ",
        "",
    ]


@pytest.mark.parametrize(
    ("text", "already_open", "expected"),
    [
        (
            "\n<think>\nOne <b> two\n</think>\n\nThe answer \n",
            False,
            ("One <b> two", "The answer \n"),
        ),
        ("One\n</think>Two </think>", True, ("One", "Two </think>")),
        ("<think>cut </thi", False, ("cut </thi", "")),
        (" <thing> <think>", False, ("", " <thing> <think>")),
        ("<thi", False, ("", "<thi")),
    ],
)
def test_reasoning_is_split_from_the_answer(text, already_open, expected):
    for size in range(1, len(text) + 1):
        parser = ReasoningParser(already_open=already_open)
        parts = [
            parser.push(text[i : i + size], last=i + size >= len(text))
            for i in range(0, len(text), size)
        ]
        assert tuple(map("".join, zip(*parts, strict=True))) == expected
