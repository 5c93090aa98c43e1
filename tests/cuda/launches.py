"""Ops in the shapes of real models, each made by the backend's hooks and called once.

An op's first call asks for every variant that it can launch, so nothing here lists tiles. To have
a new kernel compiled, add a function whose name starts with `launch_`.
"""

from types import SimpleNamespace

import numpy as np
import torch
from attrs import evolve

from support.device_module import DeviceModule
from xllm.backend import AttentionSpec, Detection, GroupedSpec, IndexerSpec, LinearSpec, RouterSpec
from xllm.backend.active import Backend
from xllm.backend.cases import CaseData
from xllm.backend.discovery import Plugin
from xllm.backend.ops.clamp import ClampSpec
from xllm.backend.ops.clamped_swiglu import ClampedSwigluSpec
from xllm.backend.ops.expert_affine import ExpertAffineSpec
from xllm.backend.ops.gate import GateSpec
from xllm.backend.ops.layer_norm import LayerNormSpec
from xllm.backend.ops.linear import EmbeddingSpec
from xllm.backend.ops.lora import LoraSpec
from xllm.backend.ops.mrope import MropeSpec
from xllm.backend.ops.packed_attention import PackedAttentionSpec
from xllm.backend.ops.plain_activation import PlainActivationSpec
from xllm.backend.ops.qk_norm import QkNormSpec
from xllm.backend.ops.query_temperature import QueryTemperatureSpec
from xllm.backend.ops.scan import ScanSpec
from xllm.backend.ops.short_conv import ShortConvSpec
from xllm.backend.ops.soft_cap import SoftCapSpec
from xllm.backend.state_plan import stateless_plan
from xllm.engine.cache.tables import batch_layout
from xllm.engine.sampling import SampleRow, sample_batch
from xllm_cuda import CAPABILITIES, Options
from xllm_cuda.hooks import CudaHooks

KINDS = ("int4", "int8", "fp8", "mxfp4")
ROWS = 2
INPUTS = 512
OUTPUTS = 128  # the matmul's sizes are no constants, so small ones give the same variants
LLAMA = AttentionSpec(
    heads=32, kv_heads=8, head_size=128, scale=0.1, page_size=16, max_context=64, windows=(None,)
)
LAYOUT = batch_layout([0, ROWS], [ROWS], [0, 1], np.ones(1, np.int32), LLAMA.page_size)


class Rig:
    """The CUDA backend for one architecture and type, on CPU tensors."""

    def __init__(self, architecture, dtype, *, batch_invariant=False, **options):
        self.architecture = architecture
        self.dtype = dtype
        major, minor = divmod(architecture, 10)
        api = DeviceModule()
        api.get_device_properties = lambda index: SimpleNamespace(
            major=major, minor=minor, multi_processor_count=132
        )
        found = Detection(priority=0, capabilities=evolve(CAPABILITIES, torch_device="cpu"))
        plugin = Plugin("cuda", found, CudaHooks(api, 0, Options(**options)))
        self.backend = Backend(plugin, 0, dtype, batch_invariant=batch_invariant)
        self.data = CaseData(self.backend.target)

    def rows(self, *width):
        return torch.zeros(ROWS, *width, dtype=self.backend.target.dtype)

    def candidates(self, spec, **weights):
        """The op from each of its kernels."""
        offer = self.backend.offer(self.backend.providers[0], spec, weights)
        return [offer.kernel(name) for name in offer.candidates.kernels]

    def weights(self, *shape):
        """Of each kind. FP8 in small groups cannot go to FP8 tensor cores."""
        yield self.data.weight(*shape)
        for kind in KINDS:
            yield self.data.quantized(kind, 32, *shape)
        yield self.data.quantized("fp8", shape[-1], *shape)


def launch_projections(rig):
    spec = LinearSpec(inputs=INPUTS, outputs=OUTPUTS)
    rounding = Rig(rig.architecture, rig.dtype, fp8_activations=True)
    invariant = Rig(rig.architecture, rig.dtype, batch_invariant=True)
    for each in rig, rounding, invariant:
        for weight in each.weights(OUTPUTS, INPUTS):
            for op in each.candidates(spec, weight=weight, bias=None):
                op(rig.rows(INPUTS))


def launch_token_tables(rig):
    for weight in rig.weights(OUTPUTS, INPUTS):
        [table] = rig.candidates(EmbeddingSpec(inputs=INPUTS, outputs=OUTPUTS), weight=weight)
        table.lookup(torch.zeros(ROWS, dtype=torch.int32))
        table(rig.rows(INPUTS))

    odd_vocabulary = rig.data.quantized("int8", 64, OUTPUTS + 3, INPUTS)
    rig.backend.embedding(odd_vocabulary)(rig.rows(INPUTS))


def launch_experts(rig):
    spec = GroupedSpec(experts=2, inputs=INPUTS, outputs=OUTPUTS, activation="silu")
    for weight in rig.weights(2, OUTPUTS, INPUTS):
        for op in rig.candidates(spec, weight=weight):
            op(rig.rows(INPUTS), torch.ones(2, dtype=torch.int32))


def launch_routers(rig):
    qwen = RouterSpec(experts=128, chosen=8)
    deepseek = RouterSpec(
        experts=256, chosen=8, scoring="sigmoid", groups=8, chosen_groups=4, group_judges=2
    )
    for spec in qwen, deepseek:
        router = rig.backend.router(spec, torch.zeros(spec.experts))
        rows, _, routes = router.dispatch(rig.rows(2048), rig.rows(spec.experts))
        router.combine(rows, routes)


