"""Cases that are requests. Ten times the size is ten times the count where a limit is near."""

import base64
import io
import json
from typing import Any

from PIL import Image

from hostile_inputs.client import Post, case, post

COMPLETIONS = "/v1/completions"
CHAT = "/v1/chat/completions"
BODY_BYTES = 16_000_000
"""Just under the limit on a body."""


def _complete(**fields: Any) -> Post:
    return post(COMPLETIONS, **{"prompt": "Hello", "max_tokens": 8, **fields})


def _chat(content: Any = "Hello", **fields: Any) -> Post:
    messages = [{"role": "user", "content": content}]
    return post(CHAT, **{"messages": messages, "max_tokens": 8, **fields})


def _with_schema(schema: dict[str, Any]) -> Post:
    return _complete(response_format={"type": "json_schema", "json_schema": {"schema": schema}})


def _with_array(path: str, field: str, item: bytes, count: int) -> Post:
    return Post(path, b'{"%b":[%b%b]}' % (field.encode(), (item + b",") * (count - 1), item))


def _chained_definitions(count: int) -> dict[str, Any]:
    definitions = {f"d{i}": {"$ref": f"#/$defs/d{i + 1}"} for i in range(count)}
    return {"$ref": "#/$defs/d0", "$defs": {**definitions, f"d{count}": {"type": "integer"}}}


