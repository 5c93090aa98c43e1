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
    demand(k.shape == (len(slots), heads, head_size), "the cache is [pages, N, page, D]")
    demand(k[0].is_contiguous() and k_cache.is_contiguous(), "rows and caches are contiguous")
    demand((v is None) == (v_cache is None), "values come with their cache")
    demand(k.dtype == k_cache.dtype, "the types match")

    k_cache[slots // page_size, :, slots % page_size] = k
    if v is not None:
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
    q,
    k,
    v,
    out,
    table,
    lengths,
    k_scale,
    v_scale,
    alibi,
    most_keys,
    left,
    right,
    scale,
    /,
    *,
    head_size_v=-1,
):
    _check_indices(table, lengths)
    demand(q.ndim == 4, "queries are [B, S, N, D]")
    demand(q.shape[1] * q.shape[2] <= 128 * k.shape[1], "few queries share a KV head")
    demand(k.shape[2] in (1, 2, 4, 8, 16, 32, 64), "a page is a power of two up to 64")
    demand((k_scale, v_scale, alibi, right) == (None, None, None, -1), "it is plain causal")
    demand(lengths.max() <= most_keys, "the maximum holds, also when a graph has frozen it")
    demand(len(q) == len(table) == len(lengths), "every sequence has a length and pages")
    demand((v is None) == (head_size_v > 0), "without their cache, values have a size")
    if v is None:
        demand((k.shape[1], k.shape[3], head_size_v) == (1, 576, 512), "the sizes are DeepSeek's")
        v = k[..., :head_size_v]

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


@vendor_op
def weight_only_quant_matmul(a, b, scale, zero, bias, c, activation, bits, /):
    outputs = len(b)
    inputs = a.shape[1]
    demand(a.dtype in (torch.float16, torch.bfloat16), "the input has 16 bits")
    demand(all(x.is_contiguous() for x in (a, b, scale)), "the inputs are contiguous")
    demand(b.dtype == torch.int8 and bits in (4, 8), "codes are signed, in bytes")
    demand(b.shape[1] * 8 == inputs * bits, "weights are [N, K], or [N, K / 2]")
    demand(zero is None and activation == "none", "there is no zero point and no activation")
    demand(all(x is None or x.dtype == a.dtype for x in (bias, c)), "the types match")
    demand(c is None or c.shape == (len(a), outputs), "c is [M, N]")
    if scale.ndim == 1:
        demand(scale.dtype == torch.float32, "a scale for each output is float32")
        scale = scale[:, None]
    else:
        demand(scale.dtype == a.dtype, "scales of groups have the input's type")
        demand(inputs / scale.shape[1] in (64, 128, 256, 512), "whole groups have 64 to 512")

    codes = b if bits == 8 else torch.stack([(b << 4) >> 4, b >> 4], dim=-1).flatten(1)
    weight = widen(codes, scale, torch.zeros_like(scale), inputs // scale.shape[1])
    terms = [a.float() @ weight.float().T, bias, c]
    return sum(term for term in terms if term is not None).to(a.dtype)


@vendor_op
def apply_topkp_v2(logits, tokens, temperatures, min_p, top_k, top_p, /):
    rows, vocab_size = logits.shape
    _check_indices(tokens, top_k)
    demand(logits.dtype == torch.float32 and logits.is_contiguous(), "logits are plain float32")
    demand(torch.equal(tokens, torch.arange(vocab_size)), "every token is listed")
    demand(temperatures.shape == top_k.shape == top_p.shape == (rows,), "each row has its options")
    demand(min_p is None and (top_k == vocab_size).all(), "it filters by p alone")

    filtered = top_p_filter(logits / temperatures[:, None], top_p)
    ordered, order = filtered.sort(descending=True)
    return filtered, ordered, order.int(), filtered.isfinite().sum(-1).int()


def _route(scores, bias, chosen, normalize, groups, chosen_groups, judges, scale):
    demand(0 < chosen <= scores.shape[1], "there are enough experts")
    if groups > 1:
        demand(scores.shape[1] % groups == 0, "the groups are equal")
        demand(0 < chosen_groups <= groups, "there are enough groups")

    weights, experts = top_experts(scores, bias, chosen, groups, chosen_groups, judges)
    if normalize:
        weights = weights / weights.sum(-1, keepdim=True)
    return weights * scale, experts


@vendor_op
def moe_softmax_topk(x, chosen, normalize, groups, chosen_groups, mask, normed_by, scale, /):
    demand(x.is_contiguous(), "the input is contiguous")
    demand(mask is None and normed_by == "topk_logit", "it normalizes the chosen scores")
    return _route(x.float().softmax(-1), 0, chosen, normalize, groups, chosen_groups, 1, scale)


@vendor_op
def moe_sigmoid_topk(x, chosen, normalize, groups, chosen_groups, /, *, route_scale, score_bias):
    demand(x.is_contiguous() and score_bias.is_contiguous(), "the inputs are contiguous")
    demand(groups > 1, "a bias comes with groups")
    scores = x.float().sigmoid()
    return _route(scores, score_bias, chosen, normalize, groups, chosen_groups, 2, route_scale)


@vendor_op
def moe_gen_idx(chosen, experts, /):
    _check_indices(chosen)
    sources, indices, counts = sort_by_expert(chosen, experts)
    starts = torch.nn.functional.pad(counts.cumsum(0), (1, 0)).int()
    return sources, indices, counts, starts


@vendor_op
def moe_expand_input(x, sources, starts, first, count, /):
    _check_indices(sources, starts)
    demand(x.is_contiguous(), "the input is contiguous")
    demand(0 <= first < first + count < len(starts), "the range is among the experts")

    own = sources[starts[first] : starts[first + count]]
    rows = x.new_full((len(sources), x.shape[1]), torch.nan)
    rows[: len(own)] = x[own]
    return rows


@vendor_op
def moe_combine_result(y, weights, indices, residual, starts, first, count, /):
    _check_indices(indices, starts)
    demand(y.is_contiguous() and residual is None, "the input is contiguous, and alone")
    demand(weights.dtype == torch.float32, "weights are float32")
    demand(weights.numel() == len(y) == len(indices), "each weight has a row and an index")

    is_own = (indices >= starts[first]) & (indices < starts[first + count])
    rows = torch.where(is_own[:, None], y[(indices - starts[first]) * is_own].float(), 0)
    return (rows.unflatten(0, weights.shape) * weights[..., None]).sum(1).to(y.dtype)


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
