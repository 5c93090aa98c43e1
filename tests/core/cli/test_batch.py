"""`xllm batch`, from its command line."""

import json
import shutil
from pathlib import Path
from typing import NamedTuple

import pytest

from support.checkpoints import edit_json, editing_tensors
from xllm.cli import batch as command
from xllm.errors import GenerationError
from xllm.server.batch import runner

WRITTEN_BY_0_2_0 = Path(__file__).with_name("batch-0.2.0")
BODIES = {
    "/v1/completions": {"prompt": "Ünï", "max_tokens": 4},
    "/v1/chat/completions": {"messages": [{"role": "user", "content": "Hi"}], "max_tokens": 4},
    "/v1/responses": {"input": "Hi", "max_output_tokens": 4},
}


def request(custom_id, url, body):
    entry = {"custom_id": custom_id, "method": "POST", "url": url, "body": body}
    return json.dumps(entry, ensure_ascii=False).encode()


GOOD = [request(f"r{i}", url, body | {"seed": i}) for i, (url, body) in enumerate(BODIES.items())]
ALL_GOOD = b"\n".join(GOOD)


class Run(NamedTuple):
    status: int
    errors: str
    output: Path

    @property
    def records(self):
        return [json.loads(line) for line in self.output.read_text().splitlines()]

    @property
    def statuses(self):
        pairs = [(each["custom_id"], each["response"]["status_code"]) for each in self.records]
        return sorted(pairs, key=str)


@pytest.fixture
def batch(xllm, tiny, tmp_path):
    def run(content, *flags, output=tmp_path / "out.jsonl", model=tiny, device="reference"):
        (tmp_path / "in.jsonl").write_bytes(content)
        files = ["-i", tmp_path / "in.jsonl", "-o", output]
        settings = ["--device", device, "--max-cache-size", 2**22]
        status, _, errors = xllm("batch", model, *files, *settings, *flags)
        return Run(status, errors, output)

    return run


def test_a_bad_line_gets_a_record_with_its_number_and_the_rest_runs(batch):
    bad = {
        b"{oops": "not valid JSON",
        b"[1]": "custom_id",
        b'{"custom_id": "caf\xe9"}': "not UTF-8",
        b"[" * 5000: "nests deeper",
        GOOD[0].replace(b"completions", b"images"): "url",
        GOOD[0].replace(b'"max_tokens"', b'"max_tokns"'): "max_tokns",
        GOOD[0].replace(b": 4", b": -4"): "max_tokens",
    }
    run = batch(b"\n".join([*bad, b"", *GOOD]))
    messages = {
        each["error"]["line"]: each["error"]["message"] for each in run.records if each["error"]
    }

    assert run.status == 0
    assert len(messages) == len(bad)
    for number, cause in enumerate(bad.values(), 1):
        assert cause in messages[number]
    assert [custom_id for custom_id, status in run.statuses if status == 200] == ["r0", "r1", "r2"]


@pytest.mark.parametrize(
    ("outcome", "status"),
    [
        (RecursionError("too deep"), 500),
        (OSError("no such image"), 500),
        (GenerationError("is too ambiguous", "regex"), 400),
        ({"score": float("nan")}, 500),
    ],
)
def test_no_failure_of_one_line_ends_the_run(batch, monkeypatch, outcome, status):
    answer = runner._answer

    async def answer_or_fail(llm, served, request_id, body):
        if body.seed != 1:
            return await answer(llm, served, request_id, body)
        if isinstance(outcome, Exception):
            raise outcome
        return outcome

    monkeypatch.setattr(runner, "_answer", answer_or_fail)
    assert batch(ALL_GOOD).statuses == [("r0", 200), ("r1", status), ("r2", 200)]


def test_a_hostile_schema_costs_only_its_line_and_is_blamed_by_its_field(batch):
    chain = {f"d{i}": {"items": {"$ref": f"#/$defs/d{i + 1}"}} for i in range(1500)}
    bit = {"type": "integer", "minimum": 0, "maximum": 1}
    schemas = {
        "deep": {"$ref": "#/$defs/d0", "$defs": {**chain, "d1500": {}}},
        "runs out": {"type": "array", "items": bit, "uniqueItems": True, "minItems": 3},
    }
    lines = []
    for name, schema in schemas.items():
        text = {"format": {"type": "json_schema", "schema": schema}}
        lines.append(request(name, "/v1/responses", {"input": "Hi", "text": text}))

    run = batch(b"\n".join([*lines, GOOD[0]]))
    errors = [each["response"]["body"]["error"] for each in run.records if each["error"]]
    assert run.statuses == [("deep", 400), ("r0", 200), ("runs out", 400)]
    assert [error["param"] for error in errors] == ["text.format", "text.format"]


