"""Check the tiles for VNNI and AMX under `emulated`."""

import pytest
from emulated import AMX

from support.products import check_product
from xllm.backend.active import Backend
from xllm.backend.discovery import discover, select

backend = Backend(*select(discover(), "cpu"), "bfloat16")

for kind in ("bfloat16", "int8", "mxfp4"):
    for inputs in (90, 1280):
        AMX.products = 0
        check_product(backend, kind, inputs)
        assert AMX.products > 0

for kind in ("q4_k", "q6_k"):  # which have no AMX tile
    check_product(backend, kind, 288)

AMX.is_broken = True
with pytest.warns(UserWarning, match="AMX gave a wrong product"):
    check_product(backend, "bfloat16", 96)
assert AMX.faults == []
