"""One layer of DeepSeek-V3.2's sparse attention on the CPU, beside latent attention to all keys."""

from functools import partial

import torch
from attrs import evolve

from cpu_attention import PAGE_SIZE, Workload, layout_of
from harness import print_header, print_row, timed
from xllm.backend import AttentionSpec, IndexerSpec
from xllm.backend.active import Backend
from xllm.backend.discovery import discover, select

CONTEXT = 32768
REPEATS = 3
INDEXER = IndexerSpec(heads=64, head_size=128, top_k=2048)
DENSE = AttentionSpec(
    heads=128,
    kv_heads=1,
    head_size=576,
    latent_size=512,
    scale=0.07,
    page_size=PAGE_SIZE,
    max_context=CONTEXT,
    windows=(None,),
)
SPARSE = evolve(DENSE, indexer=INDEXER, indexer_layers=(0,))


def seconds(backend: Backend, spec: AttentionSpec, rows: int) -> list[float]:
    """Of choosing keys, if the spec does, and of attending."""
    op = backend.attention(spec)
    [cache] = op.allocate(CONTEXT // PAGE_SIZE + 1)
    work = Workload(1, rows, CONTEXT)
    whole = op.plan(layout_of(work, CONTEXT), None)
    plan = op.plan(layout_of(work, rows), None)

    latents = torch.randn(CONTEXT, spec.head_size)
    op.storage.store(0, latents, latents, latents, cache[0] if spec.indexer else cache, whole)
    q = torch.randn(rows, spec.heads * spec.head_size)
    attend = partial(op.attend, 0, q, latents[-rows:], latents[-rows:], cache, plan)
    calls = [attend]

    if spec.indexer:
        keys = torch.randn(CONTEXT, INDEXER.head_size)
        op.index_storage.store(0, keys, keys, keys, cache[1], whole)
        queries = torch.randn(rows, INDEXER.heads * INDEXER.head_size)
        weights = torch.randn(rows, INDEXER.heads)
        choose = partial(op.choose, 0, queries, keys[-rows:], weights, cache, plan)
        calls = [choose, partial(attend, choose()[0])]
    return [min(timed(call) for _ in range(REPEATS)) for call in calls]


def main() -> None:
    backend = Backend(*select(discover(), "cpu"), "bfloat16")
    for_each_key = 2 * DENSE.heads * (DENSE.head_size + DENSE.value_size)
    for_each_score = 2 * INDEXER.heads * INDEXER.head_size
    operations = [CONTEXT * for_each_score, INDEXER.top_k * for_each_key, CONTEXT * for_each_key]

    print_header("Rows", "Choosing", "Attending to the chosen", "Attending to all")
    for rows in (1, 16):
        times = seconds(backend, SPARSE, rows) + seconds(backend, DENSE, rows)
        cells = [
            f"{time * 1e3:.1f} ms, {rows * count / time / 1e9:.0f} GOP/s"
            for time, count in zip(times, operations, strict=True)
        ]
        print_row(str(rows), *cells)


if __name__ == "__main__":
    main()
