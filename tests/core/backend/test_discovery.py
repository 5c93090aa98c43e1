import subprocess
import sys

import pytest
import torch

from xllm import LLM, SamplingParams
from xllm.backend import AttentionSpec
from xllm.backend.active import Backend
from xllm.backend.discovery import discover, select
from xllm.errors import BackendError, ConfigError

ABSENT = """
@hookimpl
def xllm_detect():
    return Detection(priority=900, reason="install acme-runtime", hardware_present={})
"""


def chosen(device=None):
    plugin, index = select(discover(), device)
    return plugin.name, index


def test_the_highest_available_priority_wins(install):
    install("low", priority=500)
    install("high", priority=600)
    install("absent", ABSENT.format(False), detect=False)
    assert chosen() == ("high", 0)


def test_a_name_beats_the_environment_which_beats_priority(install, monkeypatch):
    install("high", priority=600)
    install("other")
    monkeypatch.setenv("XLLM_DEVICE", "reference:0")
    assert chosen() == ("reference", 0)
    assert chosen("other") == ("other", 0)


@pytest.mark.parametrize(
    ("device", "message"),
    [
        ("absent", "install acme-runtime"),
        ("nonesuch", "no backend named 'nonesuch'.*reference"),
        ("reference:1", "no index 1"),
        ("reference:x", "NAME:INDEX"),
    ],
)
def test_a_device_that_cannot_be_had_says_why(install, device, message):
    install("absent", ABSENT.format(False), detect=False)
    with pytest.raises(BackendError, match=message):
        chosen(device)


def test_hardware_without_its_runtime_is_an_error_not_a_quiet_fallback(install):
    install("absent", ABSENT.format(True), detect=False)
    with pytest.raises(BackendError, match="install acme-runtime"):
        chosen()
    assert chosen("reference") == ("reference", 0)


@pytest.mark.parametrize(
    ("source", "reason"),
    [
        ("import vendor_runtime", "No module named 'vendor_runtime'"),
        ("raise SystemExit('no driver')", "no driver"),
        ("API_VERSION = 99", "API version 99"),
        ("@hookimpl\ndef xllm_detect(): 1 / 0", "ZeroDivisionError"),
        ("@hookimpl\ndef xllm_linaer(): pass", "xllm_linaer"),
        ("@hookimpl\ndef xllm_linear(wieght): pass", "wieght"),
        ("del xllm_detect", "no xllm_detect"),
    ],
)
def test_a_broken_plugin_is_reported_and_takes_nothing_down(install, source, reason):
    install("broken", source, priority=900)
    install("sound", priority=800)
    [broken] = [plugin for plugin in discover() if plugin.name == "broken"]
    assert reason in broken.detection.reason
    assert chosen() == ("sound", 0)


def test_a_misspelled_hook_of_the_activated_object_is_refused(install):
    source = """
        class Hooks:
            @hookimpl
            def xllm_nrom(self): pass

        @hookimpl
        def xllm_activate(): return Hooks()
    """
    install("acme", source)
    with pytest.raises(BackendError, match="xllm_nrom"):
        Backend(*select(discover(), "acme"))


def test_what_the_winner_declines_goes_to_the_reference_not_to_another_plugin(
    install, tiny, llm, capsys
):
    install("first", "@hookimpl\ndef xllm_linear(): return None", priority=900)
    install("second", "@hookimpl\ndef xllm_linear(): raise AssertionError", priority=800)
    params = SamplingParams(temperature=0, max_tokens=5)
    with LLM(tiny) as first:
        [actual] = first.generate("Hello", params)
    [expected] = llm.generate("Hello", params)
    assert actual.outputs == expected.outputs
    assert "linear" in capsys.readouterr().err


def test_an_op_is_not_offered_a_feature_that_its_plugin_does_not_declare(install):
    install(
        "acme",
        "@hookimpl\ndef xllm_attention(): return 'mine'",
        capabilities="batch_invariant=True",
    )
    backend = Backend(*select(discover(), "acme"))
    shape = {
        "heads": 1,
        "kv_heads": 1,
        "head_size": 8,
        "scale": 1.0,
        "page_size": 16,
        "max_context": 64,
    }
    assert backend.attention(AttentionSpec(**shape, windows=(None,))) == "mine"
    assert backend.batch_invariant
    assert backend.attention(AttentionSpec(**shape, windows=(4,))) != "mine"
    assert not backend.batch_invariant


def test_dtype_and_page_size_are_negotiated(install, tiny):
    install("acme", capabilities="dtypes=('float16',), page_sizes=(128,)")
    with LLM(tiny, device="acme") as loaded:
        assert loaded.backend.target.dtype == torch.float16
        assert loaded.config.block_size == 128
    for setting in ({"dtype": "float32"}, {"block_size": 16}):
        with pytest.raises(ConfigError, match=r"float16|128"):
            LLM(tiny, device="acme", **setting)


def test_detection_imports_neither_torch_nor_a_kernel_compiler():
    code = (
        "import sys, xllm.cli; from xllm.backend.discovery import discover; assert discover();"
        "assert not {'torch', 'numba', 'triton', 'jax'} & set(sys.modules)"
    )
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0
