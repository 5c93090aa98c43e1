"""Detection of hardware and of its vendor's runtime, without importing that."""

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
        """The declaration for so many devices, with any `problem` that the plugin has seen."""
        if not found:
            return Detection(priority=priority, reason=f"no {self.hardware} found")

        if variable := next((name for name in self.visibility if name in os.environ), None):
            listed = [word.strip() for word in os.environ[variable].split(",")]
            found = min(found, sum(word not in ("", "-1") for word in listed))
            if not found:
                reason = f"{variable} hides every {self.hardware}"
                return Detection(priority=priority, reason=reason)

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
                problem += ", so it was built for another torch version or C++ ABI; "
                problem += f"this torch has the C++11 ABI {abi}"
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
            for pin in _torch_pins(distribution):
                if not pin.specifier.contains(torch, prereleases=True):
                    built = f"{name} {distribution.version} was built for {pin}"
                    return f"{built}, but torch is {torch}"
        return None


def _torch_pins(distribution: Any) -> list[Requirement]:
    """Its unconditional requirements on torch, and the one that a tag such as +torch2.7 implies."""
    lines = distribution.requires or ()
    pins = [Requirement(line) for line in lines if re.match(r"torch\b(?![-_.])[^;]*$", line)]
    if tag := re.search(r"\+torch(\d+\.\d+)", distribution.version):
        pins.append(Requirement(f"torch=={tag[1]}.*"))
    return pins


def _torch_release() -> str:
    return importlib_metadata.version("torch").partition("+")[0]
