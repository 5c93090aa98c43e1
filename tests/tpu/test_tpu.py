import json
from types import SimpleNamespace

import jax
import numpy as np
import pytest
import torch
from jax.experimental.pallas.ops.tpu import megablox, ragged_paged_attention

from support.accelerators import (
    assert_conforms,
    assert_matches_transformers,
    assert_real_greedy_text,
    assert_speculates,
    for_each_family,
    on_hardware,
)
from support.checkpoints import write_checkpoint
from xllm import LLM, SamplingParams, cli, conformance
from xllm.backend import MemoryInfo
from xllm_tpu import attention, bridge, experts, graphs, mesh
from xllm_tpu.hooks import TpuHooks

without_hardware = pytest.mark.skipif(on_hardware("tpu"), reason="the hardware runs the real thing")


@pytest.fixture
def traced_steps(monkeypatch):
    """The model and the inputs of each step that gets compiled."""
    steps = []
    trace = graphs.trace

    def spy(model, inputs):
        steps.append((model, inputs))
        return trace(model, inputs)

    monkeypatch.setattr(graphs, "trace", spy)
    return steps


@pytest.mark.parametrize(
    ("name", "dtype"),
    [*((name, "bfloat16") for name in conformance.CHECKS), ("grouped_matmul", "float32")],
)
def test_conformance(device, name, dtype):
    assert_conforms(device, name, dtype)


def test_speculation(device, tmp_path):
    assert_speculates(device, tmp_path, "float32")


@for_each_family
def test_a_model_matches_transformers(device, tmp_path, family):
    assert_matches_transformers(device, tmp_path, family, "float32")


@pytest.mark.skipif(jax.device_count() < 3, reason="needs three devices")
def test_a_mesh_shares_out_weights_and_cache_and_matches_transformers(
    device, tmp_path, traced_steps
):
    """Neither the two KV heads nor the vocabulary divide by three."""
    assert_matches_transformers(device, tmp_path, "qwen3_moe", "float32", tp_size=3)
    model, inputs = traced_steps[0]
    matrices = [
        buffer.jax()
        for name, buffer in model.named_buffers()
        if name.endswith("weight") and buffer.ndim > 1
    ]
    for array in [*matrices, *inputs.caches]:
        assert 3 * np.prod(array.sharding.shard_shape(array.shape)) == array.size


@pytest.mark.real
def test_real_weights(device):
    one_bucket = {"max_tokens_per_batch": 16, "block_size": 16}  # and so one compilation
    assert_real_greedy_text(device, "float32", **one_bucket)


def test_compilations_are_counted_and_stop_once_the_buckets_are_warm(device, tiny):
    settings = {"max_cache_size": 2**25, "max_tokens_per_batch": 32, "enable_prefix_cache": False}
    with LLM(tiny, device=device, **settings) as llm:

        def compilations(lengths):
            params = [
                SamplingParams(max_tokens=n % 7 + 1, top_k=n, repetition_penalty=1.1)
                for n in lengths
            ]
            llm.generate([[9] * n for n in lengths], params)
            return llm.stats().backend["compilations"]

        warm = compilations([40, 9, 3])
        assert warm > 0
        assert compilations([5, 70, 1, 22, 13, 2]) == warm
        assert compilations([17, 33]) == warm
        assert llm.stats().device.graph_captures == 2
        assert llm.stats().device.eager_steps.total() == 0


def test_a_replay_takes_over_the_cache_instead_of_copying_it(device, tiny, monkeypatch):
    caches = []
    arguments = graphs.arguments

    def spy(inputs):
        caches.append(inputs.caches[0])
        return arguments(inputs)

    monkeypatch.setattr(graphs, "arguments", spy)
    LLM(tiny, device=device, max_cache_size=2**23).close()
    assert caches[-1].is_deleted()


