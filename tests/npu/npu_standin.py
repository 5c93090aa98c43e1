"""`torch_npu`, on the CPU. It computes real results, and refuses what the vendor's documentation rules out."""

import sys
from contextlib import contextmanager
from itertools import pairwise

import torch
from attrs import evolve

import xllm_npu
from support.device_module import DeviceModule, Graph, attend, demand, rms_norm, rotate, vendor_op
from xllm.backend import Detection, hookimpl

API_VERSION = 1
HALF = (torch.float16, torch.bfloat16)


class NPUGraph(Graph):
    auto_dispatch_capture = updated = False

    def update(self, cpu_update_input):
        demand(
            self.auto_dispatch_capture, "a graph to update was captured with auto_dispatch_capture"
        )
        [changes] = cpu_update_input
        for launch in self.launches:
            if launch.function is npu_fused_infer_attention_score.__wrapped__:
                launch.kwargs |= {
                    name: list(value) for name, value in changes.items() if name in launch.kwargs
                }
        self.updated = True

    def replay(self):
        demand(
            self.updated or not self.auto_dispatch_capture,
            "every replay has its update, or it hangs",
        )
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
    size, ends, lengths = query.shape[2], actual_seq_lengths, actual_seq_lengths_kv
    demand(
        query.dtype in HALF and query.dtype == key.dtype == value.dtype,
        "the inputs are of one 16-bit type",
    )
    demand(
        all(x.is_contiguous() for x in (query, key, value, block_table)),
        "the inputs are contiguous",
    )
    demand(
        input_layout == "TND" and query.shape[1] == num_heads <= 64 * num_key_value_heads,
        "queries are [T, N, D]",
    )
    demand(
        size % 16 == 0 and size <= 512 and block_size in (128, 256, 384, 512),
        "heads and pages have such sizes",
    )
    demand(
        key.shape[1:] == (block_size, num_key_value_heads * size),
        "the cache is [pages, page, N * D]",
    )
    demand(isinstance(ends, list) and isinstance(lengths, list), "lengths are lists on the host")
    demand(
        ends[-1] == len(query) and len(ends) == len(lengths) == len(block_table),
        "every row is in a sequence",
    )
    demand(block_table.dtype == torch.int32, "the page table is int32")
    demand(
        torch.equal(atten_mask, torch.ones(2048, 2048, dtype=torch.int8).triu(1)),
        "the mask is the fixed one",
    )
    demand(sparse_mode == 3 or (sparse_mode == 4 and next_tokens == 0), "the mode is causal")
    out = torch.empty_like(query)
    for (start, end), length, pages in zip(pairwise([0, *ends]), lengths, block_table, strict=True):
        demand(
            0 < end - start <= length <= len(pages) * block_size,
            "lengths fit each other and the table",
        )
        keys, values = (
            x[pages[: -(-length // block_size)]].view(-1, num_key_value_heads, size)[:length]
            for x in (key, value)
        )
        out[start:end] = attend(
            query[start:end], keys, values, scale, pre_tokens if sparse_mode == 4 else -1
        )
    return out, torch.empty(0)


@vendor_op
def npu_scatter_pa_kv_cache(
    key, value, key_cache, value_cache, slot_mapping, *, cache_mode="PA_NZ"
):
    demand(
        cache_mode == "Norm" and key_cache.shape[2:] == key.shape[1:],
        "a [pages, page, N, D] cache is in Norm mode",
    )
    demand(
        all(x.is_contiguous() for x in (key, value, key_cache, value_cache)),
        "the inputs are contiguous",
    )
    demand(
        len(slot_mapping.unique()) == len(key) and slot_mapping.min() >= 0,
        "each row has a slot of its own",
    )
    key_cache.flatten(0, 1)[slot_mapping], value_cache.flatten(0, 1)[slot_mapping] = key, value


@vendor_op
def npu_rms_norm(self, gamma, epsilon=1e-6):
    demand(self.dtype == gamma.dtype, "the types match")
    return rms_norm(self, gamma, epsilon), torch.empty(len(self), 1)


@vendor_op
def npu_add_rms_norm(x1, x2, gamma, epsilon=1e-6):
    demand(x1.dtype == x2.dtype == gamma.dtype, "the types match")
    return rms_norm(x1 + x2, gamma, epsilon), torch.empty(len(x1), 1), x1 + x2


@vendor_op
def npu_rotary_mul(self, r1, r2, rotary_mode="half"):
    demand(
        self.ndim == 4 and r1.shape == r2.shape == (1, self.shape[1], 1, self.shape[3]),
        "the inputs are [B, S, N, D]",
    )
    demand(
        self.dtype == r1.dtype == r2.dtype and self.shape[3] < 896 and rotary_mode == "half",
        "types and size fit",
    )
    return rotate(self, r1, r2)


@vendor_op
def npu_swiglu(self, dim=-1):
    gate, up = self.float().chunk(2, dim)
    return (torch.nn.functional.silu(gate) * up).to(self.dtype)


@vendor_op
def npu_grouped_matmul(
    x, weight, *, group_list=None, split_item=0, group_type=None, group_list_type=0, act_type=0
):
    [x], [weight] = x, weight
    demand(
        (split_item, group_type, act_type) == (2, 0, 0),
        "one tensor is grouped by rows, with no activation",
    )
    demand(
        group_list.dtype == torch.int64 and len(group_list) == len(weight) <= 1024,
        "each expert has an int64",
    )
    demand(x.shape[1] == weight.shape[1] and x.dtype == weight.dtype, "weights are [E, K, N]")
    counts = (
        group_list if group_list_type == 1 else group_list.diff(prepend=group_list.new_zeros(1))
    )
    return [
        torch.cat(
            [
                rows.float() @ w.float()
                for rows, w in zip(x.split(counts.tolist()), weight, strict=True)
            ]
        ).to(x.dtype)
    ]


@hookimpl
def xllm_detect():
    return Detection(
        priority=-5,
        devices=("stand-in",),
        capabilities=evolve(xllm_npu.CAPABILITIES, torch_device="cpu"),
    )


@hookimpl
def xllm_activate(index):
    sys.modules["torch_npu"] = sys.modules[__name__]
    try:
        return xllm_npu.xllm_activate(index)
    finally:
        del sys.modules["torch_npu"]  # or other libraries would look for the hardware
