"""Sampling and logprobs, a row to a task."""

import math
from typing import Any

import numpy as np
import torch
from torch import Tensor

from xllm.backend import SampleBatch, Sampled
from xllm_cpu.jit.compiler import function
from xllm_cpu.jit.language import Pointer
from xllm_cpu.jit.pointers import at
from xllm_cpu.jit.vectors import exp, load, load_part, splat, store, sum_of, where_bits
from xllm_cpu.kernels.selection import LOWEST, cut, gather, kth_largest, largest
from xllm_cpu.launcher import Launcher
from xllm_cpu.machine import WIDTH


@function
def _weigh(values: Pointer, count: int, peak: float, temperature: float, weights: Pointer) -> float:
    """Unnormalised probabilities, and their sum."""
    total = splat(0.0)
    for i in range(0, count, WIDTH):
        weight = exp((load(values + i) - peak) * (1.0 / temperature))
        store(weights + i, weight)
        total = total + weight
    return float(sum_of(total))


@function
def _mix(z: int) -> int:
    z &= 0xFFFFFFFF
    z = (z ^ z >> 16) * 0x85EBCA6B & 0xFFFFFFFF
    z = (z ^ z >> 13) * 0xC2B2AE35 & 0xFFFFFFFF
    return z ^ z >> 16


@function
def _draw(values: Pointer, vocab: int, kept: Pointer, tokens: Pointer, settings: Any) -> int:
    """Overwrites `values`."""
    temperature, top_k, top_p, min_p, key = settings
    peak = largest(values, vocab)
    if not math.isfinite(peak):
        return -1
    if temperature == 0:
        gather(values, vocab, peak, kept, tokens)
        return int(tokens[0])
    bound = kth_largest(values, vocab, top_k, kept, tokens) if 0 < top_k < vocab else LOWEST
    count, weights = gather(values, vocab, bound, kept, tokens), values
    total = _weigh(kept, count, peak, float(temperature), weights)
    if top_p < 1:
        bound = cut(kept, weights, np.bool_(True), count, top_p * total)
    choice, earliest = -1, 1e300
    for i in range(count):
        if kept[i] >= bound and weights[i] >= min_p:
            u = (_mix(_mix(tokens[i] + key[0]) ^ key[1]) + 0.5) / 2.0**32
            if u < earliest * weights[i]:  # the logarithm is larger still, so few tokens need it
                wait = -math.log1p(-u) / weights[i]
                if wait < earliest:
                    choice, earliest = tokens[i], wait
    return choice


@function
def _rank(values: Pointer, vocab: int, top: int, kept: Pointer, tokens: Pointer) -> int:
    """Leave the `top` largest values in order at the start of `kept`, if there are as many."""
    count = gather(values, vocab, kth_largest(values, vocab, top, kept, tokens), kept, tokens)
    for i in range(1, count):
        value, token, place = kept[i], tokens[i], min(i, top)
        while place and kept[place - 1] < value:
            kept[place], tokens[place] = kept[place - 1], tokens[place - 1]
            place -= 1
        kept[place], tokens[place] = value, token
    return min(count, top)


def _sample(arguments: Any, row: int, stop: int, column: int, thread: int) -> None:
    chosen, logprobs, top_tokens, top_logprobs, logits, vocab, all_values, all_kept, all_tokens = (
        arguments[0][:9]
    )
    forced, temperature, top_k, top_p, min_p, key, wanted = arguments[0][9:16]
    starts, edited, scales, shifts, mask_rows, masks = arguments[0][16:]
    logits, values, kept, tokens = (
        at(logits, row),
        at(all_values, thread),
        at(all_kept, thread),
        at(all_tokens, thread),
    )
    for i in range(0, vocab, WIDTH):
        store(values + i, load_part(logits + i, vocab - i))
    store(values + vocab, -math.inf)

    log_total = 0.0
    if wanted[row] >= 0:
        peak = largest(values, vocab)
        log_total = peak + math.log(_weigh(values, vocab, peak, 1.0, kept))
        for i in range(_rank(values, vocab, wanted[row], kept, tokens) if wanted[row] else 0):
            at(top_tokens, row)[i], at(top_logprobs, row)[i] = tokens[i], kept[i] - log_total
    for i in range(starts[row], starts[row + 1]):
        value = values[edited[i]]
        values[edited[i]] = (value / scales[i] if value > 0 else value * scales[i]) + shifts[i]
    for i in range(0, vocab if mask_rows[row] >= 0 else 0, WIDTH):
        store(
            values + i,
            where_bits(at(masks, mask_rows[row])[i // 32] >> i % 32, load(values + i), -math.inf),
        )

    token = forced[row]
    if not math.isfinite(log_total):
        token = -1
    elif token < 0:
        token = _draw(
            values,
            vocab,
            kept,
            tokens,
            (temperature[row], top_k[row], top_p[row], min_p[row], at(key, row)),
        )
    chosen[row], logprobs[row] = token, logits[max(token, 0)] - log_total


class RowSampler:
    def __init__(self, launch: Launcher, vocab_size: int) -> None:
        self._launch, self._vocab = launch, vocab_size
        shape = launch.threads, -(-vocab_size // WIDTH) * WIDTH + 2 * WIDTH
        self._scratch = [
            torch.zeros(shape, dtype=dtype) for dtype in (torch.float32, torch.float32, torch.int32)
        ]

    def __call__(self, logits: Tensor, batch: SampleBatch) -> Sampled:
        rows, top = len(logits), max(batch.most_logprobs, 0)
        out = Sampled(
            torch.empty(rows, dtype=torch.int32),
            torch.empty(rows, dtype=torch.float32),
            torch.zeros(rows, top, dtype=torch.int32),
            torch.zeros(rows, top, dtype=torch.float32),
        )
        settings = (
            batch.forced,
            batch.temperature,
            batch.top_k,
            batch.top_p,
            batch.min_p,
            batch.key,
            batch.logprobs,
        )
        edits = (
            batch.edit_starts,
            batch.edit_tokens,
            batch.edit_scales,
            batch.edit_shifts,
            batch.mask_rows,
            batch.masks,
        )
        self._launch(
            _sample, *out, logits, self._vocab, *self._scratch, *settings, *edits, rows=rows
        )
        return out
