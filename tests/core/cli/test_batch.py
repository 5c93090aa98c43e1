import json
import shutil

import pytest

BODIES = {
    "/v1/completions": {"prompt": "Ünï", "max_tokens": 4},
    "/v1/chat/completions": {"messages": [{"role": "user", "content": "Hi"}], "max_tokens": 4},
    "/v1/responses": {"input": "Hi", "max_output_tokens": 4},
}
GOOD = [
    json.dumps(
        {"custom_id": f"r{i}", "method": "POST", "url": url, "body": {**body, "seed": i}},
        ensure_ascii=False,
    ).encode()
    for i, (url, body) in enumerate(BODIES.items())
]


@pytest.fixture
def batch(xllm, tiny, tmp_path):
    def run(content, output=tmp_path / "out.jsonl", model=tiny, device="reference"):
        (tmp_path / "in.jsonl").write_bytes(content)
        status, _, errors = xllm(
            "batch", model, "-i", tmp_path / "in.jsonl", "-o", output, "--device", device
        )
        return errors if status else [json.loads(line) for line in output.read_text().splitlines()]

    return run


def test_a_bad_line_gets_a_record_with_its_number_and_the_rest_runs(batch):
    bad = {
        b"{oops": "not valid JSON",
        b"[1]": "custom_id",
        b'{"custom_id": "caf\xe9"}': "not UTF-8",
        b"[" * 5000: "nests deeper",
        GOOD[0].replace(b"completions", b"images"): "url",
        GOOD[0].replace(b'"seed"', b'"sead"'): "sead",
        GOOD[0].replace(b": 4", b": 4000"): "max_tokens",
    }
    records = batch(b"\n".join([*bad, b"", *GOOD]))
    errors = sorted(
        (record["error"]["line"], record["error"]["message"])
        for record in records
        if record["error"]
    )
    assert [
        (line, cause in text) for (line, text), cause in zip(errors, bad.values(), strict=True)
    ] == [(line, True) for line in range(1, 8)]
    assert sorted(
        record["custom_id"] for record in records if record["response"]["status_code"] == 200
    ) == [
        "r0",
        "r1",
        "r2",
    ]


def test_a_windows_file_gives_the_clean_files_results(batch, tmp_path):
    def texts(records):
        return {record["id"]: record["response"]["body"].get("choices") for record in records}

    windows = b"\xef\xbb\xbf" + b"\r\n\r\n".join(GOOD) + b"\r\n"
    assert texts(batch(windows, tmp_path / "other.jsonl")) == texts(batch(b"\n".join(GOOD)))


@pytest.mark.parametrize("torn", [0, 1, 5, 200, -1])
def test_an_interrupted_run_resumes_without_losing_or_repeating(batch, tmp_path, torn):
    content, output = b"\n".join([b"{oops", *GOOD, GOOD[0]]), tmp_path / "out.jsonl"
    ids = [record["id"] for record in batch(content)]
    lines = output.read_bytes().splitlines(keepends=True)
    output.write_bytes(b"".join(lines[:2]) + lines[2][:torn])
    assert sorted(record["id"] for record in batch(content)) == sorted(set(ids))
    assert (len(ids), output.read_bytes().startswith(b"".join(lines[:2]))) == (5, True)


def test_what_a_failed_engine_left_runs_next_time(batch, order, monkeypatch):
    from xllm.cli import batch as command

    def load_then_fail(arguments, load=command.load_model):
        llm = load(arguments)
        order("fail")
        return llm

    with monkeypatch.context() as patch:
        patch.setattr(command, "load_model", load_then_fail)
        assert "ECC" in batch(b"\n".join(GOOD), device="puppet")
    assert [record["error"] for record in batch(b"\n".join(GOOD))] == [None] * 3


def test_a_file_that_is_not_this_batchs_output_is_left_alone(batch, tiny, tmp_path):
    assert "other than the input" in batch(GOOD[0], tmp_path / "in.jsonl")
    (notes := tmp_path / "notes").write_text("my notes")
    assert ("no batch result" in batch(GOOD[0], notes), notes.read_text()) == (True, "my notes")
    batch(GOOD[0])
    assert "results of tiny" in batch(GOOD[0], model=shutil.copytree(tiny, tmp_path / "other"))
