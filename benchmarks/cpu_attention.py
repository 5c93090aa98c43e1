"""The speed of the CPU backend's attention alone, on random data in real models' shapes."""

import argparse
import time
from typing import NamedTuple

import numpy as np
import torch
from attrs import evolve

from xllm.backend import AttentionSpec, BatchLayout, ceil_div
from xllm.backend.active import Backend
from xllm.backend.discovery import discover, select
from xllm.engine.cache.tables import batch_layout

PAGE_SIZE = 32
CACHE_VALUES = 1 << 26  # over all layers, so that a decode step reads from memory
MOST_LAYERS = 24
REPEATS = 3


class Workload(NamedTuple):
    """One step: like sequences, which have their first `shared` tokens in common."""

    sequences: int
    new_tokens: int
    context: int
    shared: int = 0


HEADS = {
    "15 on 5 of 64": {"heads": 15, "kv_heads": 5, "head_size": 64},
    "32 on 32 of 64": {"heads": 32, "kv_heads": 32, "head_size": 64},
    "16 on 4 of 128": {"heads": 16, "kv_heads": 4, "head_size": 128},
    "4 on 1 of 256": {"heads": 4, "kv_heads": 1, "head_size": 256},
    "16 on a latent of 576": {"heads": 16, "kv_heads": 1, "head_size": 576, "latent_size": 512},
}
WORKLOADS = {
    "prompt": Workload(1, 64, 2048),
    "decode": Workload(1, 1, 8000),
    "5 rows": Workload(1, 5, 8000),
    "batch": Workload(16, 1, 200),
    "shared": Workload(16, 1, 2100, shared=2048),
}


def layout_of(work: Workload, new_tokens: int) -> BatchLayout:
    width = ceil_div(work.context, PAGE_SIZE)
    tables = np.arange(1, 1 + work.sequences * width, dtype=np.int32).reshape(-1, width)
    shared_pages = work.shared // PAGE_SIZE
    tables[:, :shared_pages] = tables[0, :shared_pages]

    starts = np.arange(work.sequences + 1)
    ends = [work.context] * work.sequences
    return batch_layout(starts * new_tokens, ends, starts * width, tables.ravel(), PAGE_SIZE)


def measure(backend: Backend, spec: AttentionSpec, work: Workload) -> str:
    """The fastest call for one layer, as arithmetic and as bytes of the cache."""
    cached_tokens = work.shared + work.sequences * (work.context - work.shared)
    layers = ceil_div(CACHE_VALUES, cached_tokens * spec.page_values // PAGE_SIZE)
    op = backend.attention(evolve(spec, windows=(None,) * min(layers, MOST_LAYERS)))
    whole = layout_of(work, work.context - work.shared)
    caches = op.allocate(len(whole.pages) + 1)

    first = layout_of(work._replace(sequences=1), work.context)
    for layout in (first, whole):
        stored = torch.randn(layout.tokens, spec.kv_heads * spec.head_size)
        for layer, cache in enumerate(caches):
            op.storage.store(layer, stored, stored, stored, cache, op.plan(layout, None))

    step = layout_of(work, work.new_tokens)
    plan = op.plan(step, None)
    q = torch.randn(step.tokens, spec.heads * spec.head_size)
    seconds = np.inf
    for _ in range(REPEATS):
        for layer, cache in enumerate(caches):
            start = time.perf_counter()
            op.attend(layer, q, stored[: len(q)], stored[: len(q)], cache, plan)
            seconds = min(seconds, time.perf_counter() - start)

    scores = spec.heads * float((step.positions + 1).sum())
    operations = 2 * scores * (spec.head_size + spec.value_size)
    read = cached_tokens * op.bytes_per_page / PAGE_SIZE / len(caches)
    return f"{operations / seconds / 1e9:.0f} GOP/s, {read / seconds / 1e9:.1f} GB/s"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--dtype", default="bfloat16")
    parser.add_argument("--kv-cache-dtype", choices=["int8"])
    parser.add_argument("--shapes", type=int, default=len(HEADS), help="only the first so many")
    arguments = parser.parse_args()
    backend = Backend(*select(discover(), "cpu"), arguments.dtype)

    print("| Heads |", " | ".join(WORKLOADS), "|")
    for name, heads in list(HEADS.items())[: arguments.shapes]:
        spec = AttentionSpec(
            scale=heads["head_size"] ** -0.5,
            page_size=PAGE_SIZE,
            max_context=8192,
            windows=(None,),
            cache_dtype=arguments.kv_cache_dtype,
            **heads,
        )
        cells = [measure(backend, spec, work) for work in WORKLOADS.values()]
        print(f"| {name} |", " | ".join(cells), "|", flush=True)


if __name__ == "__main__":
    main()
