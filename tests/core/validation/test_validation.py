"""`xllm backend validate`. Its real stages run in this process, on small models."""

import json
import os
import pkgutil
from contextlib import suppress
from unittest import mock

import psutil
import pytest
from attrs import evolve

from xllm.validation.runner import STAGES, validate
from xllm.validation.speed import _with_target
from xllm.validation.stage import Finding, Job

# It notes how it was started, and then serves with xllm.
VLLM = """
import json, os, sys
from pathlib import Path
Path(__file__).with_name("environment.json").write_text(json.dumps(dict(os.environ)))
from xllm import cli
cli.run([*sys.argv[1:], "--device", "reference"])
"""
WRONG_EXPERTS = """
@hookimpl
def xllm_grouped_matmul(target, spec, weight):
    return spec.reference(target, weight.flip(0))
"""


@pytest.fixture
def job(tmp_path):
    with mock.patch.dict(os.environ):
        yield Job(device="reference:0", small=True, scratch=str(tmp_path))


def findings(stage, job):
    return {finding.name: finding for finding in pkgutil.resolve_name(STAGES[stage])(job)}


def test_a_crash_an_error_or_a_hang_loses_no_other_result(job, tmp_path, capsys):
    path = tmp_path / "report.json"
    stages = {name: f"support.stages:{name}" for name in ("crashes", "raises", "adds_up")}

    assert not validate(job, stages, path, timeout=60)

    crashed, failed, passed = json.loads(path.read_text())["stages"]
    assert crashed["status"] == "crashed"
    assert "in crashes" in crashed["output"]
    assert failed["status"] == "failed"
    assert failed["findings"][-1]["detail"] == "RuntimeError: planted fault"
    assert passed["status"] == "passed"
    assert "sum: 3" in capsys.readouterr().out


def test_a_stage_that_hangs_is_killed_with_what_it_started(job, tmp_path):
    path = tmp_path / "report.json"

    assert not validate(job, {"hangs": "support.stages:hangs"}, path, timeout=4)

    [stage] = json.loads(path.read_text())["stages"]
    assert stage["status"] == "timed out"
    with suppress(psutil.NoSuchProcess):
        assert psutil.Process(int(stage["findings"][0]["value"])).status() == psutil.STATUS_ZOMBIE


@pytest.mark.parametrize(
    ("device", "stage"),
    [
        *(("cpu:0", stage) for stage in ("dense", "decode-1b", "prefill", "batch", "invariant")),
        *(("reference:0", stage) for stage in ("device", "windowed", "latent", "quantized")),
    ],
)
def test_a_right_backend_passes(job, device, stage):
    statuses = [each.status for each in findings(stage, evolve(job, device=device)).values()]
    assert "failed" not in statuses
    assert {"passed", "measured"} & set(statuses)


def test_an_op_that_start_up_had_to_replace_fails_its_stage(job, install):
    install("acme", WRONG_EXPERTS)
    found = findings("experts", evolve(job, device="acme:0"))
    assert found["start-up check"].status == "failed"
    assert found["start-up check"].detail == "grouped_matmul"
    assert found["mean logprob error of replies"].status == "passed"


@pytest.mark.parametrize(
    ("device", "share", "status"),
    [("NVIDIA H100", 0.7, "met"), ("NVIDIA H100", 0.69, "missed"), ("NVIDIA L4", 0.1, "measured")],
)
def test_targets_are_judged_only_on_their_card(device, share, status):
    job = Job(device="cuda:0", earlier={"device: device": device, "device: dtype": "bfloat16"})
    assert _with_target(job, Finding("share", share), 0.7).status == status


def test_vllm_is_served_without_telemetry_and_compared(job, tmp_path, monkeypatch):
    main = tmp_path / "vllm" / "entrypoints" / "cli" / "main.py"
    main.parent.mkdir(parents=True)
    main.write_text(VLLM)
    (tmp_path / "vllm" / "__init__.py").touch()
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=os.pathsep)

    found = findings("vllm", evolve(job, earlier={"http: many requests": 2.0}))

    assert found["every reply is whole"].status == "passed"
    assert found["many requests, against xllm"].value == found["many requests"].value / 2
    assert json.loads(main.with_name("environment.json").read_text())["VLLM_NO_USAGE_STATS"] == "1"


def test_the_command_refuses_an_unknown_stage(xllm):
    status, _, errors = xllm("backend", "validate", "reference", "--stages", "device,warp")
    assert status == 1
    assert "there is no stage 'warp'" in errors
