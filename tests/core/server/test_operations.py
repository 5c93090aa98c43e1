"""A server's life: hang-ups, limits on requests, keep-alives, logs, metrics and shutdown."""

import signal
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import anthropic
import httpx
import openai
import psutil
import pytest
from structlog.testing import capture_logs

from support.servers import (
    as_process,
    events,
    in_thread,
    is_alive,
    log_lines,
    metrics,
    send_post,
    until,
)
from xllm import LLM
from xllm.server.protocols.completions import CompletionBody
from xllm.server.writer import ResponseWriter

PATH = "/v1/completions"
LONG = {"prompt": "a secret", "max_tokens": 1000, "ignore_eos": True}
KEY = {"authorization": "Bearer k"}
HELLO = [{"role": "user", "content": "Hello"}]


class Gate:
    """Holds up a method of each body whose prompt is "slow", until `release` is set."""

    def __init__(self, monkeypatch, owner, name):
        self.entered = threading.Semaphore(0)
        self.release = threading.Event()
        original = getattr(owner, name)

        def held(body, *arguments):
            if body.prompt == "slow":
                self.entered.release()
                assert self.release.wait(30)
            return original(body, *arguments)

        monkeypatch.setattr(owner, name, held)


@pytest.mark.parametrize("key", [None, "k"])
@pytest.mark.parametrize("stream", [False, True])
def test_a_client_that_hangs_up_is_aborted_whether_queued_or_running(order, tiny, key, stream):
    body = LONG | {"stream": stream}
    with (
        LLM(tiny, device="puppet", max_seqs_per_batch=1) as llm,
        in_thread(llm, api_key=key) as client,
    ):
        order("slow")
        with send_post(client, PATH, body):
            until(lambda: llm.stats().running)
            with send_post(client, PATH, body):
                until(lambda: llm.stats().waiting)
            until(lambda: not llm.stats().waiting, 5)
        until(lambda: not llm.stats().used_pages, 5)
        assert metrics(client, headers=KEY)["xllm_requests_total:aborted"] == 2


def test_requests_beyond_the_limit_get_429_before_they_are_parsed(order, tiny):
    with LLM(tiny, device="puppet") as llm, in_thread(llm, max_concurrent_requests=2) as client:
        order("slow")
        with send_post(client, PATH, LONG), send_post(client, PATH, LONG):
            until(lambda: llm.stats().running == 2)
            for path in (PATH, "/tokenize", "/detokenize", "/v1/messages/count_tokens"):
                response = client.post(path, content=b"not JSON")
                assert response.status_code == 429
                assert response.headers["retry-after"] == "1"
            assert client.get("/health").status_code == 200
        until(lambda: client.post(PATH, json={"prompt": "b", "max_tokens": 1}).status_code == 200)


def test_a_request_counts_until_its_thread_ends_though_its_client_is_gone(llm, monkeypatch):
    gate = Gate(monkeypatch, CompletionBody, "start")
    with in_thread(llm, max_concurrent_requests=1) as client:
        with send_post(client, PATH, {"prompt": "slow"}):
            assert gate.entered.acquire(timeout=30)
        until(lambda: metrics(client)["xllm_requests_total:aborted"])
        assert client.post("/tokenize", json={"prompt": "a"}).status_code == 429
        assert metrics(client)["xllm_active_requests"] == 1

        gate.release.set()
        until(lambda: client.post("/tokenize", json={"prompt": "a"}).status_code == 200)


def test_requests_that_are_slow_to_prepare_stall_no_other(client, monkeypatch):
    gate = Gate(monkeypatch, CompletionBody, "start")
    body = {"prompt": "slow", "regex": "xy"}
    with ThreadPoolExecutor(50) as pool:
        slow = [pool.submit(client.post, PATH, json=body) for _ in range(50)]
        assert all(gate.entered.acquire(timeout=30) for _ in slow)
        assert client.post(PATH, json={"prompt": "b"}).status_code == 200

        gate.release.set()
        assert {each.result().json()["choices"][0]["text"] for each in slow} == {"xy"}


def stream_chat(url):
    completions = openai.OpenAI(base_url=f"{url}/v1", api_key="k").chat.completions
    with completions.stream(model="m", messages=HELLO, max_tokens=4, temperature=0) as stream:
        return "".join(event.delta for event in stream if event.type == "content.delta")


