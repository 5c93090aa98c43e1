"""Runs each stage in a process of its own, so that a crash or a hang loses nothing else."""

import os
import platform
import signal
import subprocess
import tempfile
import time
from collections.abc import Callable, Mapping
from contextlib import suppress
from pathlib import Path

import msgspec
from attrs import Factory, define, evolve
from importlib_metadata import version

from xllm.processes import start_module
from xllm.validation.stage import Finding, Job

STAGE_SECONDS = 290
STAGES = {
    name: f"xllm.validation.{function}"
    for name, function in {
        "device": "speed:device",
        "ops": "kit:ops",
        "attention": "kit:attention",
        "engine": "kit:engine",
        "dense": "accuracy:dense",
        "experts": "accuracy:experts",
        "windowed": "accuracy:windowed",
        "latent": "accuracy:latent",
        "quantized": "accuracy:quantized",
        "decode-1b": "speed:decode_1b",
        "decode-8b": "speed:decode_8b",
        "int4": "speed:int4",
        "prefill": "speed:prefill",
        "batch": "speed:batch",
        "invariant": "speed:invariant",
        "transformers": "transformers_peer:batch",
        "http": "serving:http",
        "vllm": "serving:vllm",
    }.items()
}
"""The function of each stage, in their order."""

_ENVIRONMENT = {"HF_HUB_OFFLINE": "1", "HF_HUB_DISABLE_PROGRESS_BARS": "1", "no_proxy": "127.0.0.1"}
_POLL_SECONDS = 0.1
_EXIT_SECONDS = 10
_OUTPUT_KEPT = 8000


@define
class _StageReport:
    name: str
    status: str = "running"
    """Then `passed`, `failed`, `crashed` or `timed out`."""
    seconds: float = 0.0
    findings: list[Finding] = Factory(list)
    output: str = ""
    """The end of what its process wrote."""


@define
class _Report:
    job: Job
    versions: dict[str, str]
    stages: list[_StageReport] = Factory(list)

    def write(self, path: Path) -> None:
        path.write_bytes(msgspec.json.format(msgspec.json.encode(self)) + b"\n")

    def values(self) -> dict[str, object]:
        return {
            f"{stage.name}: {finding.name}": finding.value
            for stage in self.stages
            for finding in stage.findings
        }


def validate(job: Job, stages: Mapping[str, str], report_file: Path, timeout: float) -> bool:
    """Print each finding as it comes, and keep the report up to date. True if all stages pass."""
    versions = {name: version(name) for name in ("xllm-core", "torch", "transformers")}
    report = _Report(job, versions | {"python": platform.python_version()})
    os.environ.update(_ENVIRONMENT)

    def found(finding: Finding) -> None:
        report.stages[-1].findings.append(finding)
        report.write(report_file)
        print(f"  {_line(finding)}", flush=True)

    with tempfile.TemporaryDirectory(prefix="xllm-validate-") as scratch:
        for name, function in stages.items():
            stage = _StageReport(name)
            report.stages.append(stage)
            report.write(report_file)
            print(name, flush=True)

            own_job = evolve(job, scratch=scratch, earlier=report.values())
            _run(stage, function, own_job, timeout, found)
            report.write(report_file)
            print(f"  {stage.status} after {stage.seconds:.0f} s", flush=True)

    unsound = [stage.name for stage in report.stages if stage.status != "passed"]
    summary = f"Not passed: {', '.join(unsound)}" if unsound else "Every stage passed"
    print(f"{summary}. The report is {report_file}")
    return not unsound


def _run(
    stage: _StageReport, function: str, job: Job, timeout: float, found: Callable[[Finding], None]
) -> None:
    findings = Path(job.scratch, f"{stage.name}.jsonl")
    output = Path(job.scratch, f"{stage.name}.log")
    findings.touch()

    def read_new_findings() -> None:
        *whole_lines, _ = findings.read_bytes().split(b"\n")
        for line in whole_lines[len(stage.findings) :]:
            found(msgspec.json.decode(line, type=Finding))

    started = time.monotonic()
    arguments = function, msgspec.json.encode(job).decode(), str(findings), str(timeout)
    with output.open("wb") as log:
        process = start_module(
            "xllm.validation.stage", *arguments, stdin=subprocess.DEVNULL, stdout=log, stderr=log
        )
    try:
        while process.poll() is None and time.monotonic() - started < timeout:
            read_new_findings()
            time.sleep(_POLL_SECONDS)
        exit_status = process.poll()
    finally:
        _kill_group(process)

    read_new_findings()
    stage.seconds = time.monotonic() - started
    stage.output = output.read_text(errors="replace")[-_OUTPUT_KEPT:]
    if exit_status != 0:
        stage.status = "timed out" if exit_status is None else "crashed"
    else:
        has_failed = any(finding.status == "failed" for finding in stage.findings)
        stage.status = "failed" if has_failed else "passed"


def _kill_group(process: "subprocess.Popen[bytes]") -> None:
    """With any server that it has started. One that is stuck in a driver may never end."""
    with suppress(ProcessLookupError, PermissionError):
        os.killpg(process.pid, signal.SIGKILL)
    with suppress(subprocess.TimeoutExpired):
        process.wait(_EXIT_SECONDS)


def _line(finding: Finding) -> str:
    value = finding.value
    if isinstance(value, float):
        value = f"{value:,.0f}" if value >= 1000 else f"{value:.3g}"
    status = "" if finding.status == "measured" else f"[{finding.status}]"
    parts = value, finding.unit, status, finding.detail
    return f"{finding.name}: {' '.join(filter(None, parts))}"
