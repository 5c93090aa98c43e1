import os

from support.accelerators import device_fixture, on_hardware

if not on_hardware("cuda"):
    os.environ["TRITON_INTERPRET"] = "1"

device = device_fixture("cuda")
