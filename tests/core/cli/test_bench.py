import json

from support.servers import in_thread

SMALL = ["--prompt-words=5", "--output-tokens=6", "--clients=1,3"]


def test_in_process_with_a_table_and_a_plot(xllm, tiny, tmp_path):
    status, out, _ = xllm(
        "bench", tiny, "--device=reference", *SMALL, "--plot", tmp_path / "plot.png"
    )
    assert (status, "share of the limit" in out, "unknown" in out) == (0, True, False)
    assert (tmp_path / "plot.png").read_bytes().startswith(b"\x89PNG")


def test_against_a_url(xllm, llm):
    with in_thread(llm, api_key="k") as client:
        status, out, _ = xllm(
            "bench", "--url", f"{client.base_url}/v1", "--api-key=k", *SMALL, "--json"
        )
        assert "401" in xllm("bench", "--url", client.base_url)[2]
    runs = json.loads(out)["runs"]
    assert (status, [(run["clients"], run["output_tokens"]) for run in runs]) == (
        0,
        [(1, 24), (3, 36)],
    )
    assert all(
        0 < run["share_of_hardware_limit"] < 1 < run["peak_device_memory_bytes"] for run in runs
    )
    assert all(
        run["first_token_ms"]["p50"] <= run["request_ms"]["p50"] <= run["request_ms"]["p99"]
        for run in runs
    )


def test_memory_may_be_unknown(xllm, install, tiny):
    install("acme", "@hookimpl\ndef xllm_memory_info(): return MemoryInfo()")
    _, out, _ = xllm("bench", tiny, "--device=acme", *SMALL, "--json")
    assert json.loads(out)["runs"][0]["peak_device_memory_bytes"] is None