def launch_attention(rig):
    """Each size of block, and a head that does not fill its block."""
    latent = evolve(LLAMA, kv_heads=1, head_size=576, latent_size=512)
    gemma = evolve(LLAMA, head_size=256, bidirectional=True)
    for spec in latent, gemma, *(evolve(LLAMA, head_size=size) for size in (512, 64, 96, 128, 256)):
        attention = rig.backend.attention(spec)
        [cache] = attention.allocate(2)
        q = rig.rows(spec.heads * spec.head_size)
        k = v = rig.rows(spec.kv_heads * spec.head_size)
        attention.attend(0, q, k, v, cache, attention.plan(LAYOUT, None))

    table = torch.zeros(LLAMA.max_context, spec.head_size)
    positions = torch.zeros(3, ROWS, dtype=torch.int32)
    rope = rig.backend.rope(table)
    rope(q, k, positions[0])
    fused = rig.backend.rotary_attention(attention, rope)
    fused(0, q, k, v, positions[0], cache, attention.plan(LAYOUT, None))
    rig.backend.make(MropeSpec(axes=(0,) * (spec.head_size // 2)), table=table)(q, k, positions)


def launch_sparse_attention(rig):
    """DeepSeek-V3.2's, on one of 8 ranks."""
    indexer = IndexerSpec(heads=64, head_size=128, top_k=2048)
    latent = evolve(LLAMA, heads=16, kv_heads=1, head_size=576, latent_size=512)
    attention = rig.backend.attention(evolve(latent, indexer=indexer, indexer_layers=(0,)))
    [cache] = attention.allocate(2)
    plan = attention.plan(LAYOUT, None)

    chosen, _ = attention.choose(0, rig.rows(64 * 128), rig.rows(128), rig.rows(64), cache, plan)
    attention.attend(0, rig.rows(16 * 576), rig.rows(576), rig.rows(576), cache, plan, chosen)


def launch_row_ops(rig):
    x = rig.rows(8192)
    norm = rig.backend.norm(x[0], 1e-5)
    norm(x, None)
    norm(x, x)
    rig.backend.make(QkNormSpec(head_size=128, eps=1e-5), weight=rig.rows(128))(x, x)
    rig.backend.gated_activation("silu")(x)
    rig.backend.make(SoftCapSpec(cap=30.0))(x)
    rig.backend.make(ClampedSwigluSpec(alpha=1.702, limit=7.0))(x)

    integers = torch.zeros(ROWS, dtype=torch.int32)
    rig.backend.make(QueryTemperatureSpec(gain=0.1, period=8192))(x, integers)
    weights = {"factors": torch.ones(ROWS), "biases": x.float()}
    rig.backend.make(ExpertAffineSpec(), **weights)(x, integers)


def launch_encoder_ops(rig):
    """The heads of SigLIP and of mpnet, and the largest of each other tiling."""
    starts = torch.tensor([0, ROWS], dtype=torch.int32)
    for size, bias in (72, None), (64, torch.zeros(16, 257)), (128, None), (256, None):
        spec = PackedAttentionSpec(heads=16, kv_heads=16, head_size=size, scale=0.1)
        x = rig.rows(spec.heads * size)
        rig.backend.make(spec, bias=bias)(x, x, x, starts, ROWS)

    rig.backend.make(LayerNormSpec(width=x.shape[1], eps=1e-5), weight=x[0], bias=x[0])(x, x)
    rig.backend.make(PlainActivationSpec(activation="gelu"))(x)
    rig.backend.make(ClampSpec(low=-1.0, high=1.0))(x)


def launch_recurrent(rig):
    """Qwen3.5's convolution and scan, and Nemotron Nano's scan. They compute in float32."""
    if rig.dtype != "bfloat16":
        return
    plan = torch.from_numpy(stateless_plan([ROWS]))

    def launch(spec, *widths):
        op = rig.backend.make(spec, **spec.random_weights(rig.data))
        op(plan, torch.empty(1, *spec.slot_shape(7)), *map(rig.rows, widths))

    launch(ShortConvSpec(channels=6144, taps=4, silu=True), 6144)
    for spec in (
        ScanSpec(heads=32, key_heads=16, key_size=128, value_size=128, delta_rule=True),
        ScanSpec(heads=128, key_heads=8, key_size=128, value_size=80, delta_rule=False),
    ):
        launch(spec, *spec.input_widths)
    rig.backend.make(GateSpec(function="silu"))(rig.rows(2048), rig.rows(2048))


def launch_lora(rig):
    tokens = torch.zeros(ROWS, dtype=torch.int32)
    for x in rig.rows(INPUTS), tokens:
        spec = LoraSpec(inputs=INPUTS, outputs=OUTPUTS, slots=2, rank=32, looks_up=x is tokens)
        rig.backend.make(spec)(rig.rows(OUTPUTS), x, tokens[:, None])


def launch_sampler(rig):
    batch = sample_batch([SampleRow(forced=-1, logprobs=0)] * ROWS)
    sampler = rig.backend.sampler(128256)
    sampler(rig.rows(128256), batch)


def launch_all(architecture, dtype):
    rig = Rig(architecture, dtype)
    with rig.backend.stream.scope():
        for name, launch in globals().items():
            if name.startswith("launch_") and launch is not launch_all:
                launch(rig)
