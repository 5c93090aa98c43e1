import json
import signal
import socket
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import httpx
import psutil
import pytest

from support.servers import as_process, events, in_thread, log_lines, metrics, until
from xllm import LLM
from xllm.frontend.text.grammar import GrammarCompiler

PATH = "/v1/completions"
LONG = {"prompt": "a secret", "max_tokens": 1000, "ignore_eos": True}
KEY = {"authorization": "Bearer k"}


def connect(client, body, receive_buffer=None):
    """Send a request, and leave the reply unread."""
    connection, data = socket.socket(), json.dumps(body)
    if receive_buffer:
        connection.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, receive_buffer)
    connection.connect(("127.0.0.1", client.base_url.port))
    head = f"Host: x\r\nAuthorization: Bearer k\r\nContent-Type: application/json\r\nContent-Length: {len(data)}"
    connection.sendall(f"POST {PATH} HTTP/1.1\r\n{head}\r\n\r\n{data}".encode())
    return connection


@pytest.mark.parametrize("key", [None, "k"])
@pytest.mark.parametrize("stream", [False, True])
def test_a_client_that_hangs_up_is_aborted_whether_queued_or_running(order, tiny, key, stream):
    with (
        LLM(tiny, device="puppet", max_seqs_per_batch=1) as llm,
        in_thread(llm, api_key=key) as client,
    ):
        order("slow")
        with connect(client, LONG | {"stream": stream}):
            until(lambda: llm.stats().running)
            with connect(client, LONG | {"stream": stream}):
                until(lambda: llm.stats().waiting)
            until(lambda: not llm.stats().waiting, 5)
        until(lambda: not llm.stats().used_pages, 5)
        assert metrics(client, headers=KEY)["xllm_requests_total:aborted"] == 2


def test_a_client_that_stops_reading_holds_up_nobody_and_is_dropped(llm, monkeypatch):
    monkeypatch.setattr("xllm.server.handler.STALL_SECONDS", 0.5)
    with (
        in_thread(llm) as client,
        connect(client, LONG | {"stream": True, "n": 8, "logprobs": 100}, 1024),
    ):
        until(lambda: llm.stats().running)
        assert client.post(PATH, json={"prompt": "b"}).status_code == 200
        until(lambda: metrics(client)["xllm_requests_total:aborted"] and not llm.stats().used_pages)


def test_requests_beyond_the_limit_get_429(order, tiny):
    with LLM(tiny, device="puppet") as llm, in_thread(llm, max_concurrent_requests=2) as client:
        order("slow")
        with connect(client, LONG), connect(client, LONG):
            until(lambda: llm.stats().running == 2)
            response = client.post(PATH, json=LONG)
            assert (response.status_code, response.headers["retry-after"]) == (429, "1")
            assert client.get("/health").status_code == 200
        until(lambda: client.post(PATH, json={"prompt": "b", "max_tokens": 1}).status_code == 200)


def test_a_slow_grammar_stalls_no_other_request(client, monkeypatch):
    compiling, release, compile_grammar = (
        threading.Semaphore(0),
        threading.Event(),
        GrammarCompiler.compile,
    )

    def slowly(*arguments):
        compiling.release()
        assert release.wait(30)
        return compile_grammar(*arguments)

    monkeypatch.setattr(GrammarCompiler, "compile", slowly)
    with ThreadPoolExecutor(50) as pool:
        slow = [
            pool.submit(client.post, PATH, json={"prompt": "a", "regex": "xy"}) for _ in range(50)
        ]
        assert all(compiling.acquire(timeout=30) for _ in slow)
        assert client.post(PATH, json={"prompt": "b"}).status_code == 200
        release.set()
        assert {each.result().json()["choices"][0]["text"] for each in slow} == {"xy"}


