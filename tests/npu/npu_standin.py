"""A stand-in for `torch_npu`, on the CPU.

It computes real results, and refuses what the vendor's documentation rules out.
"""

import sys
from contextlib import contextmanager
from itertools import pairwise

import torch
from attrs import evolve

import xllm_npu
from support.device_module import (
    DeviceModule,
    Graph,
    attend,
    demand,
    grouped_matmul,
    rms_norm,
    rotate,
    vendor_op,
)
from xllm.backend import Detection, ceil_div, hookimpl

API_VERSION = 1
HALF = (torch.float16, torch.bfloat16)
CAUSAL_MODE = 3
BAND_MODE = 4


class NPUGraph(Graph):
    auto_dispatch_capture = False
    updated = False

    def update(self, cpu_update_input):
        demand(self.auto_dispatch_capture, "a graph to update has auto_dispatch_capture")
        [changes] = cpu_update_input
        for launch in self.launches:
            if launch.function is npu_fused_infer_attention_score.__wrapped__:
                for name in changes.keys() & launch.kwargs.keys():
                    launch.kwargs[name] = list(changes[name])
        self.updated = True

    def replay(self):
        if self.auto_dispatch_capture:
            demand(self.updated, "every replay has its update, or it hangs")
        self.updated = False
        super().replay()


class Npu(DeviceModule):
    NPUGraph = NPUGraph

    @contextmanager
    def graph(
        self,
        npu_graph,
        pool=None,
        stream=None,
        auto_dispatch_capture=False,
        capture_error_mode="global",
    ):
        npu_graph.auto_dispatch_capture = auto_dispatch_capture
        with super().graph(npu_graph, pool, stream, capture_error_mode):
            yield


npu = Npu()


def _check_contiguous(*tensors):
    demand(all(tensor.is_contiguous() for tensor in tensors), "the inputs are contiguous")


@vendor_op
def npu_fused_infer_attention_score(
    query,
    key,
    value,
    *,
    atten_mask=None,
    actual_seq_lengths=None,
    actual_seq_lengths_kv=None,
    block_table=None,
    num_heads=1,
    scale=1.0,
    pre_tokens=2147483647,
    next_tokens=2147483647,
    input_layout="BSH",
    num_key_value_heads=0,
    sparse_mode=0,
    block_size=0,
):
    rows, heads, head_size = query.shape
    kv_heads = num_key_value_heads
    ends = actual_seq_lengths
    lengths = actual_seq_lengths_kv
    fixed_mask = torch.ones(2048, 2048, dtype=torch.int8).triu(1)

    _check_contiguous(query, key, value, block_table)
    demand(query.dtype in HALF, "the inputs have 16 bits")
    demand(query.dtype == key.dtype == value.dtype, "the types match")
    demand(input_layout == "TND" and heads == num_heads, "queries are [T, N, D]")
    demand(heads <= 64 * kv_heads, "at most 64 heads share a KV head")
    demand(head_size % 16 == 0 and head_size <= 512, "heads are multiples of 16 up to 512")
    demand(block_size in (128, 256, 384, 512), "pages are multiples of 128 up to 512")
    demand(key.shape[1:] == (block_size, kv_heads * head_size), "the cache is [pages, page, N * D]")
    demand(isinstance(ends, list) and isinstance(lengths, list), "lengths are lists on the host")
    demand(ends[-1] == rows, "every row is in a sequence")
    demand(len(ends) == len(lengths) == len(block_table), "every sequence has a length and pages")
    demand(block_table.dtype == torch.int32, "the page table is int32")
    demand(torch.equal(atten_mask, fixed_mask), "the mask is the fixed one")
    is_band = sparse_mode == BAND_MODE and next_tokens == 0
    demand(sparse_mode == CAUSAL_MODE or is_band, "the mode is causal")

    out = torch.empty_like(query)
    window_left = pre_tokens if is_band else -1
    for (start, end), length, pages in zip(pairwise([0, *ends]), lengths, block_table, strict=True):
        demand(0 < end - start <= length, "a sequence's queries are among its keys")
        demand(length <= len(pages) * block_size, "a length fits the page table")
        used_pages = pages[: ceil_div(length, block_size)]
        keys = key[used_pages].view(-1, kv_heads, head_size)[:length]
        values = value[used_pages].view(-1, kv_heads, head_size)[:length]
        out[start:end] = attend(query[start:end], keys, values, scale, window_left)
    return out, torch.empty(0)


@vendor_op
def npu_scatter_pa_kv_cache(
    key, value, key_cache, value_cache, slot_mapping, *, cache_mode="PA_NZ"
):
    _check_contiguous(key, value, key_cache, value_cache)
    demand(key_cache.shape[2:] == key.shape[1:], "the cache is [pages, page, N, D]")
    demand(cache_mode == "Norm", "such a cache is in Norm mode")
    demand(len(slot_mapping.unique()) == len(key), "each row has a slot of its own")
    demand(slot_mapping.min() >= 0, "no slot is negative")

    key_cache.flatten(0, 1)[slot_mapping] = key
    value_cache.flatten(0, 1)[slot_mapping] = value


@vendor_op
def npu_rms_norm(self, gamma, epsilon=1e-6):
    demand(self.dtype == gamma.dtype, "the types match")
    return rms_norm(self, gamma, epsilon), torch.empty(len(self), 1)


@vendor_op
def npu_add_rms_norm(x1, x2, gamma, epsilon=1e-6):
    demand(x1.dtype == x2.dtype == gamma.dtype, "the types match")
    total = x1 + x2
    return rms_norm(total, gamma, epsilon), torch.empty(len(x1), 1), total


@vendor_op
def npu_rotary_mul(self, r1, r2, rotary_mode="half"):
    demand(self.ndim == 4, "the input is [B, S, N, D]")
    _, tokens, _, head_size = self.shape
    demand(r1.shape == r2.shape == (1, tokens, 1, head_size), "the angles are [1, S, 1, D]")
    demand(self.dtype == r1.dtype == r2.dtype, "the types match")
    demand(head_size < 896, "a head is smaller than 896")
    demand(rotary_mode == "half", "the halves are rotated")
    return rotate(self, r1, r2)


@vendor_op
def npu_swiglu(self, dim=-1):
    gate, up = self.float().chunk(2, dim)
    return (torch.nn.functional.silu(gate) * up).to(self.dtype)


@vendor_op
def npu_grouped_matmul(
    x, weight, *, group_list=None, split_item=0, group_type=None, group_list_type=0, act_type=0
):
    [rows] = x
    [weights] = weight
    demand(split_item == 2 and group_type == 0, "one tensor is grouped by rows")
    demand(act_type == 0, "there is no activation")
    demand(group_list.dtype == torch.int64, "the groups are int64")
    demand(len(group_list) == len(weights) <= 1024, "each of at most 1,024 experts has a group")
    demand(rows.shape[1] == weights.shape[1], "weights are [E, K, N]")
    demand(rows.dtype == weights.dtype, "the types match")

    counts = group_list
    if group_list_type != 1:  # a running sum
        counts = group_list.diff(prepend=group_list.new_zeros(1))
    return [grouped_matmul(rows, weights, counts)]


@hookimpl
def xllm_detect():
    capabilities = evolve(xllm_npu.CAPABILITIES, torch_device="cpu")
    return Detection(priority=-5, devices=("stand-in",), capabilities=capabilities)


@hookimpl
def xllm_activate(index):
    sys.modules["torch_npu"] = sys.modules[__name__]
    try:
        return xllm_npu.xllm_activate(index)
    finally:
        del sys.modules["torch_npu"]  # or other libraries would look for the hardware
