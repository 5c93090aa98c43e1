"""The integer tiles of other x86 processors: what they compile to, and their results emulated."""

import os
import platform
import re
import subprocess
import sys
from pathlib import Path

import pytest

from xllm_cpu.machine import FEATURES

HERE = Path(__file__).parent
AVX2 = "+avx2,+fma,+f16c"
AVX512 = f"{AVX2},+avx512f,+avx512bw,+avx512vl,+avx512vnni,+amx-tile,+amx-int8"

pytestmark = pytest.mark.skipif(platform.machine() != "x86_64", reason="compiles for x86")


def assembly(*arguments):
    command = [sys.executable, HERE / "compile_for.py", *arguments]
    return subprocess.check_output(command, text=True)


def test_sixteen_bit_products_are_one_instruction_on_whole_registers():
    code = assembly("sapphirerapids", AVX512)

    assert re.search(r"vpdpwssd.*zmm", code)
    assert "vpmaddwd" not in code


def test_bytes_use_avx_vnni():
    code = assembly("alderlake", f"{AVX2},+avxvnni", "fixed4", "uint8")

    assert re.search(r"\{vex\}\s+vpdpbusd.*ymm", code)


def test_the_amx_tile_compiles():
    code = assembly("sapphirerapids", AVX512, "fixed16", "int32", "amx")

    assert {"ldtilecfg", "tdpbuud", "tdpbssd", "tilerelease"} <= set(code.split())


@pytest.mark.skipif("+avx2" not in FEATURES, reason="the emulation needs AVX2")
def test_emulated_vnni_and_amx_are_right_and_keep_a_rows_bits(tmp_path):
    """Its kernels hold addresses of this process, so they must stay out of the user's cache."""
    environment = {
        **os.environ,
        "XDG_CACHE_HOME": str(tmp_path),
        "HOME": str(tmp_path),
        "PYTHONPATH": os.pathsep.join(sys.path),
    }
    command = [sys.executable, "-W", "error:AMX", HERE / "check_emulated.py"]

    assert subprocess.run(command, env=environment).returncode == 0