def test_a_windows_file_gives_the_clean_files_results(batch, tmp_path):
    def choices(run):
        return {each["id"]: each["response"]["body"].get("choices") for each in run.records}

    windows = b"\xef\xbb\xbf" + b"\r\n\r\n".join(GOOD) + b"\r\n"
    assert choices(batch(windows, output=tmp_path / "other.jsonl")) == choices(batch(ALL_GOOD))


def test_a_file_that_is_no_batch_is_refused_before_the_model_is_opened(batch):
    run = batch(ALL_GOOD.decode().encode("utf-16"), model="/no/such/model")
    assert run.status == 1
    assert run.errors.endswith("is UTF-16 or UTF-32; save it as UTF-8\n")
    assert not run.output.exists()


def test_a_failed_line_runs_again_and_a_run_without_any_result_fails(batch):
    content = request("long", "/v1/completions", {"prompt": [5] * 40, "max_tokens": 1})
    for _ in range(2):
        refused = batch(content, "--max-model-len=32")
        assert refused.status == 1
        assert refused.statuses == [("long", 400)]

    assert batch(content).statuses == [("long", 200)]
    finished = batch(content)
    assert finished.status == 0
    assert "0 succeeded, 0 failed, 1 were done before" in finished.errors


def test_what_a_failed_engine_left_runs_next_time(batch, order, monkeypatch):
    def load_then_fail(arguments, load=command.load_model):
        llm = load(arguments)
        order("fail")
        return llm

    with monkeypatch.context() as patch:
        patch.setattr(command, "load_model", load_then_fail)
        failed = batch(ALL_GOOD, device="puppet")
    assert failed.status == 1
    assert "ECC" in failed.errors
    assert batch(ALL_GOOD).statuses == [("r0", 200), ("r1", 200), ("r2", 200)]


def retrain_one_value(folder):
    with editing_tensors(folder) as tensors:
        tensors["model.embed_tokens.weight"][200, 20] += 1


@pytest.mark.parametrize(
    "change",
    [
        retrain_one_value,
        lambda folder: edit_json(folder / "config.json", rms_norm_eps=0.1),
        lambda folder: (folder / "chat_template.jinja").write_text("{{ messages[0].content }}"),
    ],
)
def test_another_model_of_the_same_name_does_not_resume(batch, tiny, tmp_path, change):
    folder = shutil.copytree(tiny, tmp_path / "final")
    before = batch(GOOD[0], model=folder).output.read_bytes()

    change(folder)
    run = batch(ALL_GOOD, model=folder)
    assert run.status == 1
    assert "results of another model named final" in run.errors
    assert run.output.read_bytes() == before


def test_the_same_model_resumes_from_another_folder(batch, tiny, tmp_path):
    batch(GOOD[0])
    moved = shutil.copytree(tiny, tmp_path / "moved")
    assert "2 succeeded, 0 failed, 1 were done before" in batch(ALL_GOOD, model=moved).errors


def test_an_output_of_release_0_2_0_resumes(batch, tiny, tmp_path):
    """It holds an edited line's two records, a line that a short context refused, and a bad one."""
    content = (WRITTEN_BY_0_2_0 / "in.jsonl").read_bytes()
    outdated, _, _, *results = (WRITTEN_BY_0_2_0 / "out.jsonl").read_bytes().splitlines(True)
    shutil.copy(WRITTEN_BY_0_2_0 / "out.jsonl", tmp_path)

    renamed = shutil.copytree(tiny, tmp_path / "other")
    assert "results of tiny" in batch(content, model=renamed).errors

    run = batch(content)
    assert "1 succeeded, 1 failed, 3 were done before" in run.errors
    assert run.output.read_bytes().startswith(b"".join(results))
    assert (tmp_path / "out.jsonl.replaced").read_bytes() == outdated
    assert run.statuses == [
        ("chat", 200),
        ("long", 200),
        ("message", 200),
        ("text", 200),
        (None, 400),
    ]