def stream_response(url):
    responses = openai.OpenAI(base_url=f"{url}/v1", api_key="k").responses
    with responses.stream(model="m", input="Hello", max_output_tokens=4, temperature=0) as stream:
        return "".join(event.delta for event in stream if event.type.endswith("text.delta"))


def stream_message(url):
    messages = anthropic.Anthropic(base_url=str(url), api_key="k").messages
    greedy = {"temperature": 0}
    with messages.stream(model="m", messages=HELLO, max_tokens=4, extra_body=greedy) as stream:
        return stream.get_final_text()


@pytest.mark.parametrize(
    ("read_text", "keep_alive"),
    [
        (stream_chat, ": keep-alive\n\n"),
        (stream_response, ": keep-alive\n\n"),
        (stream_message, 'event: ping\ndata: {"type":"ping"}\n\n'),
    ],
)
def test_a_silent_stream_sends_keep_alives_that_the_sdks_skip(
    order, tiny, monkeypatch, read_text, keep_alive
):
    sent = []
    send_events = ResponseWriter.send_events

    async def spy(writer, frames):
        sent.append(frames)
        await send_events(writer, frames)

    monkeypatch.setattr(ResponseWriter, "send_events", spy)
    with LLM(tiny, device="puppet") as llm, in_thread(llm) as client, ThreadPoolExecutor() as pool:
        undisturbed = read_text(client.base_url)
        monkeypatch.setattr("xllm.server.handler.KEEP_ALIVE_SECONDS", 0.01)
        order("hang")
        text = pool.submit(read_text, client.base_url)
        until(lambda: sent.count(keep_alive) >= 2)
        order("slow")
        assert text.result() == undisturbed
        assert undisturbed


def test_models_report_the_length_that_the_cache_can_hold(tiny):
    with LLM(tiny, device="reference", max_cache_size=10 * 10240) as llm, in_thread(llm) as client:
        [card] = client.get("/v1/models").json()["data"]
        length = card["max_model_len"]
        longest = client.post(PATH, json={"prompt": [9] * (length - 1), "max_tokens": 1})
        too_long = client.post(PATH, json={"prompt": [9] * length, "max_tokens": 1})
    assert length < 1024  # the model's context
    assert longest.status_code == 200
    assert too_long.status_code == 400


@pytest.mark.parametrize(
    ("path", "options", "status", "field", "reason"),
    [
        (PATH, {"json": {"prompt": "a secret"}, "headers": {}}, 401, None, "API key"),
        (PATH, {"json": {"prompt": "a secret", "n": "a secret"}}, 400, "n", "integer"),
        (PATH, {"json": {"prompt": "a secret " * 1000}}, 400, "prompt", "too long"),
        (PATH, {"json": {"prompt": "a", "regex": "(a secret"}}, 400, "regex", ""),
        (PATH, {"json": "a secret"}, 400, None, "JSON object"),
        (PATH, {"content": b"a secret" * 2**22}, 413, None, "limit"),
        ("/detokenize", {"json": {"tokens": [-1]}}, 400, "tokens", "vocabulary"),
        ("/%1b[2J%0Aforged", {}, 404, None, "Not Found"),
        ("/health", {"headers": {"cookie": "a secret" * 9000}}, 431, None, "limit"),
    ],
    ids=lambda value: value if isinstance(value, int) else "",
)
def test_a_refusal_logs_one_line_with_its_cause_and_no_prompt(
    llm, path, options, status, field, reason
):
    with capture_logs() as lines, in_thread(llm, api_key="k") as client:
        assert client.post(path, **{"headers": KEY, **options}).status_code == status

    [line] = [line for line in lines if line["event"] == "request"]
    assert line["status"] == status
    assert line["field"] == field
    assert reason in line["reason"]
    assert line["route"].isprintable()
    assert "secret" not in str(lines)


