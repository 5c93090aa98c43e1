"""Compile every launch that the backend makes for real model shapes: `compile_for.py 90`.

The argument is the compute capability. It needs no GPU, and must run without TRITON_INTERPRET. It
prints a JSON line for each kernel.
"""

import json
import sys

import numpy as np
import torch
import triton
from attrs import evolve
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource
from triton.runtime.jit import JITFunction, mangle_type

from xllm.backend import AttentionSpec, HostStream, Target
from xllm.backend.accelerator import Codes, Sender
from xllm.checkpoint.quantize import quantize
from xllm.engine.cache.tables import batch_layout
from xllm.engine.sampling import SampleRow, sample_batch
from xllm_cuda.attention import PagedAttention
from xllm_cuda.kernels import activation, grouped, norm, quantized, rope, sampler

CPU = torch.device("cpu")
WARP_SIZE = 32
PROCESSORS = 132
FEW_AND_MANY_ROWS = (8, 600)

send = Sender(HostStream(), CPU)
compiled_variants = set()


def compile_instead(kernel, *, grid, warmup, num_warps=4, num_stages=3, **arguments):
    """Takes the place of a kernel's launch."""
    constants = {each.name: arguments[each.name] for each in kernel.params if each.is_constexpr}
    signature = {
        name: "constexpr" if name in constants else mangle_type(arguments[name])
        for name in kernel.arg_names
    }
    variant = repr((kernel.__name__, signature, constants))
    if variant in compiled_variants:
        return
    compiled_variants.add(variant)

    alignments = {
        (index,): [["tt.divisibility", 16]]
        for index, name in enumerate(kernel.arg_names)
        if signature[name].startswith("*") or name.endswith("_stride")
    }
    compiled = triton.compile(
        ASTSource(kernel, signature, constants, alignments),
        target=GPUTarget("cuda", int(sys.argv[1]), WARP_SIZE),
        options={"num_warps": num_warps, "num_stages": num_stages},
    )
    facts = {
        "kernel": kernel.fn.__name__,
        "dtype": signature[kernel.arg_names[0]],
        "shared": compiled.metadata.shared,
        "cubin": len(compiled.asm["cubin"]),
        "mma": "mma" in compiled.asm["ptx"],
    }
    print(json.dumps(facts))


def target_for(dtype):
    return Target(index=0, device=CPU, dtype=dtype, activation_dtype=dtype)


def launch_attention(dtype, head_size, **features):
    """A step in which one sequence decodes and another prefills eight tokens."""
    spec = AttentionSpec(
        heads=32,
        kv_heads=8,
        head_size=head_size,
        scale=0.1,
        page_size=16,
        max_context=64,
        **features,
    )
    attention = PagedAttention(target_for(dtype), spec, send, PROCESSORS)
    layout = batch_layout([0, 1, 9], [5, 8], [0, 1, 2], np.array([1, 2], np.int32), spec.page_size)
    plan = attention.plan(layout, None)
    [cache] = attention.allocate(3)

    q = torch.empty(layout.tokens, spec.heads * head_size, dtype=dtype)
    k = v = torch.empty(layout.tokens, spec.kv_heads * head_size, dtype=dtype)
    table = torch.empty(spec.max_context, head_size)
    positions = torch.from_numpy(layout.positions)
    attention.attend(0, q, k, v, cache, plan, rope.Rotation(table, positions))
    rope.Rotary(table)(q, k, positions)


def launch_experts(x):
    weight = x.new_empty(8, 128, x.shape[1])
    counts = torch.empty(8, dtype=torch.int32)
    for kind in (None, "silu", "gelu", "gelu_tanh"):
        for rows in FEW_AND_MANY_ROWS:
            grouped.Experts(weight, kind)(x[:rows], counts)


def launch_quantized(x):
    target = target_for(x.dtype)
    for code in ("int4", "int8", "fp8"):
        weight = evolve(quantize(x[:128], "int4"), kind=code)
        for rows in FEW_AND_MANY_ROWS:
            quantized.QuantizedProjection(target, weight, None)(x[:rows])

    two_experts = Codes(target, quantize(x[:256].view(2, 128, -1), "int4"))
    grouped.Experts(two_experts, "silu")(x[:8], torch.empty(2, dtype=torch.int32))


def main():
    JITFunction.run = compile_instead
    for head_size in (32, 64, 80, 128, 256):
        launch_attention(torch.bfloat16, head_size, windows=(None,))
    launch_attention(torch.float16, 256, windows=(512,), soft_cap=30.0)
    launch_attention(torch.float32, 128, windows=(None,))

    x = torch.empty(600, 4096, dtype=torch.bfloat16)
    norm.RmsNorm(x[0], 1e-5)(x, x)
    for kind in ("silu", "gelu", "gelu_tanh"):
        activation.Gated(kind)(x)
    launch_experts(x)
    launch_quantized(x)
    greedy = sample_batch([SampleRow(forced=-1, logprobs=-1)])
    sampler.RowSampler(send)(x.new_empty(1, 128256), greedy)


if __name__ == "__main__":
    main()
