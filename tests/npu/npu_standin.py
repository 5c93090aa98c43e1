"""A stand-in for `torch_npu`, on the CPU.

It computes real results, and refuses what the vendor's documentation rules out.
"""

import math
import sys
from contextlib import contextmanager
from itertools import pairwise

import torch
from attrs import evolve

import xllm_npu
from support.device_module import (
    DeviceModule,
    Graph,
    demand,
    vendor_op,
)
from support.vendor_math import (
    attend,
    grouped_matmul,
    rms_norm,
    rotate,
    sort_by_expert,
    top_experts,
    top_p_filter,
    widen,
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
        demand(not self.in_flight, "a graph to update is not running")
        [changes] = cpu_update_input
        for launch in self.launches:
            if launch.function is npu_fused_infer_attention_score_v2.__wrapped__:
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
    free_streams = math.inf

    @contextmanager
    def graph(
        self,
        npu_graph,
        pool=None,
        stream=None,
        auto_dispatch_capture=False,
        capture_error_mode="global",
    ):
        if self.free_streams < 1:
            raise RuntimeError("error code is 207008. Stream resources are insufficient.")
        self.free_streams -= 1
        npu_graph.auto_dispatch_capture = auto_dispatch_capture
        with super().graph(npu_graph, pool, stream, capture_error_mode):
            yield


npu = Npu()


def _check_contiguous(*tensors):
    demand(all(tensor.is_contiguous() for tensor in tensors), "the inputs are contiguous")


@vendor_op
def npu_fused_infer_attention_score_v2(
    query,
    key,
    value,
    *,
    query_rope=None,
    key_rope=None,
    atten_mask=None,
    actual_seq_qlen=None,
    actual_seq_kvlen=None,
    block_table=None,
    learnable_sink=None,
    num_query_heads=1,
    num_key_value_heads=0,
    softmax_scale=1.0,
    pre_tokens=2147483647,
    next_tokens=2147483647,
    input_layout="BSH",
    sparse_mode=0,
    block_size=0,
):
    rows, heads, head_size = query.shape
    kv_heads = num_key_value_heads
    ends = actual_seq_qlen
    lengths = actual_seq_kvlen
    is_band = sparse_mode == BAND_MODE and next_tokens == 0

    _check_contiguous(query, key, value, block_table)
    demand(query.dtype in HALF, "the inputs have 16 bits")
    demand(query.dtype == key.dtype == value.dtype, "the types match")
    demand(input_layout == "TND" and heads == num_query_heads, "queries are [T, N, D]")
    demand(head_size % 16 == 0 and head_size <= 512, "heads are multiples of 16 up to 512")
    demand(block_size in (128, 256, 384, 512), "pages are multiples of 128 up to 512")
    demand(key.shape[1:] == (block_size, kv_heads * head_size), "the cache is [pages, page, N * D]")
    demand(key.shape == value.shape, "keys and values have one shape")
    demand(isinstance(ends, list) and isinstance(lengths, list), "lengths are lists on the host")
    demand(ends[-1] == rows, "every row is in a sequence")
    demand(len(ends) == len(lengths) == len(block_table), "every sequence has a length and pages")
    demand(block_table.dtype == torch.int32, "the page table is int32")
    if sparse_mode:
        fixed_mask = torch.ones(2048, 2048, dtype=torch.int8).triu(1)
        demand(torch.equal(atten_mask, fixed_mask), "the mask is the fixed one")
    if learnable_sink is not None:
        demand(learnable_sink.dtype == query.dtype == torch.bfloat16, "sinks are bfloat16")
        demand(learnable_sink.shape == (heads,) and head_size <= 128, "sinks are for small heads")

    if query_rope is None:
        demand(heads <= 64 * kv_heads, "at most 64 heads share a KV head")
        demand(len(ends) <= 4096, "there are at most 4,096 sequences")
        demand(sparse_mode == CAUSAL_MODE or is_band, "the mode is causal")
    else:
        _check_latent(query, query_rope, key, key_rope, ends, sparse_mode, atten_mask)
        query = torch.cat([query, query_rope], dim=-1)
        key = torch.cat([key, key_rope], dim=-1)

    out = query.new_empty(rows, heads, head_size)
    window_left = pre_tokens if is_band else -1
    for (start, end), length, pages in zip(pairwise([0, *ends]), lengths, block_table, strict=True):
        demand(0 < end - start <= length, "a sequence's queries are among its keys")
        demand(length <= len(pages) * block_size, "a length fits the page table")
        used_pages = pages[: ceil_div(length, block_size)]
        keys = key[used_pages].view(-1, kv_heads, query.shape[2])[:length]
        values = value[used_pages].view(-1, kv_heads, head_size)[:length]
        out[start:end] = attend(
            query[start:end], keys, values, softmax_scale, window_left, learnable_sink
        )
    return out, torch.empty(0)


def _check_latent(query, query_rope, key, key_rope, ends, sparse_mode, mask):
    rows, heads, head_size = query.shape
    longest_query = max(end - start for start, end in pairwise([0, *ends]))

    _check_contiguous(query_rope, key_rope)
    demand(query_rope.dtype == key_rope.dtype == query.dtype, "the types match")
    demand(head_size == 512 and key.shape[1:] == (128, 512), "there is one latent head of 512")
    demand(query_rope.shape == (rows, heads, 64), "a query's rotary part has 64 channels")
    demand(key_rope.shape == (len(key), 128, 64), "a key's rotary part has 64 channels")
    demand(heads in (1, 2, 4, 8, 16, 32, 64, 128), "the heads are a power of two")
    demand(longest_query <= 16, "a sequence has at most 16 queries")
    if longest_query == 1:
        demand(sparse_mode == 0 and mask is None, "decoding has no mask")
    else:
        demand(sparse_mode == CAUSAL_MODE, "the mode is causal")


@vendor_op
def npu_scatter_pa_kv_cache(
    key, value, key_cache, value_cache, slot_mapping, *, cache_mode="PA_NZ"
):
    _check_contiguous(key, value, key_cache, value_cache)
    demand(key_cache.shape[2:] == key.shape[1:], "the cache is [pages, page, N, D]")
    demand(value_cache.shape[2:] == value.shape[1:], "so is that of the values")
    demand(key.shape[:2] == value.shape[:2], "only the size of their heads may differ")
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
    x,
    weight,
    *,
    antiquant_scale=None,
    antiquant_offset=None,
    group_list=None,
    split_item=0,
    group_type=None,
    group_list_type=0,
    act_type=0,
):
    [rows] = x
    [weights] = weight
    _check_contiguous(rows, weights)
    if antiquant_scale:
        weights = _widened_experts(weights, *antiquant_scale, *antiquant_offset, rows.dtype)

    demand(split_item == 2 and group_type == 0, "one tensor is grouped by rows")
    demand(act_type == 0, "there is no activation")
    demand(group_list.dtype == torch.int64, "the groups are int64")
    demand(len(group_list) == len(weights) <= 1024, "each of at most 1,024 experts has a group")
    demand(group_list_type == 0, "the groups are a running sum, as one group has to be")
    demand(rows.shape[1] == weights.shape[1], "weights are [E, K, N]")
    demand(max(weights.shape[1:]) < 65536, "K and N are below 65,536")
    demand(rows.dtype == weights.dtype, "the types match")

    counts = group_list.diff(prepend=group_list.new_zeros(1))
    return [grouped_matmul(rows, weights, counts)]


