"""Large bodies and large replies."""

import json
import threading
import time

import pytest
from hypothesis import given
from hypothesis import strategies as st

from support.servers import connect, in_thread, post_head, until
from xllm.server import bodies, handler, json_chunks
from xllm.server.bodies import MAX_STRINGS_AND_CONTAINERS, MAX_VALUES, SMALL_BODY_BYTES
from xllm.server.errors import to_json

PATH = "/v1/completions"
JSON = {"content-type": "application/json"}
PADDING = b" " * SMALL_BODY_BYTES

awkward_text = st.text('\\"[]{},:aé', max_size=6)
json_values = st.recursive(
    st.none() | st.integers() | awkward_text,
    lambda inner: st.lists(inner) | st.dictionaries(awkward_text, inner),
    max_leaves=20,
)


def punctuation_of(value):
    if isinstance(value, list):
        return "[" + ",".join(map(punctuation_of, value)) + "]"
    if isinstance(value, dict):
        return "{" + ",".join('"' + punctuation_of(each) for each in value.values()) + "}"
    return '"' if isinstance(value, str) else ""


@given(json_values)
def test_the_scan_sees_the_structure_and_nothing_inside_strings(value):
    document = json.dumps(value, ensure_ascii=False).encode()
    assert bodies._punctuation(document).decode() == punctuation_of(value)


@given(json_values)
def test_chunks_add_up_to_the_same_json(value):
    assert b"".join(json_chunks.json_chunks(value)).decode() == to_json(value)


def test_long_lists_and_strings_are_split():
    value = {"tokens": list(range(100_000)), "text": "a" * 10**6}
    chunks = json_chunks.json_chunks(value)
    assert b"".join(chunks).decode() == to_json(value)
    assert max(map(len, chunks)) == json_chunks.CHUNK_BYTES


@pytest.mark.parametrize(
    ("item", "limit"), [(b"1,", MAX_VALUES), (b"{},", MAX_STRINGS_AND_CONTAINERS)]
)
def test_too_many_values_are_refused_with_the_limit(client, item, limit):
    response = client.post(PATH, content=b'{"prompt": [' + item * limit + b"1]}", headers=JSON)
    assert response.status_code == 400
    assert f"the limit is {limit}" in response.json()["error"]["message"]


@pytest.mark.parametrize("padding", [b"", PADDING], ids=["small", "large"])
def test_a_byte_order_mark_changes_nothing(client, padding):
    content = b'\xef\xbb\xbf{"prompt": "a"}\r\n' + padding
    assert client.post(PATH, content=content, headers=JSON).status_code == 200


@pytest.mark.parametrize(
    ("content_type", "status"),
    [("Application/JSON; charset=utf-8", 200), ("text/plain", 400), ("", 400)],
)
def test_only_json_is_taken(client, content_type, status):
    response = client.post(PATH, content='{"prompt": "a"}', headers={"content-type": content_type})
    assert response.status_code == status


def test_large_bodies_share_a_limit_on_memory_that_small_ones_escape(llm, monkeypatch):
    monkeypatch.setattr(bodies, "MAX_MEMORY_BYTES", 5 * len(PADDING))
    large = b'{"prompt": "a"}' + PADDING

    with in_thread(llm) as client:

        def status(content):
            return client.post(PATH, content=content, headers=JSON).status_code

        def statuses_beside_an_upload():
            with connect(client, post_head(PATH, 10**6) + PADDING * 4):
                time.sleep(0.2)
                return status(b'{"prompt": "a"}'), status(large)

        assert [status(large) for _ in range(6)] == [200] * 6
        until(lambda: statuses_beside_an_upload() == (200, 429))
        until(lambda: status(large) == 200)


@pytest.mark.parametrize(
    ("module", "function", "body"),
    [
        (bodies, "parse_large_body", {"prompt": "a", "user": "a" * SMALL_BODY_BYTES}),
        (handler, "json_chunks", {"prompt": [9] * 50, "echo": True, "logprobs": 100}),
    ],
    ids=["body", "reply"],
)
def test_large_work_is_done_off_the_event_loop(client, monkeypatch, module, function, body):
    threads = []
    original = getattr(module, function)

    def spy(*arguments):
        threads.append(threading.current_thread().name)
        return original(*arguments)

    monkeypatch.setattr(module, function, spy)
    assert client.post(PATH, json=body).json()["choices"]
    [thread] = threads
    assert thread.startswith("xllm-")
