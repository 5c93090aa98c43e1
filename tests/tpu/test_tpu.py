import importlib
import json
from contextlib import closing, nullcontext
from types import SimpleNamespace

import jax
import numpy as np
import pytest
import torch
from attrs import evolve
from jax.experimental.pallas import tpu as pltpu
from jax.experimental.pallas.ops.tpu import flash_attention, megablox, ragged_paged_attention
from jax.sharding import AbstractDevice, AbstractMesh

from support.accelerators import (
    assert_classifies,
    assert_conforms,
    assert_matches_transformers,
    assert_real_greedy_text,
    assert_speculates,
    for_each_family,
    on_hardware,
)
from support.checkpoints import chosen, write_checkpoint
from support.families import write_family
from support.speech import assert_hears_as_transformers
from support.vision import VISION_FAMILIES, ask, features, judged, picture, write_vision_checkpoint
from xllm import LLM, SamplingParams, cli, conformance
from xllm.backend import AttentionSpec, BackendError, Bucket, MemoryInfo, StepLimits, ceil_div
from xllm.backend.accelerator import Projection
from xllm.backend.active import Backend
from xllm.backend.cases import CaseData
from xllm.backend.discovery import discover, select
from xllm.backend.ops.grouped_matmul import Experts as ReferenceExperts
from xllm.backend.ops.packed_attention import PackedAttentionSpec
from xllm.engine.cache.tables import batch_layout
from xllm_tpu import attention, bridge, experts, graphs, mesh, packed_attention, page_table
from xllm_tpu.cache_write import plan_runs, write_rows
from xllm_tpu.hooks import TpuHooks
from xllm_tpu.tiles import choose_tiles

without_hardware = pytest.mark.skipif(on_hardware("tpu"), reason="the hardware runs the real thing")


# The start-up check compiles each op by itself, so only the test of the mesh has it.
UNCHECKED = {"enable_self_check": False}
V6E = AbstractDevice("TPU v6 lite", 1, "tpu")
ONE_CHIP = AbstractMesh((), (), abstract_device=V6E)
SPEC = AttentionSpec(
    heads=2, kv_heads=2, head_size=128, scale=0.1, page_size=16, max_context=64, windows=(None,)
)


@pytest.fixture
def standin(device):
    return importlib.import_module("tpu_standin")


@pytest.fixture
def real_kernels(standin, monkeypatch):
    real_attention = ragged_paged_attention.ragged_paged_attention
    monkeypatch.setattr(attention, "ragged_paged_attention", real_attention)
    monkeypatch.setattr(attention, "write_rows", write_rows)
    monkeypatch.setattr(experts, "gmm", megablox.gmm)
    monkeypatch.setattr(packed_attention, "flash_attention", flash_attention.flash_attention)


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
    assert_conforms(device, name, dtype, fallen_back=["router"], served=["packed_attention"])


def test_a_text_encoder_is_compiled(device, tmp_path):
    stats = assert_classifies(device, tmp_path, **UNCHECKED)
    assert stats.graph_replays
    assert not stats.eager_steps.total()


def test_speech(device, tmp_path):
    assert_hears_as_transformers(device, tmp_path, "float32", 1e-3, **UNCHECKED)


def test_speculation(device, tmp_path):
    assert_speculates(device, tmp_path, "float32", **UNCHECKED)


@for_each_family
def test_a_model_matches_transformers(device, tmp_path, family):
    assert_matches_transformers(device, tmp_path, family, "float32", **UNCHECKED)


def test_recurrent_states_pass_through_a_compiled_step(device, tmp_path):
    assert_matches_transformers(device, tmp_path, "lfm2", "float32", **UNCHECKED)


needs_a_mesh = pytest.mark.skipif(jax.device_count() < 6, reason="needs six devices")


