"""A pytest plugin for the emulated Python, which has the host's Python compile its kernels.

Under qemu numba and LLVM are a dozen times slower, and would take most of the time. The code is the
same, and it runs under qemu. Kernels that tests define are still compiled there.

As a program, this is the host's side: `cross_compiler.py TRIPLE NAME FEATURES`.
"""

import os
import pickle
import subprocess
import sys
from types import SimpleNamespace

import pytest
from llvmlite import binding


@pytest.fixture(scope="session", autouse=True)
def _compile_on_the_host():
    from xllm_cpu import machine
    from xllm_cpu.jit import compiler

    processor = [binding.get_process_triple(), machine.CPU_NAME, machine.FEATURES]
    command = [os.environ["XLLM_HOST_PYTHON"], __file__, *processor]
    environment = {name: value for name, value in os.environ.items() if name != "PYTHONHOME"}
    compile_here = compiler.object_code

    def object_code(body, *types):
        if not body.__module__.startswith("xllm_cpu."):
            return compile_here(body, *types)
        pickle.dump((body, *types), host.stdin)
        host.stdin.flush()
        return pickle.load(host.stdout)

    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with (
        subprocess.Popen(command, env=environment, **pipes) as host,
        pytest.MonkeyPatch.context() as patch,
    ):
        patch.setattr(compiler, "object_code", object_code)
        yield


def serve(triple, name, features):
    binding.initialize_all_targets()
    binding.initialize_all_asmprinters()
    binding.get_process_triple = lambda: triple
    binding.get_host_cpu_name = lambda: name
    binding.get_host_cpu_features = lambda: SimpleNamespace(flatten=lambda: features)
    os.environ["NUMBA_CPU_FEATURES"] = features
    from xllm_cpu.jit import compiler

    while sys.stdin.buffer.peek():
        pickle.dump(compiler.object_code(*pickle.load(sys.stdin.buffer)), sys.stdout.buffer)
        sys.stdout.flush()


if __name__ == "__main__":
    serve(*sys.argv[1:])
