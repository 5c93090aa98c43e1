"""A stand-in for `torch_mlu` and `torch_mlu_ops`, on the CPU.

It computes real results, and refuses what the vendor rules out.
"""

import sys
from itertools import pairwise

import torch
from attrs import evolve

import xllm_mlu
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


class Mlu(DeviceModule):
    MLUGraph = Graph
    has_bfloat16 = True

    def is_bf16_supported(self):
        return self.has_bfloat16


mlu = Mlu()


def _check_indices(*tensors):
    for tensor in tensors:
        demand(tensor.dtype == torch.int32, "indices are int32")
        demand(tensor.is_contiguous(), "indices are contiguous")


def _context(cache, pages, length):
    """A sequence's keys or values, as `[length, heads, head_size]`."""
    page_size = cache.shape[2]
    demand(0 < length <= len(pages) * page_size, "a length fits the page table")
    used_pages = pages[: ceil_div(length, page_size)]
    return cache[used_pages].transpose(1, 2).flatten(0, 1)[:length]


@vendor_op
def reshape_paged_cache(k, v, k_cache, v_cache, slots, /):
    _, heads, page_size, head_size = k_cache.shape
    _check_indices(slots)
    demand(k.shape == v.shape == (len(slots), heads, head_size), "the cache is [pages, N, page, D]")
    demand(k.dtype == k_cache.dtype, "the types match")

    k_cache[slots // page_size, :, slots % page_size] = k
    v_cache[slots // page_size, :, slots % page_size] = v


@vendor_op
def flash_attention(
    q,
    k,
    v,
    out,
    query_starts,
    key_starts,
    alibi,
    bias,
    most_queries,
    most_keys,
    scale,
    causal,
    left,
    right,
    compute,
    lse,
    table,
    /,
):
    _check_indices(query_starts, key_starts, table)
    demand(k.shape[2] == 16, "paged prefill has pages of 16")
    demand(causal is True and right == -1, "it is causal")
    demand(alibi is None and bias is None, "the scores are plain")
    demand(compute == torch.float32 and lse is False, "it computes only the output, in float32")
    demand(query_starts.diff().max() <= most_queries, "the maximum of the queries holds")
    demand(key_starts.diff().max() <= most_keys, "the maximum of the keys holds")

    sequences = zip(pairwise(query_starts.tolist()), key_starts.diff().tolist(), table, strict=True)
    for (start, end), length, pages in sequences:
        keys = _context(k, pages, length)
        values = _context(v, pages, length)
        out[start:end] = attend(q[start:end], keys, values, scale, left)


@vendor_op
def single_query_cached_kv_attn(
    q, k, v, out, table, lengths, k_scale, v_scale, alibi, most_keys, left, right, scale, /
):
    _check_indices(table, lengths)
    demand(q.ndim == 4, "queries are [B, S, N, D]")
    demand(q.shape[1] * q.shape[2] <= 128 * k.shape[1], "few queries share a KV head")
    demand(k.shape[2] in (1, 2, 4, 8, 16, 32, 64), "a page is a power of two up to 64")
    demand((k_scale, v_scale, alibi, right) == (None, None, None, -1), "it is plain causal")
    demand(lengths.max() <= most_keys, "the maximum holds, also when a graph has frozen it")

    for index, (length, pages) in enumerate(zip(lengths.tolist(), table, strict=True)):
        keys = _context(k, pages, length)
        values = _context(v, pages, length)
        out[index] = attend(q[index], keys, values, scale, left)


@vendor_op
def fused_rms_norm(x, residual, gamma, beta, bias, eps, store_sum, /):
    demand(x.dtype == gamma.dtype, "the types match")
    demand(beta is None and bias is None, "there is no bias")

    total = x if residual is None else x + residual
    normed = rms_norm(total, gamma, eps)
    return (normed, total) if store_sum else normed


@vendor_op
def apply_rotary(x, sin, cos, positions, starts, interleaved, discrete, dynamic, most_tokens, /):
    _check_indices(positions)
    demand(x.dtype == sin.dtype == cos.dtype, "the types match")
    demand(x.shape[3] == cos.shape[1] <= 256, "the tables are [positions, D]")
    demand(starts is None and discrete is True, "each token has its position")
    demand(interleaved is False and dynamic is False, "the rotation is the plain one")
    demand(positions.shape == x.shape[:2] and x.shape[1] <= most_tokens, "x is [B, S, N, D]")

    x.copy_(rotate(x, cos[positions][:, :, None], sin[positions][:, :, None]))


@vendor_op
def active(x, mode, gated, /):
    demand(mode in ("silu", "gelu") and gated, "the activation is one that it has")
    demand(x.is_contiguous(), "the input is contiguous")

    gate, up = x.float().chunk(2, dim=-1)
    return (getattr(torch.nn.functional, mode)(gate) * up).to(x.dtype)


@vendor_op
def group_gemm(a, b, counts, expand, c, alpha, beta, most_rows, /):
    _check_indices(counts)
    demand(a.shape[1] == b.shape[2], "weights are [E, N, K]")
    demand(a.dtype == b.dtype, "the types match")
    demand(a.is_contiguous(), "the input is contiguous")
    demand((expand, c, alpha, beta) == (None,) * 4, "it is a plain product")
    demand(counts.max() <= most_rows, "the maximum holds")

    return grouped_matmul(a, b.transpose(1, 2), counts)


@hookimpl
def xllm_detect():
    capabilities = evolve(xllm_mlu.CAPABILITIES, torch_device="cpu")
    return Detection(priority=-5, devices=("stand-in",), capabilities=capabilities)


@hookimpl
def xllm_activate(index):
    sys.modules["torch_mlu"] = sys.modules["torch_mlu_ops"] = sys.modules[__name__]
    try:
        return xllm_mlu.xllm_activate(index)
    finally:
        del sys.modules["torch_mlu"]  # or other libraries would look for the hardware