@needs_a_mesh
def test_a_mesh_shares_out_weights_experts_and_cache_and_matches_transformers(
    device, tmp_path, traced_steps
):
    """Neither the two KV heads, the experts nor the vocabulary divide evenly."""
    assert_matches_transformers(device, tmp_path, "qwen3_moe", "float32", tp_size=6, ep_size=3)
    model, inputs = traced_steps[0]
    weights = [buffer.jax() for buffer in model.buffers()]
    stacks = [array for array in weights if array.ndim == 3]
    projections = [each.weight.jax() for each in model.modules() if isinstance(each, Projection)]

    assert len(stacks) == 2
    for array in stacks:
        experts, inputs_size, outputs = array.shape
        assert array.sharding.shard_shape(array.shape) == (experts // 3, inputs_size, outputs // 2)
    for array in [*projections, *inputs.caches]:
        assert 6 * np.prod(array.sharding.shard_shape(array.shape)) == array.size


@needs_a_mesh
def test_quantized_experts_are_shared_out_too(device):
    backend = Backend(select(discover(), device)[0], dtype="float32", devices=4, expert_groups=2)
    data = CaseData(backend.target)
    weight = data.quantized("int4", 32, 3, 42, 75)
    x = data.random(9, 75)
    counts = torch.tensor([2, 0, 7], dtype=torch.int32)
    expected = ReferenceExperts(evolve(backend.target, device="cpu"), weight, "silu")(x, counts)

    op = backend.grouped_matmul(weight, "silu")
    with backend.stream.scope():
        got = backend.stream.read(op(x.to("jax"), counts.to("jax")))

    torch.testing.assert_close(got, expected, atol=1e-4, rtol=1e-4)
    assert op.weight.codes.jax().sharding.shard_shape((4, 44, 38)) == (2, 22, 38)


@needs_a_mesh
def test_more_groups_than_experts_are_refused(device, tmp_path):
    model = write_family(tmp_path, "mixtral")
    with pytest.raises(BackendError, match="ep_size is 6, but the model has only 5 experts"):
        LLM(model, device=device, tp_size=6, ep_size=6, max_cache_size=2**24, **UNCHECKED)


def test_images_are_compiled_into_the_step_and_match_transformers(device, tmp_path):
    """Qwen3-VL has both M-RoPE and DeepStack."""
    model = write_vision_checkpoint(tmp_path, "qwen3_vl")
    images = [picture(1), picture(2, (50, 130))]
    settings = {"dtype": "float32", "max_tokens_per_batch": 16, "max_cache_size": 2**24}
    with LLM(model, device=device, **UNCHECKED, **settings) as llm:
        image_token = llm.tokenizer.token_id(VISION_FAMILIES["qwen3_vl"])
        params = SamplingParams(
            seed=0, max_tokens=3, logprobs=0, prompt_logprobs=0, logit_bias={image_token: -100}
        )
        [output] = llm.chat(ask(*images), params)
        eager_steps = llm.stats().device.eager_steps.total()

        compilations = llm.stats().backend["compilations"]
        features(llm, picture(3, (80, 80)))  # 25 tokens, where the others have 24
        assert llm.stats().backend["compilations"] == compilations

    tokens = output.prompt_token_ids + output.outputs[0].token_ids
    got = chosen(tokens[1:], output.prompt_logprobs[1:] + output.outputs[0].logprobs)
    assert got == pytest.approx(judged(model, "qwen3_vl", tokens, images), abs=1e-3)
    assert eager_steps == 0


@pytest.mark.real
def test_real_weights(device):
    one_bucket = {"max_tokens_per_batch": 16, "block_size": 16}  # and so one compilation
    assert_real_greedy_text(device, "float32", **one_bucket, **UNCHECKED)


def test_compilations_are_counted_and_stop_once_the_buckets_are_warm(device, tiny):
    settings = {"max_cache_size": 2**25, "max_tokens_per_batch": 32, "enable_prefix_cache": False}
    with LLM(tiny, device=device, **UNCHECKED, **settings) as llm:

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
    LLM(tiny, device=device, max_cache_size=2**23, **UNCHECKED).close()
    assert caches[-1].is_deleted()


@without_hardware
def test_the_stand_in_agrees_with_the_kernels_own_reference(standin):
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
    actual = standin.ragged_paged_attention(*inputs, **options)[: query_starts[-1]]
    np.testing.assert_allclose(actual, expected, atol=1e-5)


def lowered_for_tpu(function, *arguments, chips=ONE_CHIP):
    """The function's MLIR for a TPU v6e, which needs no TPU."""
    jax.clear_caches()
    try:
        with jax.sharding.use_abstract_mesh(chips):
            shapes = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype), arguments)
            return jax.export.export(function, platforms=["tpu"])(*shapes).mlir_module()
    finally:
        jax.clear_caches()


