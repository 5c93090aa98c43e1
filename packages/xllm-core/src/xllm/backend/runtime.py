"""Find hardware and its vendor's runtime without importing either, and explain what is wrong with them."""

import importlib
import os
import re
from pathlib import Path
from typing import Any

import importlib_metadata
from attrs import frozen
from packaging.requirements import Requirement

from xllm.backend.device import Capabilities, Detection
from xllm.errors import BackendError, describe

ROOT = Path("/")


def system_files(pattern: str) -> list[Path]:
    return sorted(ROOT.glob(pattern))


@frozen(kw_only=True)
class Runtime:
    """A vendor's Python packages."""

    hardware: str
    """What users call the device."""
    distributions: tuple[str, ...]
    fix: str
    """How to install them. `{torch}` stands for the release of torch, such as 2.13.0."""
    visibility: tuple[str, ...] = ()
    """Variables that list the devices to use. The first that is set counts."""

    def detect(
        self, found: int, priority: int, capabilities: Capabilities, problem: str | None = None
    ) -> Detection:
        """`found` is how many devices the system shows, and `problem` any fault that the plugin has seen itself."""
        if not found:
            return Detection(priority=priority, reason=f"no {self.hardware} found")
        if variable := next((name for name in self.visibility if name in os.environ), None):
            found = min(
                found,
                len(
                    [
                        word
                        for word in os.environ[variable].split(",")
                        if word.strip() not in ("", "-1")
                    ]
                ),
            )
            if not found:
                return Detection(
                    priority=priority, reason=f"{variable} hides every {self.hardware}"
                )
        if problem := problem or self._problem():
            return Detection(priority=priority, reason=self._advice(problem), hardware_present=True)
        return Detection(
            priority=priority, devices=(self.hardware,) * found, capabilities=capabilities
        )

    def load(self, module: str) -> Any:
        """Import a vendor's module, or raise a `BackendError` that says what to do."""
        try:
            return importlib.import_module(module)
        except Exception as error:
            problem = f"{module} does not load ({describe(error)})"
            if "undefined symbol" in problem:
                import torch

                abi = "on" if torch.compiled_with_cxx11_abi() else "off"
                problem += f", so it was built for another torch version or C++ ABI; this torch has the C++11 ABI {abi}"
            raise BackendError(self._advice(problem)) from error

    def _advice(self, problem: str) -> str:
        return f"{problem}. To fix it: {self.fix.format(torch=_torch_release())}"

    def _problem(self) -> str | None:
        torch = _torch_release()
        for name in self.distributions:
            try:
                distribution = importlib_metadata.distribution(name)
            except importlib_metadata.PackageNotFoundError:
                return f"{name} is not installed"
            pins = [
                Requirement(line)
                for line in distribution.requires or ()
                if re.match(r"torch\b(?![-_.])[^;]*$", line)
            ]
            if tag := re.search(r"\+torch(\d+\.\d+)", distribution.version):
                pins.append(Requirement(f"torch=={tag[1]}.*"))
            for pin in pins:
                if not pin.specifier.contains(torch, prereleases=True):
                    return (
                        f"{name} {distribution.version} was built for {pin}, but torch is {torch}"
                    )
        return None


def _torch_release() -> str:
    return importlib_metadata.version("torch").partition("+")[0]