def _widened_experts(weights, scales, offsets, dtype):
    _check_contiguous(scales, offsets)
    demand(scales.dtype == offsets.dtype == dtype, "scales and offsets have the rows' type")
    demand(scales.shape == offsets.shape, "scales and offsets have one shape")
    demand(weights.dtype in (torch.int8, torch.int32), "codes are int8 or packed int4")
    if scales.ndim == 2:
        scales, offsets = scales[:, None], offsets[:, None]
    else:
        demand(weights.dtype == torch.int32, "only int4 has groups")
        demand(weights.shape[1] % scales.shape[1] == 0, "the groups are whole")

    codes = _unpacked(weights) if weights.dtype == torch.int32 else weights
    return widen(codes.mT, scales.mT, offsets.mT, codes.shape[1] // scales.shape[1]).mT


NIBBLE_SHIFTS = torch.tensor([0, 16, 4, 20, 8, 24, 12, 28], dtype=torch.int32)
"""Made up: the real order is not published, so the backend must not depend on it."""


def _unpacked(words):
    return ((words[..., None] << (28 - NIBBLE_SHIFTS)) >> 28).flatten(-2)


@vendor_op
def npu_convert_weight_to_int4pack(weight, inner_k_tiles=0):
    _check_contiguous(weight)
    demand(weight.dtype == torch.int32 and weight.ndim == 2, "codes are a matrix of int32")
    demand(weight.shape[1] % 8 == 0, "a row fills whole words")
    demand(weight.min() >= -8 and weight.max() <= 7, "codes are from -8 to 7")

    nibbles = weight.unflatten(1, (-1, 8)) & 15
    return (nibbles << NIBBLE_SHIFTS).sum(-1, dtype=torch.int32)


@vendor_op
def npu_weight_quant_batchmatmul(
    x,
    weight,
    antiquant_scale,
    antiquant_offset=None,
    quant_scale=None,
    quant_offset=None,
    bias=None,
    antiquant_group_size=0,
):
    codes, scales, offsets = weight.T, antiquant_scale.T, antiquant_offset.T
    _check_contiguous(x, codes, scales, offsets)  # so all three are transposed alike
    demand(codes.dtype in (torch.int8, torch.int32), "codes are int8 or packed int4")
    codes = _unpacked(codes) if codes.dtype == torch.int32 else codes
    outputs, inputs = codes.shape
    group = antiquant_group_size or inputs

    demand(x.dtype in HALF and x.shape[1:] == (inputs,), "x is [M, K] in 16 bits")
    demand(max(inputs, outputs) <= 65535, "K and N are at most 65,535")
    demand(scales.dtype == offsets.dtype == x.dtype, "scales and offsets have the type of x")
    demand(scales.shape == offsets.shape == (outputs, ceil_div(inputs, group)), "a group has one")
    demand(quant_scale is None and quant_offset is None, "the result is not quantized")
    if antiquant_group_size:
        demand(group % 32 == 0 and group < inputs, "a group is a multiple of 32, below K")
    if bias is not None:
        bias_dtype = torch.float32 if x.dtype == torch.bfloat16 else x.dtype
        demand(bias.dtype == bias_dtype, "the bias is float32 for bfloat16, and else float16")

    product = x.float() @ widen(codes, scales, offsets, group).float().T
    return (product if bias is None else product + bias).to(x.dtype)


@vendor_op
def npu_top_k_top_p(logits, p=None, k=None):
    demand(logits.ndim == 2 and k is None, "logits are [B, V], filtered by p alone")
    demand(p.dtype == logits.dtype and p.shape == logits.shape[:1], "each row has a p of its type")
    demand(p.min() >= 0 and p.max() <= 1, "p is from 0 to 1")
    return top_p_filter(logits, p)


@vendor_op
def npu_moe_gating_top_k(
    x,
    k,
    *,
    bias=None,
    k_group=1,
    group_count=1,
    group_select_mode=0,
    norm_type=0,
    routed_scaling_factor=1.0,
):
    _, experts = x.shape
    group_size = experts // group_count
    demand(bias.dtype == x.dtype and bias.shape == (experts,), "each expert has a bias of x's type")
    demand(experts % group_count == 0 and group_size > 2, "equal groups have over two experts")
    demand(ceil_div(group_size, 32) * 32 * group_count <= 2048, "at most 2,048 experts, aligned")
    demand(1 <= k_group <= group_count and k <= k_group * group_size, "the groups hold k experts")
    demand(group_select_mode in (0, 1) and norm_type in (0, 1), "the modes are known")

    scores = x.float().sigmoid() if norm_type else x.float().softmax(-1)
    weights, chosen = top_experts(scores, bias, k, group_count, k_group, group_select_mode + 1)
    if norm_type:
        weights = weights / weights.sum(-1, keepdim=True)
    return (weights * routed_scaling_factor).to(x.dtype), chosen, scores


@vendor_op
def npu_moe_init_routing_v2(
    x,
    expert_idx,
    *,
    active_num=-1,
    expert_num=-1,
    expert_tokens_num_type=0,
    expert_tokens_num_flag=False,
    active_expert_range=[],  # noqa: B006, as published
):
    first, end = active_expert_range
    demand(expert_idx.dtype == torch.int32 and len(expert_idx) == len(x), "experts are int32")
    demand(active_num == expert_idx.numel(), "no row is dropped")
    demand(0 <= first < end <= expert_num <= 10240, "the range is among the experts")
    demand(expert_tokens_num_type == 1 and expert_tokens_num_flag, "it returns counts")

    sources, indices, counts = sort_by_expert(expert_idx, expert_num)
    before = int(counts[:first].sum())
    active = int(counts[first:end].sum())
    rows = x.new_full((active_num, x.shape[1]), torch.nan)
    rows[:active] = x[sources[before : before + active]]
    is_active = (indices >= before) & (indices < before + active)
    indices = torch.where(is_active, indices - before, -1)
    return rows, indices, counts[first:end].long(), torch.empty(active_num)


@vendor_op
def npu_moe_token_unpermute(permuted_tokens, sorted_indices, probs=None):
    demand(permuted_tokens.dtype == probs.dtype, "the types match")
    demand(sorted_indices.shape == (probs.numel(),), "each weight has an index")
    demand(len(permuted_tokens) == probs.numel(), "each weight has a row")
    demand(sorted_indices.min() >= 0, "no index is negative")

    terms = permuted_tokens[sorted_indices].unflatten(0, probs.shape).float()
    return (terms * probs[..., None]).sum(1).to(probs.dtype)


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