@without_hardware
@pytest.mark.parametrize(("dtype", "kv_heads"), [("bfloat16", 3), ("float32", 6)])
def test_the_real_step_with_the_real_kernel_lowers_for_a_tpu(
    device, tmp_path, request, traced_steps, dtype, kv_heads
):
    model = write_checkpoint(tmp_path, num_key_value_heads=kv_heads)
    LLM(model, device=device, dtype=dtype, max_cache_size=2**24, **UNCHECKED).close()
    step, inputs = traced_steps[0]

    request.getfixturevalue("real_kernels")
    with bridge.ENV:
        function, weights = graphs.trace(step, inputs)
        module = lowered_for_tpu(function, weights, *graphs.arguments(inputs))

    assert "ragged_paged_attention_kernel" in module
    assert "write_kv_cache" in module


@without_hardware
def test_the_real_kernels_lower_with_expert_groups_and_a_table_in_parts(real_kernels):
    """At the sizes of Qwen3-30B-A3B, with 256 sequences of up to 65,536 tokens."""
    chips = AbstractMesh((2, 2), (mesh.GROUPS, mesh.MEMBERS), abstract_device=V6E)
    spec = evolve(SPEC, heads=32, kv_heads=4, page_size=64)

    def step(x, weight, counts, q, k, cache, plan):
        out = attention._store_and_attend(spec, None, chips, q, k, k, cache, plan)
        return out, experts._multiply(chips, "silu", x, weight, counts)

    def array(*shape):
        return jax.ShapeDtypeStruct(shape, "bfloat16")

    layout = scattered_layout([1] * 256, [1] * 256, 64)
    plan = attention.Plan(plan_runs(layout, 64), page_table.split_table(layout, 256, 1024))
    of_experts = array(2048, 2048), array(128, 2048, 1536), np.zeros(128, np.int32)
    of_attention = array(256, 4096), array(256, 512), array(999, 64, 8, 128), plan
    module = lowered_for_tpu(jax.jit(step), *of_experts, *of_attention, chips=chips)

    assert len(plan.parts.sequences) == 2
    assert module.count("@tpu_custom_call") == 3
    assert str(128 << 20) in module  # the attention kernel's limit of vector memory


@without_hardware
def test_a_towers_attention_lowers_for_a_mesh_that_its_heads_do_not_divide(real_kernels):
    chips = AbstractMesh((1, 6), (mesh.GROUPS, mesh.MEMBERS), abstract_device=V6E)
    spec = PackedAttentionSpec(heads=16, kv_heads=16, head_size=72, scale=0.1)

    def attend(x, starts):
        return packed_attention._attend(spec, chips, x[1024:2048], x, x, starts, 1024)

    x = jax.ShapeDtypeStruct((4096, 16 * 72), "bfloat16")
    module = lowered_for_tpu(jax.jit(attend), x, np.zeros(2, np.int32), chips=chips)

    assert module.count("@tpu_custom_call") == 1


def scattered_layout(new_tokens, contexts, page_size):
    page_starts = np.cumsum([0, *(ceil_div(length, page_size) for length in contexts)])
    pages = np.random.default_rng(0).permutation(page_starts[-1]).astype(np.int32) + 1
    query_starts = np.cumsum([0, *new_tokens])
    return batch_layout(query_starts.tolist(), contexts, page_starts.tolist(), pages, page_size)


@without_hardware
@pytest.mark.parametrize("sequences", [1, 16, 17, 65, 256, 257, 4096])
@pytest.mark.parametrize("longest", [1, 16385, 65537, 2**20])
def test_every_page_table_fits_scalar_memory(standin, sequences, longest):
    layout = scattered_layout([1] * sequences, [longest] + [1] * (sequences - 1), 64)
    parts = page_table.split_table(layout, *graphs.JitGraphs().bucket(layout).variant)

    assert standin.smem_bytes(*(array[0] for array in parts)) < 0.6 * 2**20
    assert parts.sequences.sum() == sequences


def test_a_context_whose_table_cannot_fit_is_refused():
    page_table.check_context(evolve(SPEC, max_context=2**18))
    with pytest.raises(BackendError, match="262144 tokens a sequence with block_size 16"):
        page_table.check_context(evolve(SPEC, max_context=2**18 + 1))


