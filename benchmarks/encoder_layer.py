"""Where an encoder's layer spends its time on the CPU backend, beside torch's ops in float32."""

import argparse
import time
from collections.abc import Callable
from itertools import accumulate
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from xllm.backend.active import Backend
from xllm.backend.discovery import discover, select
from xllm.backend.ops.layer_norm import LayerNormSpec
from xllm.backend.ops.packed_attention import PackedAttentionSpec
from xllm.backend.ops.plain_activation import PlainActivationSpec

SECONDS_PER_OP = 0.4
"""Long enough that the threads of the op before have stopped spinning."""
PASSAGES = [35, 91, 123, 132, 155]


class Shape(NamedTuple):
    """A layer's sizes, and the sequences that go through it."""

    width: int
    heads: int
    inner_size: int
    lengths: list[int]


SHAPES = {
    "MiniLM, 5 passages": Shape(384, 12, 1536, PASSAGES),
    "BERT, 5 passages": Shape(768, 12, 3072, PASSAGES),
    "SigLIP, 1,024 patches": Shape(768, 12, 3072, [1024]),
    "Whisper, 1,500 frames": Shape(512, 8, 2048, [1500]),
    "Qwen3-VL, 768 patches": Shape(1152, 16, 4304, [768]),
}


def fastest(op: Callable[..., Any], *inputs: Any) -> float:
    seconds: list[float] = []
    while sum(seconds) < SECONDS_PER_OP:
        start = time.perf_counter()
        op(*inputs)
        seconds.append(time.perf_counter() - start)
    return min(seconds)


def torch_attention(qkv: Tensor, shape: Shape) -> None:
    """Sequence by sequence, which spares it the padding."""
    for sequence in qkv.split(shape.lengths):
        q, k, v = sequence.view(1, len(sequence), 3, shape.heads, -1).transpose(1, 3).unbind(2)
        functional.scaled_dot_product_attention(q, k, v)


def measure(backend: Backend, shape: Shape) -> list[str]:
    width, heads, inner_size, lengths = shape
    rows = sum(lengths)
    own = {"projections": 0.0}
    peer = {"projections": 0.0}

    projections = (3 * width, width), (width, width), (inner_size, width), (width, inner_size)
    for outputs, inputs in projections:
        x, weight, bias = map(torch.randn, [(rows, inputs), (outputs, inputs), (outputs,)])
        own["projections"] += fastest(backend.linear(weight.to(backend.target.dtype), bias), x)
        peer["projections"] += fastest(functional.linear, x, weight, bias)

    size = width // heads
    spec = PackedAttentionSpec(heads=heads, kv_heads=heads, head_size=size, scale=size**-0.5)
    qkv = torch.randn(rows, 3 * width)
    starts = torch.tensor([0, *accumulate(lengths)], dtype=torch.int32)
    own["attention"] = fastest(backend.make(spec), *qkv.chunk(3, 1), starts, max(lengths))
    peer["attention"] = fastest(torch_attention, qkv, shape)

    x, residual = torch.randn(2, rows, width)
    inner = torch.randn(rows, inner_size)
    norm = backend.make(LayerNormSpec(width=width, eps=1e-5), weight=x[0], bias=x[1])
    gelu = backend.make(PlainActivationSpec(activation="gelu"))
    peer["rest"] = 2 * fastest(lambda: functional.layer_norm(x + residual, [width], x[0], x[1]))
    peer["rest"] += fastest(functional.gelu, inner)
    own["rest"] = 2 * fastest(norm, x, residual) + fastest(gelu, inner)

    return [f"{1e3 * own[part]:.1f} ({1e3 * peer[part]:.1f})" for part in own]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--dtype", default="bfloat16")
    backend = Backend(*select(discover(), "cpu"), parser.parse_args().dtype)

    print("| Milliseconds (torch's) | Projections | Attention | Norms and GELU |")
    for name, shape in SHAPES.items():
        print(f"| {name} |", " | ".join(measure(backend, shape)), "|", flush=True)


if __name__ == "__main__":
    main()
