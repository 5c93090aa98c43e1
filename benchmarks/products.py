"""The rate of the CPU backend's projections, on a layer of SmolLM2-1.7B."""

import argparse
from functools import partial

import torch
from torch import Tensor

from harness import print_header, print_row, timed
from xllm.backend import BLOCK_FORMATS, Linear, Quantized
from xllm.backend.active import Backend
from xllm.backend.cases import CaseData
from xllm.backend.discovery import discover, select
from xllm.checkpoint.quantize import arranged

SHAPES = ((6144, 2048), (2048, 2048), (16384, 2048), (2048, 8192))
GROUPS = {"bfloat16": 0, "int8": 64, "int4": 32, "q5_0": 32, "q4_k": 256, "q6_k": 256}
ROW_COUNTS = (1, 3, 6, 8, 16, 32, 512)
DISTINCT_OUTPUTS = 256


def weight_of(data: CaseData, kind: str, outputs: int, inputs: int) -> Tensor | Quantized:
    """Its rows repeat, since drawing them all would take longer than the timing."""
    shape = DISTINCT_OUTPUTS, inputs
    draw = data.blocks if kind in BLOCK_FORMATS else data.quantized
    rows = draw(kind, GROUPS[kind], *shape) if GROUPS[kind] else data.weight(*shape)
    return arranged(rows, lambda tensor: tensor.repeat(outputs // DISTINCT_OUTPUTS, 1))


def run(layer: list[Linear], rows: list[Tensor]) -> None:
    for projection, x in zip(layer, rows, strict=True):
        projection(x)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--repeats", type=int, default=5)
    repeats = parser.parse_args().repeats

    backend = Backend(*select(discover(), "cpu"), "bfloat16")
    data = CaseData(backend.target)
    weights = {kind: [weight_of(data, kind, *shape) for shape in SHAPES] for kind in GROUPS}
    layers = {kind: [backend.linear(each) for each in weights[kind]] for kind in GROUPS}
    parameters = sum(outputs * inputs for outputs, inputs in SHAPES)

    print_header("Rows", *(f"{kind}: GB/s, GOP/s" for kind in GROUPS))
    for count in ROW_COUNTS:
        rows = [torch.randn(count, inputs) for _, inputs in SHAPES]
        # The kinds take turns, so each finds the caches full of the others' weights.
        turns = [
            [timed(partial(run, layer, rows)) for layer in layers.values()] for _ in range(repeats)
        ]

        cells = []
        for kind, seconds in zip(GROUPS, map(min, zip(*turns, strict=True)), strict=True):
            size = sum(weight.nbytes for weight in weights[kind])
            cells.append(
                f"{size / seconds / 1e9:.1f}, {2 * count * parameters / seconds / 1e9:.0f}"
            )
        print_row(str(count), *cells)


if __name__ == "__main__":
    main()
