"""Installs a Python for aarch64 that runs under qemu-user: `python emulator.py FOLDER`.

It needs Debian's apt, but not root, and changes nothing outside the folder. `FOLDER/python` is then
the interpreter, with the checkout's core and CPU backend, and what their tests need.
"""

import shlex
import subprocess
import sys
from importlib.metadata import requires, version
from pathlib import Path

import tomllib
from packaging.requirements import Requirement

PACKAGES = Path(__file__).resolve().parents[2] / "packages"
OUR_PACKAGES = (PACKAGES / "xllm-core", PACKAGES / "xllm-cpu")
TEST_PACKAGES = ("pytest", "hypothesis")
DEBIAN_PACKAGES = ("python3", "libstdc++6", "libgomp1")
TORCH = "torch==2.9.1"  # newer wheels for aarch64 bring several GB of CUDA
LEFT_OUT = ("xllm", "torch", "nvidia", "cuda", "triton")
PLATFORMS = ("manylinux2014", *(f"manylinux_2_{minor}" for minor in range(17, 35)))

PROCESSOR = "neoverse-n1"  # as in Graviton 2 and Ampere Altra
CPUINFO = """\
processor\t: 0
Features\t: fp asimd aes pmull sha1 sha2 crc32 atomics fphp asimdhp cpuid asimdrdm lrcpc asimddp
CPU implementer\t: 0x41
CPU architecture: 8
CPU variant\t: 0x4
CPU part\t: 0xd0c
CPU revision\t: 1

"""
"""What LLVM and torch read. qemu would show them the host's."""


def run(*command: str | Path, cwd: Path | None = None) -> str:
    return subprocess.run(command, cwd=cwd, check=True, stdout=subprocess.PIPE, text=True).stdout


def install_debian(state: Path, root: Path) -> None:
    """Unpack arm64's packages and the host's qemu into `root`."""
    archives = state / "archives"
    for folder in (archives, state / "lists"):
        (folder / "partial").mkdir(parents=True, exist_ok=True)
    (state / "status").touch()

    host = run("dpkg", "--print-architecture").strip()
    settings = {
        "Dir::State": state,
        "Dir::State::status": state / "status",
        "Dir::Cache": state,
        "APT::Architecture": "arm64",
        "APT::Architectures": f"arm64,{host}",
    }
    apt = ["apt-get", "--yes", *(f"--option={name}={value}" for name, value in settings.items())]
    run(*apt, "update")
    run(*apt, "install", "--download-only", "--no-install-recommends", *DEBIAN_PACKAGES)
    run(*apt, "download", f"qemu-user-static:{host}", cwd=archives)

    for package in archives.glob("*.deb"):
        run("dpkg-deb", "--extract", package, root)
    (root / "proc").mkdir(exist_ok=True)
    (root / "proc/cpuinfo").write_text(CPUINFO)


def requirements() -> list[str]:
    """All but torch, in the versions that this environment has."""
    lines = requires("torch")
    for package in OUR_PACKAGES:
        lines += tomllib.loads((package / "pyproject.toml").read_text())["project"]["dependencies"]
    names = {each.name for each in map(Requirement, lines) if "extra" not in str(each.marker)}
    wanted = sorted(name for name in {*names, *TEST_PACKAGES} if not name.startswith(LEFT_OUT))
    return [f"{name}=={version(name)}" for name in wanted]


def install_wheels(site: Path, python_version: str) -> None:
    pip = [sys.executable, "-m", "pip", "install", "--target", site, "--only-binary=:all:"]
    pip += ["--quiet", f"--python-version={python_version}"]
    pip += [f"--platform={platform}_aarch64" for platform in PLATFORMS]
    run(*pip, *requirements())
    run(*pip, "--no-deps", TORCH)  # pip would choose its dependencies for the host

    editables = [f"--editable={package}" for package in OUR_PACKAGES]
    run(sys.executable, "-m", "pip", "install", "--target", site, "--no-deps", *editables)


def write_interpreter(script: Path, root: Path, python: Path) -> None:
    """The script is also `sys.executable`, so child processes are emulated too."""
    qemu = shlex.join(
        [str(root / "usr/bin/qemu-aarch64-static"), "-cpu", PROCESSOR, "-L", str(root)]
    )
    home = shlex.quote(str(root / "usr"))
    program = shlex.quote(str(python))
    script.write_text(f'#!/bin/sh\nPYTHONHOME={home} exec {qemu} -0 "$0" {program} "$@"\n')
    script.chmod(0o755)


def install(folder: Path) -> None:
    root = folder / "root"
    install_debian(folder / "apt", root)

    python = (root / "usr/bin/python3").resolve()
    python_version = python.name.removeprefix("python")
    install_wheels(root / "usr/lib/python3/dist-packages", python_version)
    write_interpreter(folder / "python", root, python)


if __name__ == "__main__":
    install(Path(sys.argv[1]).resolve())
