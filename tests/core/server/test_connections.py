"""The limits on connections, which hold for clients without the API key too."""

import http.client
import json
import resource
import time
from contextlib import ExitStack, suppress

import pytest
from structlog.testing import capture_logs

from support.servers import connect, in_thread, metrics, post_head, send_post, until
from xllm import LLM
from xllm.server import connections
from xllm.server.connections import MAX_HEAD_BYTES, MAX_HEADERS, ConnectionLimit

PATH = "/v1/completions"
HEALTH = b"GET /health HTTP/1.1\r\nHost: x\r\n"
CHUNKED = post_head(PATH, 0).replace(b"Content-Length: 0", b"Transfer-Encoding: chunked")


def read_reply(connection):
    response = http.client.HTTPResponse(connection)
    response.begin()
    return response.status, json.loads(response.read())


def read_until_closed(connection):
    received = b""
    with suppress(ConnectionResetError):
        while data := connection.recv(2**16):
            received += data
    return received


@pytest.mark.parametrize(
    "data",
    [
        HEALTH + b"Cookie: " + b"a" * (MAX_HEAD_BYTES + 4096),
        HEALTH + b"a: b\r\n" * MAX_HEADERS + b"\r\n",
        b"GET /" + b"a" * (MAX_HEAD_BYTES + 4096),
        CHUNKED + b"0\r\nTrailer: " + b"a" * (MAX_HEAD_BYTES + 4096),
    ],
    ids=["header", "count", "path", "trailer"],
)
def test_a_head_past_the_limit_gets_431_before_it_ends(client, data):
    with connect(client, data) as connection:
        status, reply = read_reply(connection)
    assert status == 431
    assert "limit" in reply["error"]["message"]


def test_large_heads_within_the_limit_do_not_add_up(client):
    for _ in range(3):
        assert client.get("/health", headers={"cookie": "a" * 60_000}).status_code == 200


@pytest.mark.parametrize(
    ("data", "part"), [(HEALTH, "head"), (post_head(PATH, 100) + b"{", "body")]
)
def test_a_request_that_stalls_gets_408(client, monkeypatch, data, part):
    monkeypatch.setattr(connections, f"{part.upper()}_SECONDS", 0.2)
    with connect(client, data) as connection:
        status, reply = read_reply(connection)
    assert status == 408
    assert part in reply["error"]["message"]


def test_a_slow_body_that_keeps_the_rate_is_taken(client, monkeypatch):
    monkeypatch.setattr(connections, "BODY_SECONDS", 1.5)
    pieces = [b'{"prompt": "a"', *[b" " * 2**15] * 10, b"}"]
    with connect(client, post_head(PATH, sum(map(len, pieces)))) as connection:
        for piece in pieces:
            connection.sendall(piece)
            time.sleep(0.2)
        status, _ = read_reply(connection)
    assert status == 200


@pytest.mark.parametrize(
    "data", [b"", b"\r\n", HEALTH + b"\r\n\r\n", HEALTH + b"Content-Length: 99\r\n\r\na"]
)
def test_an_idle_connection_is_closed(client, monkeypatch, data):
    monkeypatch.setattr(connections, "IDLE_SECONDS", 0.5)
    with connect(client, data) as connection:
        answered = read_until_closed(connection).startswith(b"HTTP/1.1 200")
    assert answered == data.startswith(HEALTH)


def test_a_body_sent_to_health_is_not_waited_for_and_not_read_for_ever(client, monkeypatch):
    monkeypatch.setattr(connections, "MAX_DISCARDED_BYTES", 2**20)
    with connect(client, HEALTH + b"Content-Length: 1000000000\r\n\r\n") as connection:
        assert read_reply(connection) == (200, {"status": "ok"})
        with pytest.raises(ConnectionError):
            connection.sendall(b"a" * 2**26)


def test_a_few_pipelined_requests_are_answered_and_a_flood_is_not(client):
    request = HEALTH + b"\r\n"
    with connect(client, request * 9 + HEALTH + b"Connection: close\r\n\r\n") as connection:
        assert read_until_closed(connection).count(b"HTTP/1.1 200") == 10
    with connect(client, request * 1000) as connection:
        status, _ = read_reply(connection)
    assert status == 429


def test_the_limit_on_connections_stays_below_that_on_open_files(monkeypatch):
    monkeypatch.setattr(resource, "getrlimit", lambda _: (1024, 4096))
    assert ConnectionLimit(200).maximum == 768
    assert ConnectionLimit(0).maximum == 768


def test_idle_connections_make_room_and_requests_in_flight_stay(order, tiny, monkeypatch):
    monkeypatch.setattr(connections, "MAX_SPARE_CONNECTIONS", 3)
    with (
        LLM(tiny, device="puppet") as llm,
        in_thread(llm, max_concurrent_requests=2) as client,
        ExitStack() as stack,
    ):
        order("hang")
        in_flight = stack.enter_context(send_post(client, PATH, {"prompt": "a"}))
        until(lambda: llm.stats().running)
        idle = [stack.enter_context(connect(client)) for _ in range(10)]

        assert client.get("/health").status_code == 200
        assert read_until_closed(idle[0]) == b""
        order("")
        status, _ = read_reply(in_flight)
        assert status == 200


def test_in_a_flood_only_the_first_evictions_are_explained(llm, monkeypatch):
    monkeypatch.setattr(connections, "MAX_SPARE_CONNECTIONS", 0)
    monkeypatch.setattr(connections, "FLOOD_EVICTIONS", 0)
    with (
        in_thread(llm, max_concurrent_requests=1) as client,
        capture_logs() as logs,
        connect(client, HEALTH) as evicted,
    ):
        time.sleep(0.5)  # for the server to read it
        assert client.get("/health").status_code == 200

        assert read_until_closed(evicted) == b""
        [summary] = until(lambda: [line for line in logs if line["event"] == "connections dropped"])
    assert summary["limit"] == 1


def test_in_a_flood_a_large_head_is_dropped_and_a_usual_one_is_not(client, monkeypatch):
    monkeypatch.setattr(ConnectionLimit, "is_flooded", True)
    with connect(client, HEALTH + b"Cookie: " + b"a" * 20_000 + b"\r\n\r\n") as connection:
        assert read_until_closed(connection) == b""
    assert client.get("/health", headers={"cookie": "a" * 7000}).status_code == 200


def test_a_small_body_in_pieces_is_answered_and_so_is_the_next_request(client):
    with connect(client) as connection:
        for _ in range(2):
            for piece in (post_head(PATH, 15), b'{"prompt"', b': "a"}'):
                connection.sendall(piece)
                time.sleep(0.05)
            status, _ = read_reply(connection)
            assert status == 200


def test_slow_bodies_do_not_count_as_concurrent_requests(llm):
    with (
        in_thread(llm, max_concurrent_requests=1) as client,
        connect(client, post_head(PATH, 100)),
    ):
        assert client.post(PATH, json={"prompt": "a"}).status_code == 200


@pytest.mark.parametrize("stream", [False, True])
def test_a_client_that_stops_reading_holds_up_nobody_and_is_dropped(llm, monkeypatch, stream):
    monkeypatch.setattr(connections, "STALL_SECONDS", 0.5)
    body = {"prompt": [9] * 500, "echo": True, "logprobs": 100, "n": 8, "stream": stream}
    with in_thread(llm) as client, send_post(client, PATH, body, receive_buffer=1024):
        assert client.post(PATH, json={"prompt": "b"}).status_code == 200
        until(lambda: metrics(client)["xllm_requests_total:aborted"], 120)
        until(lambda: not llm.stats().used_pages)