def _prose(characters: int) -> str:
    sentence = "The quick brown fox jumps over the lazy dog. "
    return sentence * (characters // len(sentence))


# Grammars


@case
def chained_defs(scale: int) -> list[Post]:
    return [_with_schema(_chained_definitions(1500 * scale))]


@case
def chained_defs_in_lark(scale: int) -> list[Post]:
    return [_complete(grammar=f"start: %json {json.dumps(_chained_definitions(1500 * scale))}")]


@case
def chained_defs_in_tool(scale: int) -> list[Post]:
    function = {"name": "f", "parameters": _chained_definitions(1500 * scale)}
    return [_chat(tools=[{"type": "function", "function": function}], tool_choice="required")]


@case
def nested_parentheses(scale: int) -> list[Post]:
    depth = 5000 * scale
    return [_complete(grammar="root ::= " + "(" * depth + '"a"' + ")" * depth)]


@case
def long_regex(scale: int) -> list[Post]:
    return [_complete(regex="a?b?" * 50_000 * scale)]


@case
def regex_that_fails_late(scale: int) -> list[Post]:
    return [_complete(regex="x{70}" + "a?b?" * 300 * scale, max_tokens=100)]


@case
def growing_lexers(scale: int) -> list[Post]:
    patterns = [f"x{{70}}[ -~]*[aeiou][ -~]{{{60 + number}}}" for number in range(10 * scale)]
    return [_complete(regex=pattern, max_tokens=150) for pattern in patterns]


@case
def ambiguous_grammar(scale: int) -> list[Post]:
    return [_complete(grammar="start: s\ns: s s | /[a-z ]/", n=128, max_tokens=50)] * scale


@case
def choice_for_many_prompts(scale: int) -> list[Post]:
    choices = [f"option {number}" for number in range(1000 * scale)]
    return [_complete(prompt=["Pick:"] * 4096, choice=choices, max_tokens=2)]


@case
def optional_properties(scale: int) -> list[Post]:
    properties = {f"field{number}": {"type": "integer"} for number in range(600 * scale)}
    return [_with_schema({"type": "object", "properties": properties})]


# Large replies


@case
def echo_logprobs(scale: int) -> list[Post]:
    return [_complete(prompt=[9] * 500, echo=True, logprobs=100, n=128)] * scale


@case
def largest_reply(scale: int) -> list[Post]:
    return [_complete(prompt=[9] * 500, echo=True, logprobs=100, n=19, max_tokens=1)] * scale


@case
def largest_stream(scale: int) -> list[Post]:
    request = _complete(prompt=[9] * 500, echo=True, logprobs=100, n=19, max_tokens=1, stream=True)
    return [request] * scale


@case
def chat_logprobs(scale: int) -> list[Post]:
    return [_chat(logprobs=True, top_logprobs=100, n=128, max_tokens=20, ignore_eos=True)] * scale


@case
def many_stop_strings(scale: int) -> list[Post]:
    stops = [f"{number}{'e' * 900}" for number in range(64)]
    return [_complete(stop=stops, n=128)] * scale


# Long texts


@case
def tokenize(scale: int) -> list[Post]:
    return [post("/tokenize", prompt=_prose(BODY_BYTES))] * scale


@case
def tokenize_one_word(scale: int) -> list[Post]:
    return [post("/tokenize", prompt="a" * BODY_BYTES)] * scale


@case
def tokenize_within_limit(scale: int) -> list[Post]:
    return [post("/tokenize", prompt=_prose(10**6), return_token_strs=True)] * scale


@case
def detokenize(scale: int) -> list[Post]:
    return [_with_array("/detokenize", "tokens", b"300", 10**6)] * scale


@case
def count_tokens(scale: int) -> list[Post]:
    messages = [{"role": "user", "content": _prose(BODY_BYTES)}]
    return [post("/v1/messages/count_tokens", messages=messages)] * scale


@case
def long_prompt(scale: int) -> list[Post]:
    return [_complete(prompt=_prose(BODY_BYTES))] * scale


@case
def many_messages(scale: int) -> list[Post]:
    turn = [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Hi"}]
    return [_chat(messages=turn * 5000)] * scale


# Images


def _image_part(side: int, shade: int) -> dict[str, Any]:
    picture = Image.new("1", (side, side))
    picture.putpixel((shade, 0), 1)  # so that no cache takes one image for another
    file = io.BytesIO()
    picture.save(file, "PNG")
    url = f"data:image/png;base64,{base64.b64encode(file.getvalue()).decode()}"
    return {"type": "image_url", "image_url": {"url": url}}


@case
def large_images(scale: int) -> list[Post]:
    return [_chat([_image_part(8000, shade) for shade in range(8)])] * scale


@case
def one_large_image(scale: int) -> list[Post]:
    return [_chat([_image_part(8000, shade)]) for shade in range(scale)]


# The shape of a body


@case
def body_past_limit(scale: int) -> list[Post]:
    return [Post(COMPLETIONS, b" " * 17 * 2**20 * scale)]


@case
def deep_nesting(scale: int) -> list[Post]:
    return [Post(COMPLETIONS, b'{"metadata":' + b"[" * 10**6 * scale)]


@case
def empty_objects(scale: int) -> list[Post]:
    return [_with_array(CHAT, "messages", b"{}", BODY_BYTES // 3)] * scale


@case
def most_token_ids(scale: int) -> list[Post]:
    return [_with_array(COMPLETIONS, "prompt", b"300", 3_990_000)] * scale


@case
def most_objects(scale: int) -> list[Post]:
    return [_with_array(CHAT, "tools", b"{}", 490_000)] * scale


@case
def wrong_items(scale: int) -> list[Post]:
    """Each item could be an error of its own."""
    fields = [
        (COMPLETIONS, "stop"),
        (COMPLETIONS, "choice"),
        (CHAT, "messages"),
        ("/v1/messages", "system"),
        ("/v1/responses", "input"),
        ("/v1/rerank", "documents"),
    ]
    return [_with_array(path, field, b"1", 390_000 * scale) for path, field in fields]


@case
def long_integers(scale: int) -> list[Post]:
    return [_with_array(COMPLETIONS, "prompt", b"9" * 4000, 3900)] * scale


@case
def unknown_fields(scale: int) -> list[Post]:
    return [_complete(**{f"field_{number}": 1 for number in range(49_000 * scale)})]


@case
def many_requests(scale: int) -> list[Post]:
    return [_complete(max_tokens=2)] * 50 * scale
