"""Whatever the pieces that text arrives in, the result is that of the whole."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from support.checkpoints import VOCAB, make_tokenizer
from support.sentencepiece import make_sentencepiece
from xllm.frontend.text.detokenizer import Detokenizer
from xllm.frontend.text.reasoning import THINK, ReasoningParser
from xllm.frontend.text.stops import StopMatcher
from xllm.frontend.text.tokenizer import Tokenizer

BYTE_LEVEL = Tokenizer(make_tokenizer())
SENTENCEPIECE = Tokenizer(make_sentencepiece())


def streamed(tokenizer, prompt, tokens):
    detokenizer = Detokenizer(tokenizer, prompt, tokenizer.special_tokens)
    return "".join(map(detokenizer.push, tokens)) + detokenizer.flush()


@given(st.lists(st.integers(6, VOCAB - 1), max_size=80))
def test_any_tokens_give_their_bytes_with_replacements(tokens):
    expected = b"".join(map(BYTE_LEVEL.token_bytes, tokens)).decode(errors="replace")
    assert streamed(BYTE_LEVEL, [], tokens) == expected
    assert BYTE_LEVEL.decode(tokens) == expected


@pytest.mark.parametrize("tokenizer", [BYTE_LEVEL, SENTENCEPIECE])
@given(st.text("ab é漢🙂\n", max_size=10), st.text("ab é漢🙂\n", max_size=30))
def test_a_continuation_keeps_its_spaces_and_characters(tokenizer, start, rest):
    prompt = tokenizer.encode(f"b{start}b", "prompt", False)
    whole = tokenizer.encode(f"b{start}b{rest}", "prompt", False)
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
    matcher = StopMatcher(stops)
    out = "".join(matcher.push(piece) for piece in pieces if not matcher.matched)

    whole = "".join(pieces)
    matches = [(whole.find(stop) + len(stop), whole.find(stop)) for stop in stops if stop in whole]
    assert out + matcher.flush() == whole[: min(matches)[1] if matches else None]


def test_only_the_start_of_a_match_is_held_back():
    matcher = StopMatcher(["END"])
    assert matcher.push("the E") == "the "
    assert matcher.push("N") == ""
    assert matcher.push("VY E") == "ENVY "
    assert matcher.push("ND.") == ""
    assert matcher.matched == "END"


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
        parser = ReasoningParser(THINK, already_open=already_open)
        parts = [
            parser.push(text[i : i + size], last=i + size >= len(text))
            for i in range(0, len(text), size)
        ]
        assert tuple(map("".join, zip(*parts, strict=True))) == expected