def test_a_table_in_parts_gives_the_same_attention(standin, monkeypatch):
    layout = scattered_layout([3, 1, 20, 1, 1], [3, 40, 37, 1, 17], SPEC.page_size)
    op = attention.PagedAttention(SPEC, torch.float32, mesh.mesh_of(jax.devices()[:1]))
    rng = np.random.default_rng(0)
    q, k, v = rng.standard_normal((3, layout.tokens, 256), np.float32)
    cache = rng.standard_normal(op.allocate(10)[0].shape, np.float32)

    def attend(plan):
        inputs = (bridge.to_torch(jax.device_put(x)) for x in (q, k, v))
        return op.attend(0, *inputs, jax.device_put(cache.copy()), plan)[0].jax()

    bucket = Bucket(layout.tokens, (8, 4))
    expected = attend(op.plan(layout, bucket))
    monkeypatch.setattr(page_table, "_TABLE_WORDS", 2 * 128)
    plan = op.plan(layout, bucket)

    assert plan.parts.sequences[:, 0].tolist() == [2, 2, 1, 0]
    np.testing.assert_allclose(attend(plan), expected, atol=1e-5)


@pytest.mark.parametrize(
    ("new_tokens", "contexts", "rows"),
    [([1, 1, 2], [17, 5, 33], 16), ([70, 1, 9], [75, 9, 9], 140)],
)
def test_the_kernel_writes_each_row_to_its_slot_and_nothing_else(new_tokens, contexts, rows):
    layout = scattered_layout(new_tokens, contexts, 16)
    padded = evolve(layout, slots=np.pad(layout.slots, (0, rows - layout.tokens)))
    rng = np.random.default_rng(0)
    new = rng.standard_normal((rows, 2, 128), np.float32)
    cache = rng.standard_normal((9, 16, 2, 128), np.float32)
    expected = cache.copy()
    expected[layout.slots // 16, layout.slots % 16] = new[: layout.tokens]

    interpreter = pltpu.force_tpu_interpret_mode(
        pltpu.InterpretParams(dma_execution_mode="on_wait")
    )
    with nullcontext() if on_hardware("tpu") else interpreter:
        written = jax.jit(write_rows)(plan_runs(padded, 16), new, cache)

    np.testing.assert_array_equal(written, expected)


@pytest.mark.parametrize("itemsize", [2, 4])
@pytest.mark.parametrize("rows", [1, 2048, 65536])
@pytest.mark.parametrize(
    ("count", "inputs", "outputs"), [(128, 2048, 1536), (8, 14336, 4096), (32, 2880, 5760)]
)
def test_tiles_are_wide_and_fit_vector_memory(itemsize, rows, count, inputs, outputs):
    tiles = choose_tiles(rows, count, inputs, outputs, itemsize)

    assert all(extent % 128 == 0 for extent in tiles)
    assert tiles.inputs * tiles.outputs * itemsize >= 2**20
    assert tiles.vmem_bytes(itemsize) < 16 * 2**20


def test_warm_up_reaches_each_size_of_step():
    shapes = graphs.JitGraphs().warm_up_shapes(StepLimits(100, 40, 4096, 64))
    assert [shape.decodes for shape in shapes if shape.decodes] == [16, 32, 40]
    assert [shape.tokens for shape in shapes if shape.prefills] == [16, 32, 64, 100]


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
    flags = [
        "--prompt-words=3",
        "--output-tokens=3",
        "--clients=1",
        "--json",
        "--enable-self-check=false",
    ]
    assert cli.run(["bench", str(tiny), f"--device={device}", *flags]) == 0
    [run] = json.loads(capsys.readouterr().out)["runs"]
    memory_is_known = run["peak_device_memory_bytes"] is not None
    assert run["output_tokens"] == 12
    assert memory_is_known == on_hardware("tpu")


def test_the_references_attention_can_store_in_its_cache(device):
    """It serves what the kernel lacks, such as sinks and sparse attention."""
    spec = AttentionSpec(
        heads=1, kv_heads=1, head_size=4, scale=1.0, page_size=2, max_context=2, windows=(None,)
    )
    backend = Backend(*select(discover(), device), "float32")
    with closing(backend), backend.stream.scope():
        attention = spec.reference(backend.target)
        [cache] = attention.allocate(2)
        plan = attention.plan(batch_layout([0, 2], [2], [0, 1], np.ones(1, np.int32), 2), None)
        ones = torch.ones(2, 4).to(backend.target.device)
        attention.store(ones, ones, cache, plan)

        assert cache.cpu().flatten(1).sum(1)[2:].tolist() == [8, 8]
