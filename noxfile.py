"""Every task. Sessions run in the current environment, which `pip install -r requirements-dev.txt` fills."""

import json
import os
import shutil
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from importlib.metadata import version
from itertools import compress
from pathlib import Path

import nox

ACCELERATORS = {
    "cuda": "Triton's interpreter, and compilation for sm_80 and sm_90",
    "npu": "a stand-in for torch_npu",
    "mlu": "a stand-in for torch_mlu and torch_mlu_ops",
    "tpu": "JAX on the CPU, and lowering for a TPU",
}
"""What each is tested with where its hardware is missing."""

nox.options.default_venv_backend = "none"
nox.options.sessions = ["everything"]
os.environ.pop(
    "PYTHONDONTWRITEBYTECODE", None
)  # or each of many processes would compile torch's source anew

ROOT = Path(__file__).parent
PACKAGES = sorted(path.parent for path in ROOT.glob("packages/*/pyproject.toml"))
SIDE_BY_SIDE = (
    () if "XLLM_ONE_OF_SEVERAL" in os.environ else ("--numprocesses=2", "--dist=worksteal")
)
LONGEST_FIRST = "tests", "cuda", "cpu", "tpu", "clients", "wheels", "types", "npu", "mlu", "lint"
SMALL_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def python(session: nox.Session, *arguments: str | Path, **options: object) -> str:
    return str(session.run(sys.executable, *arguments, **options))


def pytest(session: nox.Session, *arguments: str) -> None:
    python(session, "-m", "pytest", "--quiet", *arguments, *session.posargs)


def available(session: nox.Session) -> set[str]:
    listing = python(
        session, "-m", "xllm", "devices", "--json", "--device=reference", silent=True, stderr=None
    )
    return {row["name"] for row in json.loads(listing) if row["available"]}


@nox.session
def everything(session: nox.Session) -> None:
    """All the sessions below but bench, two at a time."""
    environment = {**os.environ, "XLLM_ONE_OF_SEVERAL": "1", "OMP_NUM_THREADS": "1"}

    def fails(name: str) -> bool:
        command = [sys.executable, "-m", "nox", "--session", name, "--", *session.posargs]
        options = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
        result = subprocess.run(command, env=environment, **options)
        print(result.stdout, flush=True)
        return result.returncode != 0

    with ThreadPoolExecutor(2) as pool:
        if failed := list(compress(LONGEST_FIRST, pool.map(fails, LONGEST_FIRST))):
            session.error(f"failed: {', '.join(failed)}")


@nox.session
def lint(session: nox.Session) -> None:
    """Style, and the direction of imports."""
    session.run("ruff", "check")
    session.run("ruff", "format", "--check")
    session.run("lint-imports", "--no-logo")


@nox.session
def types(session: nox.Session) -> None:
    """mypy, strict, on the packages' source."""
    python(session, "-m", "mypy")


@nox.session
def tests(session: nox.Session) -> None:
    """The core."""
    pytest(session, "tests/core", *SIDE_BY_SIDE)


@nox.session
def cpu(session: nox.Session) -> None:
    """The CPU backend, and a short soak on it."""
    pytest(session, "tests/cpu", *SIDE_BY_SIDE)
    python(
        session,
        "benchmarks/soak.py",
        "--seconds=12",
        "--clients=40",
        "--cases=8",
        "--cache-bytes=12000000",
    )


def accelerator(session: nox.Session) -> None:
    """An accelerator's backend: on its hardware if this machine has it, and otherwise as far as a CPU can go."""
    hardware = session.name in available(session)
    session.log(
        f"running on {'real hardware' if hardware else f'no hardware, with {ACCELERATORS[session.name]}'}"
    )
    pytest(session, f"tests/{session.name}", *(() if hardware else SIDE_BY_SIDE))


for name in ACCELERATORS:
    nox.session(name=name)(accelerator)


@nox.session
def clients(session: nox.Session) -> None:
    """The openai and anthropic packages and lm-eval, against servers with real models."""
    pytest(session, "tests/clients")


@nox.session
def wheels(session: nox.Session) -> None:
    """Build every wheel into dist/, install outside the checkout, and generate text."""
    dist = ROOT / "dist"
    shutil.rmtree(dist, ignore_errors=True)
    for package in PACKAGES:
        python(session, "-m", "build", "--wheel", "--outdir", dist, package, silent=True)
    with tempfile.TemporaryDirectory() as outside, session.chdir(outside):
        python(session, "-m", "venv", "env")
        tools = Path(outside, "env", "bin")

        def install(*arguments: str | Path) -> None:
            session.run(tools / "pip", "install", "--no-compile", *arguments, silent=True)

        def answers(device: str) -> None:
            command = [
                tools / "xllm",
                "chat",
                SMALL_MODEL,
                "--temperature=0",
                "--max-tokens=12",
                "--log-level=info",
            ]
            question, environment = (
                "What is the capital of France?",
                {**os.environ, "XLLM_DEVICE": device},
            )
            result = subprocess.run(
                command, input=question, capture_output=True, text=True, env=environment
            )
            if "Paris" not in result.stdout or f"device={device}" not in result.stderr:
                session.error(result.stdout + result.stderr)
            session.log(f"on {device}: {result.stdout.strip()}")

        install(f"torch=={version('torch').partition('+')[0]}", *dist.glob("xllm_core-*.whl"))
        answers("reference")
        install("--find-links", dist, *(package.name for package in PACKAGES))
        rows = json.loads(
            session.run(
                tools / "xllm", "devices", "--json", "--device=cpu", silent=True, stderr=None
            )
        )
        if len(rows) != len(PACKAGES) or not all(row["available"] or row["reason"] for row in rows):
            session.error(
                f"each package should add a backend that is available or says why not: {rows}"
            )
        answers("cpu")
        urls = [
            f"git+{ROOT.as_uri()}#subdirectory=packages/xllm-{name}" for name in ("core", "cpu")
        ]
        install("--force-reinstall", "--no-deps", *urls)
        answers("cpu")


@nox.session
def bench(session: nox.Session) -> None:
    """A script of benchmarks/, by default the race: `nox -s bench -- soak --seconds 60`."""
    name, *arguments = session.posargs or ["race"]
    python(session, f"benchmarks/{name}.py", *arguments)
