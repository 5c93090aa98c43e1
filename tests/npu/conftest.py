from support.accelerators import device_fixture

device = device_fixture("npu")
