import json

import pytest

from support.servers import in_thread
from xllm.bench import report

SMALL = ["--prompt-words=5", "--output-tokens=6", "--clients=1,3"]


def test_in_process_with_a_table_and_a_plot(xllm, tiny, tmp_path):
    plot = tmp_path / "plot.png"
    result = xllm("bench", tiny, "--device=reference", *SMALL, "--plot", plot)

    assert result.status == 0
    assert "share of the limit" in result.out
    assert "unknown" not in result.out
    assert plot.read_bytes().startswith(b"\x89PNG")


def test_against_a_url(xllm, llm):
    with in_thread(llm, api_key="k") as client:
        result = xllm("bench", "--url", f"{client.base_url}/v1", "--api-key=k", *SMALL, "--json")
        without_key = xllm("bench", "--url", client.base_url)

    assert "401" in without_key.errors
    assert result.status == 0
    runs = json.loads(result.out)["runs"]
    assert [run["clients"] for run in runs] == [1, 3]
    assert [run["output_tokens"] for run in runs] == [24, 36]
    for run in runs:
        assert 0 < run["share_of_hardware_limit"] < 1
        assert run["peak_device_memory_bytes"] > 1
        assert run["first_token_ms"]["p50"] <= run["request_ms"]["p50"]
        assert run["request_ms"]["p50"] <= run["request_ms"]["p99"]


@pytest.mark.parametrize(("share", "explained"), [(1.3, True), (0.9, False), (None, False)])
def test_a_share_above_the_limit_is_explained(capsys, share, explained):
    run = dict.fromkeys(report._ROWS) | {"clients": 1, "share_of_hardware_limit": share}
    report.print_table({"model": "m", "hardware_limit": None, "runs": [run]})
    assert ("Speculation" in capsys.readouterr().out) == explained


def test_memory_may_be_unknown(xllm, install, tiny):
    install("acme", "@hookimpl\ndef xllm_memory_info(): return MemoryInfo()")
    result = xllm("bench", tiny, "--device=acme", *SMALL, "--json")
    assert json.loads(result.out)["runs"][0]["peak_device_memory_bytes"] is None
