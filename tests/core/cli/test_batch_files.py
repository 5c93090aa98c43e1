"""Reading a batch's input, and resuming its output."""

import json
import os
from pathlib import Path

import pytest

from xllm.errors import ConfigError
from xllm.server.batch.input_file import read_lines
from xllm.server.batch.output_file import ModelIdentity, OutputFile

MODEL = ModelIdentity("final", "digest")
ENTRIES = [{"custom_id": name, "body": {"prompt": "é"}} for name in "abc"]
JSONL = "\n".join(map(json.dumps, ENTRIES))
EDITED = JSONL.replace('"b", "body": {', '"b", "body": {"seed": 1, ')


@pytest.fixture
def output(tmp_path):
    return tmp_path / "out.jsonl"


def run(output, content):
    """Answers each pending line with its own text. Returns their custom ids."""
    source = output.with_name("in.jsonl")
    source.write_text(content)
    with OutputFile(output, source) as file:
        pending = file.resume(read_lines(source), MODEL)
        for line in pending:
            file.write(line, 200, {"model": MODEL.name, "text": line.text})
    return [line.custom_id for line in pending]


def answers(path):
    records = [json.loads(line) for line in path.read_bytes().splitlines() if line.strip()]
    return sorted(record["response"]["body"]["text"] for record in records)


@pytest.mark.parametrize(
    ("content", "complaint"),
    [
        (json.dumps(ENTRIES).encode(), "is a JSON array"),
        (json.dumps(ENTRIES, indent=2).encode("utf-8-sig"), "is a JSON array"),
        (b"[" + JSONL.replace("\n", ",\n").encode(), "is a JSON array"),
        (JSONL.encode("utf-16"), "is UTF-16"),
        (JSONL.encode("utf-16-le"), "is UTF-16"),
        (JSONL.encode("utf-16-be"), "is UTF-16"),
        (("\r\n" + JSONL).encode("utf-16-le"), "is UTF-16"),
        (JSONL.encode("utf-32"), "UTF-32"),
        (json.dumps(ENTRIES[0], indent=2).encode(), "line 1: .*one object on one line"),
        (b"custom_id,prompt\na,Hi\n", "no line of .* is a request"),
        (b"\xef\xbb\xbf\r\n", "holds no requests"),
    ],
)
def test_a_file_that_is_no_batch_gets_one_refusal(tmp_path, content, complaint):
    (tmp_path / "in.jsonl").write_bytes(content)
    with pytest.raises(ConfigError, match=complaint):
        read_lines(tmp_path / "in.jsonl")


@pytest.mark.parametrize("first", [b"[1]", b"\xff", b"\0"])
def test_a_bad_first_line_spoils_only_itself(tmp_path, first):
    (tmp_path / "in.jsonl").write_bytes(first + b"\n" + JSONL.encode())
    assert [line.custom_id for line in read_lines(tmp_path / "in.jsonl")] == [None, "a", "b", "c"]


def test_a_run_interrupted_mid_record_resumes_without_losing_or_repeating(output):
    content = f"{JSONL}\n{json.dumps(ENTRIES[0])}"  # identical lines get a record each
    run(output, content)
    whole = output.read_bytes()
    record_end = whole.index(b"\n")
    for length in [*range(record_end - 2, record_end + 22), *range(0, len(whole), 97)]:
        output.write_bytes(whole[:length])
        run(output, content)
        assert output.read_bytes() == whole


def test_an_edited_lines_old_result_is_set_aside(output):
    run(output, JSONL)
    output.chmod(0o600)
    assert run(output, EDITED) == ["b"]

    replaced = output.with_name("out.jsonl.replaced")
    assert answers(output) == EDITED.splitlines()
    assert answers(replaced) == [JSONL.splitlines()[1]]
    assert output.stat().st_mode & 0o777 == 0o600
    assert replaced.stat().st_mode & 0o777 == 0o600


def test_results_stay_when_their_lines_are_moved_or_removed(output):
    run(output, JSONL)
    first, _, last = JSONL.splitlines()
    assert run(output, f"{last}\n{first}") == []
    assert answers(output) == JSONL.splitlines()


@pytest.mark.parametrize(
    ("owner", "step"), [(os, "fsync"), (Path, "replace"), (OutputFile, "write")]
)
def test_a_run_that_dies_while_it_replaces_a_result_loses_nothing(output, monkeypatch, owner, step):
    def die(*arguments):
        raise KeyboardInterrupt

    run(output, JSONL)
    with monkeypatch.context() as patch:
        patch.setattr(owner, step, die)
        with pytest.raises(KeyboardInterrupt):
            run(output, EDITED)
    replaced = output.with_name("out.jsonl.replaced")
    assert {*answers(output), *answers(replaced)} == set(JSONL.splitlines())

    output.with_name(".out.jsonl.new").write_text('{"id":"batch_')  # as SIGKILL would leave it
    assert run(output, EDITED) == ["b"]
    assert answers(output) == EDITED.splitlines()


def test_an_output_that_is_a_link_stays_one(output, tmp_path):
    output.symlink_to(tmp_path / "target")
    run(output, JSONL)
    run(output, EDITED)
    assert answers(tmp_path / "target") == EDITED.splitlines()


def test_an_output_saved_by_a_windows_editor_resumes(output):
    run(output, JSONL)
    output.write_bytes(b"\xef\xbb\xbf" + output.read_bytes().replace(b"\n", b"\r\n\r\n"))
    assert run(output, EDITED) == ["b"]
    assert answers(output) == EDITED.splitlines()


def test_a_second_run_is_locked_out_even_after_the_file_is_replaced(output, tmp_path):
    run(output, JSONL)
    source = tmp_path / "in.jsonl"
    source.write_text(EDITED)
    with OutputFile(output, source) as file:
        file.resume(read_lines(source), MODEL)
        with pytest.raises(ConfigError, match="another batch"):
            run(output, EDITED)


@pytest.mark.parametrize(
    "content",
    [
        "my notes",
        JSONL,
        '{"id":"batch_req_1"\n',
        '{"id":"batch_req_1","custom_id":[],"response":{"status_code":200,"body":{}}}\n',
        "[" * 100_000,
    ],
    ids=lambda content: content[:20],
)
def test_a_file_that_is_no_output_is_left_alone(output, content):
    output.write_text(content)
    with pytest.raises(ConfigError, match=r"line 1 of .* is no batch result"):
        run(output, JSONL)
    assert output.read_text() == content


def test_the_output_may_not_be_the_input(tmp_path):
    with pytest.raises(ConfigError, match="other than the input"):
        run(tmp_path / "in.jsonl", JSONL)
