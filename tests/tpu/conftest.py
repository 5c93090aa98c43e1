import os

from support.accelerators import device_fixture, on_hardware

if not on_hardware("tpu"):
    os.environ |= {
        "JAX_PLATFORMS": "cpu",
        "ENABLE_RUNTIME_UPTIME_TELEMETRY": "0",
        "JAX_NUM_CPU_DEVICES": "6",
    }

device = device_fixture("tpu")
