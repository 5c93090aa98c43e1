"""A program that compiles the kernels of a usual model, by calling tiny ops in a dry run."""

import gc
import os
import sys
import threading

import numpy as np
import torch
from torch import Tensor

from xllm.backend import (
    AttentionSpec,
    BatchLayout,
    Code,
    LinearSpec,
    NormSpec,
    Quantized,
    SampleBatch,
    Target,
)
from xllm.backend.ops.quantize import QuantizerSpec
from xllm.backend.ops.scale_columns import ScaleColumnsSpec
from xllm_cpu.hooks import CpuHooks
from xllm_cpu.kernels.attention.flash import attend
from xllm_cpu.launcher import DryLauncher

_SIZE = 128
"""Of every matrix's sides, of a head, of a page and of the vocabulary."""
_LONGEST_PAUSE_SECONDS = 30


def rehearse(dtype: torch.dtype, number: int, has_loaded: threading.Event) -> None:
    """The work of the precompiler with this number: the model's kernels, and then its copy's."""
    launch = DryLauncher(threads=2)  # one thread would not merge attention's results
    hooks = CpuHooks(launch)
    target = Target(
        index=0, device=torch.device("cpu"), dtype=dtype, activation_dtype=torch.float32
    )
    weight = torch.ones(_SIZE, _SIZE, dtype=dtype)

    # Attention takes as long as all the rest. With a single precompiler, it is the engine's half.
    _run_attention(hooks, target)
    _run_other_ops(hooks, weight)
    launch.precompile(first=attend if number > 0 else None)

    has_loaded.wait(_LONGEST_PAUSE_SECONDS)
    _run_quantized_copy(hooks, target, weight)
    launch.precompile()


def _run_attention(hooks: CpuHooks, target: Target) -> None:
    spec = AttentionSpec(
        heads=1,
        kv_heads=1,
        head_size=_SIZE,
        scale=1.0,
        page_size=_SIZE,
        max_context=_SIZE,
        windows=(None,),
    )
    integers = np.ones(2, np.int32)
    layout = BatchLayout(integers, integers, integers, integers, integers, integers)
    row = torch.ones(1, _SIZE)

    attention = hooks.xllm_attention(target, spec)
    [cache] = attention.allocate(1)
    attention.attend(0, row, row, row, cache, attention.plan(layout, None))


def _run_other_ops(hooks: CpuHooks, weight: Tensor) -> None:
    """In the order in which an engine makes them."""
    row = torch.ones(1, _SIZE)
    token = torch.zeros(1, dtype=torch.int32)

    hooks.xllm_rope(row)(row, row, token)
    table = hooks.xllm_embedding(weight)
    assert table is not None
    table(row)
    table.lookup(token)
    hooks.xllm_norm(NormSpec(width=_SIZE, eps=0.0), row[0])(row, None)
    hooks.xllm_gated_activation("silu")(row)
    hooks.xllm_sampler(_SIZE)(row, _sample_batch())
    hooks.xllm_graphs()


def _run_quantized_copy(hooks: CpuHooks, target: Target, weight: Tensor) -> None:
    row = torch.ones(1, _SIZE)
    spec = LinearSpec(inputs=_SIZE, outputs=_SIZE)
    table = hooks.xllm_embedding(_quantized(hooks, target, weight, "int8"))
    layer = hooks.xllm_linear(target, spec, _quantized(hooks, target, weight, "int4"), None)
    assert table is not None
    assert layer is not None

    table.lookup(torch.zeros(1, dtype=torch.int32))
    hooks.xllm_op(target, ScaleColumnsSpec(), {"factors": row[0]})(row)
    layer(row)
    table(row)


def _quantized(hooks: CpuHooks, target: Target, weight: Tensor, kind: Code) -> Quantized:
    quantizer = hooks.xllm_op(target, QuantizerSpec(kind=kind), {})
    ones = torch.ones(_SIZE)
    quantizer.column_squares(weight)
    with np.errstate(invalid="ignore"):  # it casts results that a dry run leaves unwritten
        quantized: Quantized = quantizer(weight, ones, ones)
    return quantized


def _sample_batch() -> SampleBatch:
    integers = np.zeros(1, np.int32)
    floats = np.zeros(1, np.float32)
    return SampleBatch(
        forced=integers,
        temperature=floats,
        top_k=integers,
        top_p=floats,
        min_p=floats,
        key=integers,
        logprobs=integers,
        edit_starts=integers,
        edit_tokens=integers,
        edit_scales=floats,
        edit_shifts=floats,
        mask_rows=integers,
        masks=integers,
    )


def _listen_to_the_engine(has_loaded: threading.Event) -> None:
    """Its end of the pipe closes however its process ends."""
    while os.read(sys.stdin.fileno(), 1):
        has_loaded.set()
    os._exit(0)


def main() -> None:
    dtype, number = sys.argv[1:]
    has_loaded = threading.Event()
    threading.Thread(target=_listen_to_the_engine, args=[has_loaded], daemon=True).start()
    gc.disable()  # what numba makes stays, so collecting would only cost time
    torch.set_num_threads(1)
    rehearse(getattr(torch, dtype), int(number), has_loaded)


if __name__ == "__main__":
    main()
