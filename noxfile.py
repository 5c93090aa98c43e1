"""Every task. Sessions run in the current environment: `pip install -r requirements-dev.txt`."""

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
    "cuda": "Triton's interpreter, and compilation for sm_80 to sm_100",
    "npu": "a stand-in for torch_npu",
    "mlu": "a stand-in for torch_mlu and torch_mlu_ops",
    "tpu": "JAX on the CPU, and lowering for a TPU",
}
"""What each is tested with where its hardware is missing."""

nox.options.default_venv_backend = "none"
nox.options.sessions = ["everything"]
# Without bytecode, each of many processes would compile torch's source anew.
os.environ.pop("PYTHONDONTWRITEBYTECODE", None)

ROOT = Path(__file__).parent
PACKAGES = sorted(path.parent for path in ROOT.glob("packages/*/pyproject.toml"))
SIDE_BY_SIDE = (
    () if "XLLM_ONE_OF_SEVERAL" in os.environ else ("--numprocesses=2", "--dist=worksteal")
)
LONGEST_FIRST = (
    *("tests", "families", "clients", "cuda", "cpu", "tpu", "models", "wheels"),
    *("hostile", "types", "npu", "mlu", "lint"),
)
FAMILY_TESTS = "tests/core/models"
QUICK_TESTS = ("engine", "frontend", "server")
SLOW_FILES = ("server/test_fuzz.py", "server/test_operations.py")
ARM_TESTS = (
    *("tests/arm", "tests/cpu/test_pool.py", "tests/cpu/test_collectives.py"),
    *("tests/cpu/test_kernels.py::test_conformance", "-k", "not (-float16 or -float32)"),
)

SMALL_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
CLIENT_MODELS = (
    SMALL_MODEL,
    "HuggingFaceTB/SmolVLM-256M-Instruct",
    "ibm-granite/granite-3.1-1b-a400m-instruct",
    "openai/whisper-tiny",
    "sentence-transformers/all-MiniLM-L6-v2",
    "cross-encoder/ms-marco-MiniLM-L6-v2",
)
MODEL_FILES = ("*.safetensors", "*.json", "*.jinja", "*.txt")
LOOPBACK_ONLY = (
    *("unshare", "--user", "--map-root-user", "--net"),
    *(sys.executable, "tests/clients/loopback_only.py"),
)
"""Runs the rest of a command line where no other host can be reached."""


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
    """Every session but quick, arm, fuzz and bench, two at a time."""
    environment = {**os.environ, "XLLM_ONE_OF_SEVERAL": "1", "OMP_NUM_THREADS": "1"}

    def fails(name: str) -> bool:
        command = [sys.executable, "-m", "nox", "--session", name, "--", *session.posargs]
        options = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
        result = subprocess.run(command, env=environment, **options)
        print(result.stdout, flush=True)
        return result.returncode != 0

    with ThreadPoolExecutor(2) as pool:
        failed = list(compress(LONGEST_FIRST, pool.map(fails, LONGEST_FIRST)))
    if failed:
        session.error(f"failed: {', '.join(failed)}")


@nox.session
def quick(session: nox.Session) -> None:
    """lint, and the fast tests of the engine, the frontend and the protocols."""
    lint(session)
    folders = [f"tests/core/{name}" for name in QUICK_TESTS]
    slow = [f"--ignore=tests/core/{name}" for name in SLOW_FILES]
    pytest(session, *folders, *slow, "-m", "not real", *SIDE_BY_SIDE)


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
    """The core, but for its model families."""
    pytest(session, "tests/core", f"--ignore={FAMILY_TESTS}", *SIDE_BY_SIDE)


@nox.session
def families(session: nox.Session) -> None:
    """The core's model families, checkpoint formats and adapters, against Transformers."""
    pytest(session, FAMILY_TESTS, *SIDE_BY_SIDE)


@nox.session
def cpu(session: nox.Session) -> None:
    """The CPU backend, and a short soak on it."""
    pytest(session, "tests/cpu", *SIDE_BY_SIDE)
    options = ["--seconds=12", "--clients=40", "--cases=8", "--cache-bytes=12000000"]
    python(session, "benchmarks/soak.py", *options)


@nox.session
def models(session: nox.Session) -> None:
    """A tiny model of every causal type in Transformers. `-- --write-docs` updates their list."""
    python(
        session, "tests/models/sweep.py", *session.posargs, env={"PYTHONPATH": str(ROOT / "tests")}
    )


