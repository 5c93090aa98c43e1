import json
import socket

import pytest

from xllm.cli import _parser
from xllm.cli.flags import engine_settings


@pytest.mark.parametrize(
    ("words", "settings"),
    [
        ("--model=M --enable_prefix_cache=false", {"enable_prefix_cache": False}),
        (
            "M --enable-prefix-cache false --max-tokens-per-batch 9",
            {"enable_prefix_cache": False, "max_tokens_per_batch": 9},
        ),
        ("--enable_graph M", {"enable_graph": True}),
        (
            "--noenable_graph M --no-enable-chunked-prefill",
            {"enable_graph": False, "enable_chunked_prefill": False},
        ),
        ("M --devices=npu:1 --backend=llm", {"device": "npu:1", "backend": "llm"}),
        ("M --device_id=2", {"device": "auto:2"}),
        ("M --max_tokens_per_chunk_for_prefill -1", {"max_tokens_per_chunk_for_prefill": -1}),
        ("M --tool_call_parser=llama3_json", {"tool_call_parser": "llama3_json"}),
    ],
)
def test_flags_are_spelled_with_dashes_or_as_in_gflags(words, settings):
    arguments = _parser().parse_args(["serve", *words.split()])
    assert engine_settings(arguments) == {"model": "M", **settings}


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("serve --port=0", "name one model"),
        ("--model=/no/such/folder --port=0", "neither a folder"),
        ("serve M --port=0 --backend cuda", "--device"),
        ("serve M --port=0 --device=nonesuch", "no backend named"),
        ("serve M --port=99999", "port must be"),
        ("serve M --api-key=", "api_key must be"),
        ("serve M --enable_graph=maybe", "true or false"),
        ("serve M --enable_disagg_pd=true", "unrecognized"),
        ("chat M --temperature=-1", "temperature"),
        ("chat M --tool-call-parser=kimi", "tool_call_parser must be"),
        ("batch M -i missing.jsonl -o out.jsonl", "missing.jsonl"),
        ("bench M --clients=0", "--clients"),
    ],
)
def test_a_mistake_gets_one_line(xllm, tiny, words, message):
    result = xllm(*[tiny if word == "M" else word for word in words.split()])
    assert result.status != 0
    assert result.out == ""
    assert result.errors.count("\n") == 1
    assert message in result.errors


def test_a_port_in_use_is_reported_before_the_model_loads(xllm):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        _, port = taken.getsockname()
        result = xllm("serve", "/no/such/folder", "--port", port, "--log-format=json")
    assert "cannot listen" in json.loads(result.errors)["reason"]


@pytest.fixture
def two_plugins(install):
    install("acme", "@hookimpl\ndef xllm_norm(): pass", priority=900)
    install("broken", "raise OSError('libacme.so [bold]')")


def test_devices_as_json(xllm, two_plugins):
    result = xllm("devices", "--json")
    rows = {row["name"]: row for row in json.loads(result.out)}

    assert result.status == 0
    assert [name for name, row in rows.items() if row["selected"]] == ["acme"]
    assert rows["acme"]["priority"] == 900
    assert rows["acme"]["ops"] == ["norm"]
    assert rows["acme"]["memory"]["free"] > 0
    assert rows["broken"]["available"] is False
    assert rows["broken"]["reason"] == "OSError: libacme.so [bold]"


def test_devices_fails_for_a_broken_backend_that_is_named(xllm, two_plugins):
    result = xllm("devices", "--device", "broken")
    assert result.status == 1
    assert "C++11 ABI" in result.out
    assert "[bold]" in result.out
    assert "libacme.so" in result.errors