def test_metrics_hold_true_totals_under_chunking_cache_hits_preemption_and_choices(tiny):
    settings = {"device": "reference", "max_tokens_per_batch": 16, "max_cache_size": 10 * 10240}
    with LLM(tiny, **settings) as llm, in_thread(llm) as client:
        for _ in range(2):
            client.post(
                PATH, json={"prompt": [9] * 50, "n": 4, "max_tokens": 40, "ignore_eos": True}
            )
        client.post(PATH, json={"prompt": ""})
        client.post(PATH, json={"n": "x"})
        values = until(lambda: (now := metrics(client))["xllm_requests_total:invalid"] == 2 and now)
    expected = {
        "requests_total:ok": 2,
        "request_prompt_tokens_sum": 100,
        "request_generated_tokens_sum": 320,
        "request_generated_tokens_count": 2,
        "time_to_first_token_seconds_count": 2,
        "time_between_tokens_seconds_count": 2 * 4 * 39,
        "request_duration_seconds_count": 2,
        "prefix_cache_hit_tokens_total": 48,
        "kv_pages": 9,
        **dict.fromkeys(
            ["running_sequences", "waiting_sequences", "preempted_sequences", "kv_usage_ratio"], 0
        ),
    }
    assert {name: values[f"xllm_{name}"] for name in expected} == expected
    for name in (
        "preemptions_total",
        "eager_steps_total:unsupported",
        "device_memory_free_bytes",
        "stream_wait_seconds_total",
    ):
        assert values[f"xllm_{name}"] > 0


@pytest.fixture
def server(order, tiny, tmp_path):
    with ExitStack() as stack:
        yield lambda *flags: stack.enter_context(
            as_process(tmp_path / "log", tiny, "--device=puppet", *flags)
        )


def in_flight(client, pool, *bodies):
    replies = [pool.submit(client.post, PATH, json=body) for body in bodies]
    until(lambda: metrics(client)["xllm_running_sequences"] == len(bodies))
    return replies


@pytest.mark.parametrize(("fault", "message"), [("fail", "ECC"), ("hang", "hung")])
def test_a_dead_or_hung_engine_fails_requests_turns_health_and_ends_the_process(
    server, order, fault, message
):
    process, client = server("--step_timeout=2")
    order("slow")
    with ThreadPoolExecutor() as pool:
        whole, streamed = in_flight(client, pool, LONG, LONG | {"stream": True})
        order(fault)
        assert (
            whole.result().status_code,
            message in whole.result().json()["error"]["message"],
        ) == (503, True)
        assert message in events(streamed.result())[-1]["error"]["message"]
    assert client.get("/health").status_code == client.post(PATH, json=LONG).status_code == 503
    assert metrics(client)["xllm_stream_errors_total"] == (fault == "fail")
    assert process.wait(30) == 1


def test_sigterm_drains_and_each_request_logs_one_line_without_its_prompt(server, order, tmp_path):
    process, client = server("--drain_timeout=4")
    [listener] = [
        each for each in psutil.Process(process.pid).net_connections() if each.status == "LISTEN"
    ]
    assert listener.laddr.ip == "127.0.0.1"
    order("slow")
    with ThreadPoolExecutor() as pool:
        short, endless = in_flight(
            client, pool, LONG | {"max_tokens": 50, "request_id": "short"}, LONG
        )
        process.send_signal(signal.SIGTERM)
        assert short.result().json()["usage"]["completion_tokens"] == 50
        with pytest.raises(httpx.TransportError):
            client.get("/health")
        assert endless.result().status_code == 503
    assert process.wait(30) == 0
    [first, second] = [line for line in log_lines(tmp_path / "log") if line["event"] == "request"]
    assert (first["id"], first["outcome"], first["generated_tokens"], second["outcome"]) == (
        "short",
        "ok",
        50,
        "failed",
    )
    assert "secret" not in (tmp_path / "log").read_text()


def test_an_idle_server_uses_no_cpu(tiny, tmp_path):
    with as_process(tmp_path / "log", tiny) as (process, client):
        client.post(PATH, json={"prompt": "a"})
        time.sleep(0.5)
        assert psutil.Process(process.pid).cpu_percent(interval=2) < 3
