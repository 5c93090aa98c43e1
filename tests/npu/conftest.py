from support.accelerators import device_fixture
from support.vendors import context  # noqa: F401

device = device_fixture("npu")
