"""A program that compiles the costly kernels of a usual model, by calling tiny ops in a dry run.

Attention is left out: the engine is compiling that while this program still imports torch.
"""

import os
import sys
import threading

import numpy as np
import torch
from torch import Tensor

from xllm.backend import Code, LinearSpec, Quantized, SampleBatch, Target
from xllm.backend.ops.quantize import QuantizerSpec
from xllm_cpu.hooks import CpuHooks
from xllm_cpu.launcher import DryLauncher

_SIZE = 128
"""Of every matrix's sides, and of the vocabulary."""


def rehearse(dtype: torch.dtype) -> None:
    """In the order in which an engine needs them: the model's, and then its quantized copy's."""
    hooks = CpuHooks(DryLauncher(threads=1))
    target = Target(
        index=0, device=torch.device("cpu"), dtype=dtype, activation_dtype=torch.float32
    )
    spec = LinearSpec(inputs=_SIZE, outputs=_SIZE)
    weight = torch.ones(_SIZE, _SIZE, dtype=dtype)
    row = torch.ones(1, _SIZE)
    token = torch.zeros(1, dtype=torch.int32)

    table = hooks.xllm_embedding(weight)
    assert table is not None
    table(row)
    table.lookup(token)
    hooks.xllm_sampler(_SIZE)(row, _sample_batch())

    draft_table = hooks.xllm_embedding(_quantized(hooks, target, weight, "int8"))
    draft_layer = hooks.xllm_linear(target, spec, _quantized(hooks, target, weight, "int4"), None)
    assert draft_table is not None
    assert draft_layer is not None
    draft_table(row)
    draft_layer(row)
    draft_table.lookup(token)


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


def _exit_with_the_engine() -> None:
    """Its end of the pipe closes however its process ends."""
    os.read(sys.stdin.fileno(), 1)
    os._exit(0)


if __name__ == "__main__":
    threading.Thread(target=_exit_with_the_engine, daemon=True).start()
    torch.set_num_threads(1)
    rehearse(getattr(torch, sys.argv[1]))
