"""The CUDA backend on CPU tensors, with Triton's interpreter and a stand-in for `torch.cuda`."""

from itertools import pairwise
from types import SimpleNamespace

import interpreter
import torch
from attrs import evolve
from triton.runtime.interpreter import GridExecutor

from support.device_module import DeviceModule, Graph, demand, vendor_op
from support.vendor_math import attend
from xllm.backend import Detection, hookimpl
from xllm_cuda import CAPABILITIES, Options
from xllm_cuda.hooks import CudaHooks

API_VERSION = 1


class Cuda(DeviceModule):
    """A small Hopper."""

    CUDAGraph = Graph

    def get_device_properties(self, index):
        return SimpleNamespace(major=9, minor=0, multi_processor_count=4)


def flash_attention(
    q, keys, values, query_starts, key_starts, most_queries, most_keys, *rest, **options
):
    """`aten._flash_attention_forward` without pages, within the limits of FlashAttention 2."""
    dropout, *_ = rest
    left, right = options["window_size_left"], options["window_size_right"]
    demand(q.dtype == keys.dtype == values.dtype and q.itemsize == 2, "all have one 16-bit type")
    demand(q.shape[2] % 8 == 0 and q.shape[2] <= 256, "a head is a multiple of 8, up to 256")
    demand(q.stride(2) == keys.stride(2) == values.stride(2) == 1, "heads are contiguous")
    demand(query_starts.dtype == key_starts.dtype == torch.int32, "starts are int32")
    demand(query_starts.diff().max() <= most_queries, "no sequence has more queries")
    demand(key_starts.diff().max() <= most_keys, "no sequence has more keys")
    assert not dropout
    assert right == 0

    spans = zip(pairwise(query_starts.tolist()), pairwise(key_starts.tolist()), strict=True)
    parts = [
        attend(q[slice(*rows)], keys[slice(*seen)], values[slice(*seen)], options["scale"], left)
        for rows, seen in spans
    ]
    return torch.cat(parts), *(torch.empty(0) for _ in range(4))


def with_cudas_checks(op):
    """Torch's kernel for the CPU, after the meta function, which has the rules for CUDA."""

    def on_meta(value):
        if not isinstance(value, torch.Tensor):
            return value
        return torch.empty_strided(value.shape, value.stride(), dtype=value.dtype, device="meta")

    def checked(*args, **kwargs):
        op(*map(on_meta, args), **{name: on_meta(value) for name, value in kwargs.items()})
        return op(*args, **kwargs)

    return vendor_op(checked)


interpreter.install()
GridExecutor.__call__ = vendor_op(GridExecutor.__call__)
torch._scaled_mm = with_cudas_checks(torch._scaled_mm)
torch._grouped_mm = with_cudas_checks(torch._grouped_mm)
_library = torch.library.Library("aten", "IMPL")
_library.impl("_flash_attention_forward", flash_attention, "CPU")


@hookimpl
def xllm_detect():
    capabilities = evolve(CAPABILITIES, torch_device="cpu")
    return Detection(
        priority=-5, devices=("interpreter",), capabilities=capabilities, options=Options
    )


@hookimpl
def xllm_activate(index, options):
    return CudaHooks(Cuda(), index, options)
