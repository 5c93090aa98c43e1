"""`torch_mlu` and `torch_mlu_ops`, on the CPU. It computes real results, and refuses what the vendor rules out."""

import sys
from itertools import pairwise

import torch
from attrs import evolve

import xllm_mlu
from support.device_module import DeviceModule, Graph, attend, demand, rms_norm, rotate, vendor_op
from xllm.backend import Detection, hookimpl

API_VERSION = 1


class Mlu(DeviceModule):
    MLUGraph = Graph
    has_bfloat16 = True

    def is_bf16_supported(self):
        return self.has_bfloat16


mlu = Mlu()


def _indices(*tensors):
    demand(
        all(x.dtype == torch.int32 and x.is_contiguous() for x in tensors),
        "indices are contiguous int32",
    )


def _context(cache, pages, length):
    demand(0 < length <= len(pages) * cache.shape[2], "a length fits the page table")
    return cache[pages[: -(-length // cache.shape[2])]].transpose(1, 2).flatten(0, 1)[:length]


@vendor_op
def reshape_paged_cache(k, v, k_cache, v_cache, slots, /):
    _indices(slots)
    demand(
        k.shape == v.shape == (len(slots), k_cache.shape[1], k_cache.shape[3]),
        "the cache is [pages, N, page, D]",
    )
    demand(k.dtype == k_cache.dtype, "the types match")
    for cache, new in ((k_cache, k), (v_cache, v)):
        cache[slots // cache.shape[2], :, slots % cache.shape[2]] = new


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
    _indices(query_starts, key_starts, table)
    demand(k.shape[2] == 16, "paged prefill has pages of 16")
    demand(
        (alibi, bias, causal, right, compute, lse) == (None, None, True, -1, torch.float32, False),
        "it is plain causal",
    )
    demand(
        query_starts.diff().max() <= most_queries and key_starts.diff().max() <= most_keys,
        "the maxima hold",
    )
    for (start, end), length, pages in zip(
        pairwise(query_starts.tolist()), key_starts.diff().tolist(), table, strict=True
    ):
        out[start:end] = attend(
            q[start:end], _context(k, pages, length), _context(v, pages, length), scale, left
        )


@vendor_op
def single_query_cached_kv_attn(
    q, k, v, out, table, lengths, k_scale, v_scale, alibi, most_keys, left, right, scale, /
):
    _indices(table, lengths)
    demand(
        q.ndim == 4 and q.shape[1] * q.shape[2] <= 128 * k.shape[1],
        "queries are [B, S, N, D], few to a KV head",
    )
    demand(k.shape[2] in (1, 2, 4, 8, 16, 32, 64), "a page is a power of two up to 64")
    demand((k_scale, v_scale, alibi, right) == (None, None, None, -1), "it is plain causal")
    demand(lengths.max() <= most_keys, "the maximum holds, also when a graph has frozen it")
    for i, (length, pages) in enumerate(zip(lengths.tolist(), table, strict=True)):
        out[i] = attend(q[i], _context(k, pages, length), _context(v, pages, length), scale, left)


@vendor_op
def fused_rms_norm(x, residual, gamma, beta, bias, eps, store_sum, /):
    demand(x.dtype == gamma.dtype and beta is None and bias is None, "the types match")
    total = x if residual is None else x + residual
    return (rms_norm(total, gamma, eps), total) if store_sum else rms_norm(total, gamma, eps)


@vendor_op
def apply_rotary(x, sin, cos, positions, starts, interleaved, discrete, dynamic, most_tokens, /):
    _indices(positions)
    demand(
        x.dtype == sin.dtype == cos.dtype and x.shape[3] == cos.shape[1] <= 256,
        "the tables are [positions, D] like x",
    )
    demand(
        (starts, interleaved, discrete, dynamic) == (None, False, True, False),
        "each token has its position",
    )
    demand(positions.shape == x.shape[:2] and x.shape[1] <= most_tokens, "x is [B, S, N, D]")
    x.copy_(rotate(x, cos[positions][:, :, None], sin[positions][:, :, None]))


@vendor_op
def active(x, mode, gated, /):
    demand(
        mode in ("silu", "gelu") and gated and x.is_contiguous(),
        "the activation is one that it has",
    )
    gate, up = x.float().chunk(2, dim=-1)
    return (getattr(torch.nn.functional, mode)(gate) * up).to(x.dtype)


@vendor_op
def group_gemm(a, b, counts, expand, c, alpha, beta, most_rows, /):
    _indices(counts)
    demand(
        a.shape[1] == b.shape[2] and a.dtype == b.dtype and a.is_contiguous(),
        "weights are [E, N, K]",
    )
    demand(
        (expand, c, alpha, beta) == (None,) * 4 and counts.max() <= most_rows, "the maximum holds"
    )
    return torch.cat(
        [rows.float() @ w.float().T for rows, w in zip(a.split(counts.tolist()), b, strict=True)]
    ).to(a.dtype)


@hookimpl
def xllm_detect():
    return Detection(
        priority=-5,
        devices=("stand-in",),
        capabilities=evolve(xllm_mlu.CAPABILITIES, torch_device="cpu"),
    )


@hookimpl
def xllm_activate(index):
    sys.modules["torch_mlu"] = sys.modules["torch_mlu_ops"] = sys.modules[__name__]
    try:
        return xllm_mlu.xllm_activate(index)
    finally:
        del sys.modules["torch_mlu"]  # or other libraries would look for the hardware
