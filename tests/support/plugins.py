"""Install a plugin for one test, through a real entry point."""

import textwrap

HEADER = """
import torch
from xllm.backend import *
from support.reference_hooks import ReferenceHooks

API_VERSION = 1
"""
DETECT = """
@hookimpl
def xllm_detect():
    capabilities = Capabilities({capabilities})
    return Detection(priority={priority}, devices=("test",), capabilities=capabilities)
"""


def register(folder, name, module, group="xllm"):
    """Write the metadata of a distribution with one entry point."""
    info = folder / f"xllm_{name}-0.dist-info"
    info.mkdir(parents=True)
    (info / "METADATA").write_text(f"Metadata-Version: 2.1\nName: xllm-{name}\nVersion: 0\n")
    (info / "entry_points.txt").write_text(f"[{group}]\n{name} = {module}\n")


def write_plugin(folder, name, source="", *, priority=-5, capabilities="", detect=True):
    """Write and register a plugin. Unless `detect` is off, its source needs no `xllm_detect`."""
    register(folder, name, f"plugin_{name}")
    detection = DETECT.format(priority=priority, capabilities=capabilities) if detect else ""
    (folder / f"plugin_{name}.py").write_text(HEADER + detection + textwrap.dedent(source))
