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
    assert engine_settings(_parser().parse_args(["serve", *words.split()])) == {
        "model": "M",
        **settings,
    }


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
    status, out, errors = xllm(*[tiny if word == "M" else word for word in words.split()])
    assert (status != 0, out, errors.count("\n"), message in errors) == (True, "", 1, True)


def test_a_port_in_use_is_reported_before_the_model_loads(xllm):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        _, _, errors = xllm(
            "serve", "/no/such/folder", "--port", taken.getsockname()[1], "--log-format=json"
        )
    assert "cannot listen" in json.loads(errors)["reason"]


def test_devices(xllm, install):
    install("acme", "@hookimpl\ndef xllm_norm(): pass", priority=900)
    install("broken", "raise OSError('libacme.so [bold]')")
    status, out, _ = xllm("devices", "--json")
    rows = {row["name"]: row for row in json.loads(out)}
    assert (status, [name for name, row in rows.items() if row["selected"]]) == (0, ["acme"])
    assert (rows["acme"]["priority"], rows["acme"]["ops"], rows["acme"]["memory"]["free"] > 0) == (
        900,
        ["norm"],
        True,
    )
    assert (rows["broken"]["available"], rows["broken"]["reason"]) == (
        False,
        "OSError: libacme.so [bold]",
    )
    status, out, errors = xllm("devices", "--device", "broken")
    assert (status, "C++11 ABI" in out, "[bold]" in out, "libacme.so" in errors) == (
        1,
        True,
        True,
        True,
    )