@without_hardware
def test_the_stand_in_agrees_with_the_kernels_own_reference(device):
    import tpu_standin

    rng = np.random.default_rng(0)
    q = rng.standard_normal((8, 4, 128), np.float32)
    cache = rng.standard_normal((7, 16, 4, 128), np.float32)
    lengths = np.int32([40, 3, 0])
    page_table = np.int32([[5, 1, 3], [2, 0, 0], [0, 0, 0]])
    query_starts = np.int32([0, 5, 6, 6])
    sequences = np.int32([2])
    inputs = jax.device_put([q, cache, lengths, page_table, query_starts, sequences])
    options = {"sm_scale": 0.1, "sliding_window": 7, "soft_cap": 2.0}

    expected = ragged_paged_attention.ref_ragged_paged_attention(*inputs, **options)
    actual = tpu_standin.ragged_paged_attention(*inputs, **options)[: query_starts[-1]]
    np.testing.assert_allclose(actual, expected, atol=1e-5)


def lowered_for_tpu(function, *arguments):
    """The function's MLIR for a TPU v6e, which needs no TPU."""
    chip = jax.sharding.AbstractDevice("TPU v6 lite", 1, "tpu")
    abstract_mesh = jax.sharding.AbstractMesh((), (), abstract_device=chip)
    jax.clear_caches()
    try:
        with jax.sharding.use_abstract_mesh(abstract_mesh):
            shapes = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype), arguments)
            return jax.export.export(function, platforms=["tpu"])(*shapes).mlir_module()
    finally:
        jax.clear_caches()


@without_hardware
@pytest.mark.parametrize(("dtype", "kv_heads"), [("bfloat16", 3), ("float32", 6)])
def test_the_real_step_with_the_real_kernel_lowers_for_a_tpu(
    device, tmp_path, monkeypatch, traced_steps, dtype, kv_heads
):
    model = write_checkpoint(tmp_path, num_key_value_heads=kv_heads)
    LLM(model, device=device, dtype=dtype, max_cache_size=2**24).close()
    step, inputs = traced_steps[0]

    real_kernel = ragged_paged_attention.ragged_paged_attention
    monkeypatch.setattr(attention, "ragged_paged_attention", real_kernel)
    with bridge.ENV:
        function, weights = graphs.trace(step, inputs)
        assert "tpu_custom_call" in lowered_for_tpu(function, weights, *graphs.arguments(inputs))


@without_hardware
def test_the_real_grouped_matmul_lowers_for_a_tpu(device, monkeypatch):
    monkeypatch.setattr(experts, "gmm", megablox.gmm)
    one_chip = mesh.mesh_of(jax.devices()[:1])

    def multiply(weight, x, counts):
        op = experts.Experts(bridge.to_torch(weight), "gelu", one_chip)
        return bridge.to_jax(op(bridge.to_torch(x), bridge.to_torch(counts)))

    with bridge.ENV:
        shapes = [((4, 200, 300), torch.bfloat16), ((9, 200), torch.bfloat16), ((4,), torch.int32)]
        arrays = [jax.ShapeDtypeStruct(shape, bridge.jax_dtype(dtype)) for shape, dtype in shapes]
        assert "tpu_custom_call" in lowered_for_tpu(jax.jit(multiply), *arrays)


def broken():
    raise RuntimeError("not addressable")


FIRST_CHIP = {"bytes_limit": 1000, "bytes_in_use": 200}


@pytest.mark.parametrize(
    ("second", "expected"),
    [
        (lambda: {"bytes_limit": 1000, "bytes_in_use": 300}, MemoryInfo(1500, 2000, 2)),
        (lambda: {"bytes_limit": 1000, "bytes_in_use": 3000}, MemoryInfo(0, 2000, 2)),
        (lambda: {"bytes_limit": 1000}, MemoryInfo(None, 2000, 2)),
        (dict, MemoryInfo()),
        (lambda: None, MemoryInfo()),
        (broken, MemoryInfo()),
    ],
)
def test_memory_sums_the_local_devices(second, expected):
    devices = [
        SimpleNamespace(memory_stats=lambda: FIRST_CHIP),
        SimpleNamespace(memory_stats=second),
    ]
    assert TpuHooks(devices, 0).xllm_memory_info() == expected


def test_bench_works(device, tiny, capsys):
    """Without hardware, also while memory is unknown."""
    flags = ["--prompt-words=3", "--output-tokens=3", "--clients=1", "--json"]
    assert cli.run(["bench", str(tiny), f"--device={device}", *flags]) == 0
    [run] = json.loads(capsys.readouterr().out)["runs"]
    memory_is_known = run["peak_device_memory_bytes"] is not None
    assert run["output_tokens"] == 12
    assert memory_is_known == on_hardware("tpu")
