"""Triton's compiler without a GPU: which variants a launch asks for, and what each compiles to.

It needs a process without TRITON_INTERPRET.
"""

import re
import subprocess
import tempfile
from contextlib import contextmanager
from types import SimpleNamespace
from typing import NamedTuple

import triton
from triton import knobs
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource

WARP_SIZE = 32
_INSTRUCTION = re.compile(r"^\s+/\*([0-9a-f]{4,})\*/\s+(?:@!?U?P\w+ )?(.*?);", re.MULTILINE)


class Variant(NamedTuple):
    """What Triton would compile for one launch."""

    source: ASTSource
    target: GPUTarget
    options: dict


@contextmanager
def recorded_variants(architecture):
    """Launches run nothing. Triton specialises them as on a GPU, and they are noted by its key."""
    target = GPUTarget("cuda", architecture, WARP_SIZE)
    driver = SimpleNamespace(
        get_current_target=lambda: target,
        get_current_device=lambda: architecture,
        get_current_stream=lambda device: 0,
    )
    variants = {}

    def note(*, key, fn, compile, **_):
        [attributes] = compile["configs"]
        source = ASTSource(fn.jit_function, compile["signature"], compile["constants"], attributes)
        options = {name: compile[name] for name in ("num_warps", "num_stages")}
        variants[fn.name, key] = Variant(source, target, options)
        return True  # so that Triton neither compiles nor launches

    triton.runtime.driver.set_active(driver)
    with knobs.runtime.scope():
        knobs.runtime.jit_cache_hook = note
        yield variants


def dump(compiled, option):
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(compiled.asm["cubin"])
        file.flush()
        return subprocess.check_output([knobs.nvidia.cuobjdump.path, option, file.name], text=True)


def compile_variant(variant):
    return triton.compile(variant.source, target=variant.target, options=variant.options)


def resources(compiled):
    """Bytes of shared memory, and a thread's registers and bytes of stack, which hold spills."""
    usage = dict(re.findall(r"(REG|STACK):(\d+)", dump(compiled, "--dump-resource-usage")))
    return {
        "shared": compiled.metadata.shared,
        "registers": int(usage["REG"]),
        "spilled": int(usage["STACK"]),
    }


def main_loop(compiled):
    """The machine instructions of the shortest loop that holds all those for tensor cores."""
    found = _INSTRUCTION.findall(dump(compiled, "--dump-sass"))
    code = {int(address, 16): text for address, text in found}
    products = [address for address, text in code.items() if "MMA" in text.split()[0]]
    jumps = {address: int(text.split()[-1], 16) for address, text in code.items() if "BRA" in text}
    loops = [
        range(start, end + 1)
        for end, start in jumps.items()
        if start <= products[0] and products[-1] <= end
    ]
    loop = min(loops, key=len)
    return [text for address, text in code.items() if address in loop]
