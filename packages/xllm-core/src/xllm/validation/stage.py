"""What a stage is given and what it gives. Run as a program, this module runs one stage."""

import faulthandler
import os
import pkgutil
import sys
import traceback
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, Literal

import msgspec
from attrs import Factory, frozen

from xllm.errors import describe

_DUMP_AHEAD_SECONDS = 1


@frozen
class Finding:
    """One result."""

    name: str
    value: float | str | None = None
    unit: str = ""
    status: Literal["measured", "passed", "failed", "met", "missed", "skipped"] = "measured"
    """A check has passed or failed. A target of speed is met or missed."""
    detail: str = ""


@frozen(kw_only=True)
class Job:
    """What is being validated."""

    device: str
    dtype: str = "auto"
    plugin_options: dict[str, Any] = Factory(dict)
    small: bool = False
    scratch: str = ""
    """A folder that all stages share."""
    earlier: dict[str, Any] = Factory(dict)
    """The values that earlier stages have found, by `STAGE: NAME`."""

    @property
    def settings(self) -> dict[str, Any]:
        """For `LLM`."""
        return {"device": self.device, "dtype": self.dtype, "plugin_options": self.plugin_options}


Stage = Callable[[Job], Iterator[Finding]]


def checked(name: str, value: Any, *, passed: bool, detail: str = "") -> Finding:
    return Finding(name, value, status="passed" if passed else "failed", detail=detail)


def _main(function: str, job: str, findings_file: str, timeout: str) -> None:
    """Append each finding as a line of JSON. A crash or a hang leaves its stack in the output."""
    faulthandler.enable()
    faulthandler.dump_traceback_later(max(float(timeout) - _DUMP_AHEAD_SECONDS, 0.1))

    def write(finding: Finding) -> None:
        with Path(findings_file).open("ab") as file:
            file.write(msgspec.json.encode(finding) + b"\n")

    try:
        stage: Stage = pkgutil.resolve_name(function)
        for finding in stage(msgspec.json.decode(job, type=Job)):
            write(finding)
    except Exception as error:
        traceback.print_exc()
        write(Finding("error", status="failed", detail=describe(error)))
    sys.stderr.flush()
    os._exit(0)  # a device that has failed may hang a normal exit


if __name__ == "__main__":
    _main(*sys.argv[1:])