@nox.session
def arm(session: nox.Session) -> None:
    """The CPU backend on aarch64 under qemu-user. `nox -s arm -- tests/cpu` runs all its tests."""
    from huggingface_hub import snapshot_download

    snapshot_download(SMALL_MODEL, allow_patterns=MODEL_FILES, ignore_patterns="*/*")
    emulated = ROOT / ".nox" / "arm" / "python"
    if not emulated.exists():
        python(session, "tests/arm/emulator.py", emulated.parent)

    environment = {"XLLM_HOST_PYTHON": sys.executable, "HF_HUB_OFFLINE": "1"}
    command = [emulated, "-m", "pytest", "--quiet", "-p", "arm.cross_compiler"]
    session.run(*command, *(session.posargs or ARM_TESTS), env=environment)


@nox.session
def hostile(session: nox.Session) -> None:
    """The short form of the benchmark that sends a server hostile requests."""
    python(session, "benchmarks/hostile.py", "--short")


def accelerator(session: nox.Session) -> None:
    """An accelerator's backend: on its hardware if there is any, or as far as a CPU can go."""
    if session.name in available(session):
        session.log("running on real hardware")
        pytest(session, f"tests/{session.name}")
    else:
        session.log(f"running on no hardware, with {ACCELERATORS[session.name]}")
        pytest(session, f"tests/{session.name}", *SIDE_BY_SIDE)


for name in ACCELERATORS:
    nox.session(name=name)(accelerator)


@nox.session
def clients(session: nox.Session) -> None:
    """SDKs, agent frameworks and lm-eval, against servers with real models, on loopback only."""
    from huggingface_hub import snapshot_download

    for model in CLIENT_MODELS:
        snapshot_download(model, allow_patterns=MODEL_FILES, ignore_patterns="*/*")
        snapshot_download(model, allow_patterns="*Pooling/config.json")

    frameworks = ROOT / ".nox" / "frameworks"
    python(session, "-m", "venv", frameworks)
    requirements = ["--no-deps", "--requirement", "requirements-clients.txt"]
    session.run(frameworks / "bin/pip", "install", "--no-compile", *requirements, silent=True)

    environment = {
        "XLLM_FRAMEWORKS_PYTHON": str(frameworks / "bin/python"),
        "HF_HUB_OFFLINE": "1",
        "HF_HUB_DISABLE_TELEMETRY": "1",
        "DO_NOT_TRACK": "1",
    }
    command = [sys.executable, "-m", "pytest", "--quiet", "tests/clients", *session.posargs]
    session.run(*LOOPBACK_ONLY, *command, env=environment)


@nox.session
def fuzz(session: nox.Session) -> None:
    """Each atheris harness, for a minute or as many seconds as given: `nox -s fuzz -- 600`."""
    [seconds] = session.posargs or ["60"]
    python(session, "-m", "pip", "install", "--quiet", "atheris==3.0.0")

    findings = ROOT / ".nox" / "fuzz"
    for harness in sorted(ROOT.glob("tests/fuzz/fuzz_*.py")):
        corpus = findings / harness.stem
        corpus.mkdir(parents=True, exist_ok=True)
        options = [f"-max_total_time={seconds}", f"-artifact_prefix={corpus}-"]
        python(session, harness, *options, corpus, env={"PYTHONPATH": str(ROOT / "tests")})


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

        torch_release = version("torch").partition("+")[0]
        install(f"torch=={torch_release}", *dist.glob("xllm_core-*.whl"))
        check_answer(session, tools / "xllm", "reference")

        install("--find-links", dist, *(package.name for package in PACKAGES))
        check_backends(session, tools / "xllm")
        check_answer(session, tools / "xllm", "cpu")

        repository = f"git+{ROOT.as_uri()}"
        urls = [f"{repository}#subdirectory=packages/xllm-{name}" for name in ("core", "cpu")]
        install("--force-reinstall", "--no-deps", *urls)
        check_answer(session, tools / "xllm", "cpu")


def check_answer(session: nox.Session, xllm: Path, device: str) -> None:
    command = [xllm, "chat", SMALL_MODEL, "--temperature=0", "--max-tokens=12", "--log-level=info"]
    result = subprocess.run(
        command,
        input="What is the capital of France?",
        capture_output=True,
        text=True,
        env={**os.environ, "XLLM_DEVICE": device},
    )
    if "Paris" not in result.stdout or f"device={device}" not in result.stderr:
        session.error(result.stdout + result.stderr)
    session.log(f"on {device}: {result.stdout.strip()}")


def check_backends(session: nox.Session, xllm: Path) -> None:
    listing = session.run(xllm, "devices", "--json", "--device=cpu", silent=True, stderr=None)
    rows = json.loads(listing)
    if len(rows) != len(PACKAGES) or not all(row["available"] or row["reason"] for row in rows):
        session.error(f"each package should add a backend that works or says why not: {rows}")


@nox.session
def bench(session: nox.Session) -> None:
    """A script of benchmarks/, by default the race: `nox -s bench -- soak --seconds 60`."""
    name, *arguments = session.posargs or ["race"]
    python(session, f"benchmarks/{name}.py", *arguments)
