"""What each accelerator says about hardware and runtimes that are only made to look present."""

import sys
from importlib.metadata import version

import pytest

from xllm.backend import runtime
from xllm.backend.active import Backend
from xllm.backend.discovery import discover, select
from xllm.errors import BackendError

TORCH = version("torch").partition("+")[0]
HARDWARE = {
    "cuda": {"dev/nvidia0": "", "dev/nvidiactl": ""},
    "npu": {"dev/davinci0": "", "dev/davinci1": "", "dev/davinci_manager": ""},
    "mlu": {"dev/cambricon_dev0": ""},
    "tpu": {"sys/bus/pci/devices/a/vendor": "0x1ae0\n", "sys/bus/pci/devices/a/device": "0x0063\n"},
}
GOOGLE_NETWORK_CARD = {
    "sys/bus/pci/devices/b/vendor": "0x1ae0",
    "sys/bus/pci/devices/b/device": "0x0042",
}


@pytest.fixture
def system(tmp_path, monkeypatch):
    """Writes files into a root that is also on the import path."""
    monkeypatch.setattr(runtime, "ROOT", tmp_path)
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)

    def write(files):
        for name, text in files.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(text)
        monkeypatch.syspath_prepend(tmp_path)

    return write


def installed(name, release, *requirements):
    """The files that make a distribution look installed."""
    lines = [
        "Metadata-Version: 2.1",
        f"Name: {name}",
        f"Version: {release}",
        *(f"Requires-Dist: {each}" for each in requirements),
    ]
    return {f"{name}-{release}.dist-info/METADATA": "\n".join(lines)}


def detection(name):
    return next(plugin.detection for plugin in discover() if plugin.name == name)


@pytest.mark.parametrize("name", HARDWARE)
def test_without_hardware_the_cpu_is_chosen_and_naming_the_device_says_why(system, name):
    system(GOOGLE_NETWORK_CARD)
    assert select(discover())[0].name == "cpu"
    with pytest.raises(BackendError, match=r"not available: no .* found"):
        select(discover(), name)


@pytest.mark.parametrize("name", HARDWARE)
def test_hardware_without_its_runtime_stops_start_up_with_the_fix(system, name):
    system(HARDWARE[name])
    if detection(name).available:
        pytest.skip("this machine has the runtime")
    with pytest.raises(BackendError, match=f"found {name} hardware.*pip install"):
        select(discover())


@pytest.mark.parametrize(
    ("name", "runtime_files"),
    [
        ("npu", installed("torch_npu", "2.1.0", "numpy", "torch==2.1.0.*")),
        ("mlu", installed("torch_mlu", "1.22.0+torch2.4.0") | installed("torch_mlu_ops", "1.0")),
    ],
)
def test_a_runtime_for_another_torch_is_named(system, name, runtime_files):
    system(HARDWARE[name] | runtime_files)
    assert f"but torch is {TORCH}. To fix it" in detection(name).reason


def test_visible_devices(system, monkeypatch):
    system(HARDWARE["npu"] | installed("torch_npu", TORCH, f"torch=={TORCH}.*", "torchvision<0.1"))
    assert len(detection("npu").devices) == 2
    monkeypatch.setenv("ASCEND_RT_VISIBLE_DEVICES", "1")
    assert len(detection("npu").devices) == 1
    monkeypatch.setenv("ASCEND_RT_VISIBLE_DEVICES", "")
    assert select(discover())[0].name == "cpu"


@pytest.mark.parametrize(
    ("failure", "message"),
    [
        ("libhccl.so: cannot open", "libhccl.so.*install CANN"),
        ("undefined symbol: _ZN3c105ErrorC2ESs", r"C\+\+ ABI.*pip install"),
    ],
)
def test_a_runtime_that_does_not_load_is_diagnosed(system, monkeypatch, failure, message):
    monkeypatch.delitem(sys.modules, "torch_npu", raising=False)
    broken_module = {"torch_npu.py": f"raise ImportError({failure!r})"}
    system(HARDWARE["npu"] | installed("torch_npu", TORCH) | broken_module)
    with pytest.raises(BackendError, match=message):
        Backend(*select(discover()))