def test_metrics_hold_true_totals_under_chunking_cache_hits_preemption_and_choices(tiny):
    settings = {"device": "reference", "max_tokens_per_batch": 16, "max_cache_size": 10 * 10240}
    body = {"prompt": [9] * 50, "n": 4, "max_tokens": 40, "ignore_eos": True}
    with LLM(tiny, **settings) as llm, in_thread(llm) as client:
        client.post(PATH, json=body)
        client.post(PATH, json=body)
        client.post(PATH, json={"prompt": ""})
        client.post(PATH, json={"n": "x"})
        until(lambda: metrics(client)["xllm_requests_total:invalid"] == 2)
        values = metrics(client)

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
        "running_sequences": 0,
        "waiting_sequences": 0,
        "preempted_sequences": 0,
        "kv_usage_ratio": 0,
    }
    assert {name: values[f"xllm_{name}"] for name in expected} == expected
    assert values["xllm_preemptions_total"] > 0
    assert values["xllm_eager_steps_total:unsupported"] > 0
    assert values["xllm_device_memory_free_bytes"] > 0
    assert values["xllm_stream_wait_seconds_total"] > 0


@pytest.fixture
def server(order, tiny, tmp_path):
    """`server(*flags)` starts a process on the puppet backend, and returns it with a client."""
    with ExitStack() as stack:
        yield lambda *flags: stack.enter_context(
            as_process(tmp_path / "log", tiny, "--device=puppet", *flags)
        )


def in_flight(client, pool, *bodies):
    replies = [pool.submit(client.post, PATH, json=body) for body in bodies]
    until(lambda: metrics(client)["xllm_running_sequences"] == len(bodies))
    return replies


@pytest.mark.parametrize(
    ("fault", "message", "mode"),
    [("fail", "ECC", "thread"), ("hang", "hung", "process")],
)
def test_a_dead_or_hung_engine_fails_requests_turns_health_and_ends_the_process(
    server, order, fault, message, mode
):
    process, client = server("--step_timeout=2", f"--engine_mode={mode}")
    children = psutil.Process(process.pid).children()
    order("slow")
    with ThreadPoolExecutor() as pool:
        whole, streamed = in_flight(client, pool, LONG, LONG | {"stream": True})
        order(fault)
        assert whole.result().status_code == 503
        assert message in whole.result().json()["error"]["message"]
        assert message in events(streamed.result())[-1]["error"]["message"]

    assert client.get("/health").status_code == 503
    assert client.post(PATH, json=LONG).status_code == 503
    assert metrics(client)["xllm_stream_errors_total"] == (fault == "fail")
    assert process.wait(30) == 1
    until(lambda: not any(map(is_alive, children)))


def test_sigterm_drains_and_exits_though_the_device_hangs(server, order, tmp_path):
    process, client = server("--drain_timeout=4")
    [engine] = psutil.Process(process.pid).children()
    sockets = psutil.Process(process.pid).net_connections()
    assert {each.laddr.ip for each in sockets if each.status == "LISTEN"} == {"127.0.0.1"}

    order("slow")
    short_body = LONG | {"max_tokens": 50, "request_id": "short"}
    with ThreadPoolExecutor() as pool:
        short, whole, streamed = in_flight(client, pool, short_body, LONG, LONG | {"stream": True})
        process.send_signal(signal.SIGTERM)
        engine.terminate()  # as a service manager does
        assert short.result().json()["usage"]["completion_tokens"] == 50
        order("hang")
        with pytest.raises(httpx.TransportError):
            client.get("/health")
        assert whole.result().status_code == 503
        assert "shutting down" in events(streamed.result())[-1]["error"]["message"]
    assert process.wait(30) == 0
    until(lambda: not is_alive(engine))
    activated_in = [line["pid"] for line in log_lines(tmp_path / "log") if "pid" in line]
    assert activated_in == [engine.pid]

    lines = [line for line in log_lines(tmp_path / "log") if line["event"] == "request"]
    assert [line["outcome"] for line in lines] == ["ok", "failed", "failed"]
    assert lines[0]["id"] == "short"
    assert lines[0]["generated_tokens"] == 50
    assert "secret" not in (tmp_path / "log").read_text()


def test_an_idle_server_uses_no_cpu_and_exits_cleanly(tiny, tmp_path):
    with as_process(tmp_path / "log", tiny, "--engine_mode=process") as (process, client):
        server = psutil.Process(process.pid)
        [engine] = server.children()
        client.post(PATH, json={"prompt": "a"})
        time.sleep(0.5)
        assert server.cpu_percent(interval=2) < 3
        assert engine.cpu_percent(interval=1) < 3

        process.send_signal(signal.SIGTERM)
        assert process.wait(30) == 0
    assert not is_alive(engine)
    assert {line["level"] for line in log_lines(tmp_path / "log")} == {"info"}
