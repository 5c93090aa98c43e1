"""Compile every launch that the backend makes for real model shapes, for the GPU named: `compile_for.py 90`.

It needs no GPU, and must run without TRITON_INTERPRET. It prints a JSON line for each kernel.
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
from xllm.engine.sampling import SampleRow, sample_batch
from xllm.engine.step import batch_layout
from xllm_cuda.attention import PagedAttention
from xllm_cuda.kernels import activation, grouped, norm, quantized, rope, sampler

seen = set()


def compile_instead(kernel, *args, grid, warmup, **kwargs):
    options = {name: kwargs.pop(name) for name in ("num_warps", "num_stages") if name in kwargs}
    values = dict(zip(kernel.arg_names, args, strict=False)) | kwargs
    constants = {each.name: values[each.name] for each in kernel.params if each.is_constexpr}
    signature = {
        name: "constexpr" if name in constants else mangle_type(values[name])
        for name in kernel.arg_names
    }
    aligned = [
        i
        for i, name in enumerate(kernel.arg_names)
        if signature[name][0] == "*" or name.endswith("_stride")
    ]
    if (key := repr((kernel.__name__, signature, constants))) not in seen:
        seen.add(key)
        source = ASTSource(
            kernel, signature, constants, {(i,): [["tt.divisibility", 16]] for i in aligned}
        )
        compiled = triton.compile(
            source, target=GPUTarget("cuda", int(sys.argv[1]), 32), options=options
        )
        facts = {
            "shared": compiled.metadata.shared,
            "cubin": len(compiled.asm["cubin"]),
            "mma": "mma" in compiled.asm["ptx"],
        }
        print(
            json.dumps(
                {"kernel": kernel.fn.__name__, "dtype": signature[kernel.arg_names[0]], **facts}
            )
        )


def attention(dtype, size, **features):
    spec = AttentionSpec(
        heads=32, kv_heads=8, head_size=size, scale=0.1, page_size=16, max_context=64, **features
    )
    op = PagedAttention(
        Target(index=0, device=CPU, dtype=dtype, activation_dtype=dtype), spec, send, 132
    )
    plan = op.plan(batch_layout([0, 1, 9], [5, 8], [0, 1, 2], np.array([1, 2], np.int32), 16), None)
    q, k = torch.empty(9, 32 * size, dtype=dtype), torch.empty(9, 8 * size, dtype=dtype)
    op.attend(0, q, k, k, op.allocate(3)[0], plan, (torch.empty(64, size), plan.slots))
    rope.Rotary(torch.empty(64, size))(q, k, plan.slots)


JITFunction.run = compile_instead
CPU = torch.device("cpu")
send = Sender(HostStream(), CPU)
for size in (32, 64, 80, 128, 256):
    attention(torch.bfloat16, size, windows=(None,))
attention(torch.float16, 256, windows=(512,), soft_cap=30.0)
attention(torch.float32, 128, windows=(None,))
x = torch.empty(600, 4096, dtype=torch.bfloat16)
norm.RmsNorm(x[0], 1e-5)(x, x)
for kind in (None, "silu", "gelu", "gelu_tanh"):
    if kind:
        activation.Gated(kind)(x)
    for rows in (8, 600):
        grouped.Experts(x.new_empty(8, 128, 4096), kind)(
            x[:rows], torch.empty(8, dtype=torch.int32)
        )
target = Target(index=0, device=CPU, dtype=x.dtype, activation_dtype=x.dtype)
for code in ("int4", "int8", "fp8"):
    weight = evolve(quantize(x[:128], "int4"), kind=code)
    for rows in (8, 600):
        quantized.QuantizedProjection(target, weight, None)(x[:rows])
stack = Codes(target, quantize(x[:256].view(2, 128, -1), "int4"))
grouped.Experts(stack, "silu")(x[:8], torch.empty(2, dtype=torch.int32))
sampler.RowSampler(send)(x.new_empty(1, 128256), sample_batch([SampleRow(-1, -1)]))
