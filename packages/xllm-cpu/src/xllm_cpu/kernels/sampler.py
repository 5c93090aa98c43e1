"""Sampling and logprobs, a row to a task. `SampleBatch` defines what each setting means."""

import math
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from xllm.backend import SampleBatch, Sampled, ceil_div
from xllm_cpu.jit.compiler import function
from xllm_cpu.jit.language import Pointer
from xllm_cpu.jit.pointers import at
from xllm_cpu.jit.vectors import exp, load, load_part, splat, store, sum_of, where_bits
from xllm_cpu.kernels.selection import (
    LOWEST,
    Candidates,
    keep_at_least,
    kth_largest,
    largest,
    sorted_top,
    threshold,
)
from xllm_cpu.launcher import Launcher, Task
from xllm_cpu.machine import WIDTH

_NO_TOKEN = -1
_LOW_32_BITS = 0xFFFFFFFF


class _Results(NamedTuple):
    """The fields of a `Sampled`."""

    tokens: Pointer
    logprobs: Pointer
    top_tokens: Pointer
    top_logprobs: Pointer
    margins: Pointer


class _Settings(NamedTuple):
    """Each row's sampling settings."""

    forced: Pointer
    temperature: Pointer
    top_k: Pointer
    top_p: Pointer
    min_p: Pointer
    key: Pointer
    logprobs: Pointer


class _Edits(NamedTuple):
    """The rows' penalties, logit biases and grammar masks."""

    starts: Pointer
    tokens: Pointer
    scales: Pointer
    shifts: Pointer
    mask_rows: Pointer
    masks: Pointer


class _Scratch(NamedTuple):
    """Rows as long as the vocabulary, for each thread."""

    logits: Pointer
    kept_logits: Pointer
    kept_tokens: Pointer


@function
def _exponentiate(
    out: Pointer, logits: Pointer, count: int, peak: float, temperature: float
) -> float:
    """Store unnormalised probabilities, and return their sum."""
    total = splat(0.0)
    for i in range(0, count, WIDTH):
        weight = exp((load(logits + i) - peak) * (1.0 / temperature))
        store(out + i, weight)
        total = total + weight
    return float(sum_of(total))


@function
def _hash(z: int) -> int:
    """MurmurHash3's 32-bit finaliser."""
    z &= _LOW_32_BITS
    z = ((z ^ (z >> 16)) * 0x85EBCA6B) & _LOW_32_BITS
    z = ((z ^ (z >> 13)) * 0xC2B2AE35) & _LOW_32_BITS
    return z ^ (z >> 16)


@function
def _race(
    kept: Candidates, weights: Pointer, count: int, bound: float, min_p: float, key: Pointer
) -> tuple[int, float]:
    """The Gumbel trick, as an exponential race: the token with the least wait wins.

    Returns it, and the logarithm of its lead over the second.
    """
    winner = _NO_TOKEN
    least_wait = 1e300
    second_wait = 1e300
    for i in range(count):
        if kept.values[i] >= bound and weights[i] >= min_p:
            noise = _hash(_hash(kept.indices[i] + key[0]) ^ key[1])
            uniform = (noise + 0.5) / 2.0**32
            if uniform < second_wait * weights[i]:  # the logarithm is larger still, so few need it
                wait = -math.log1p(-uniform) / weights[i]
                second_wait = min(second_wait, max(wait, least_wait))
                if wait < least_wait:
                    winner = kept.indices[i]
                    least_wait = wait
    return winner, math.log(second_wait / least_wait)


@function
def _draw(
    logits: Pointer, vocab: int, kept: Candidates, settings: _Settings, row: int
) -> tuple[int, float]:
    """A token and its margin. This overwrites `logits`."""
    peak = largest(logits, vocab)
    if not math.isfinite(peak):
        return _NO_TOKEN, 0.0
    temperature = settings.temperature[row]
    if temperature == 0:
        keep_at_least(logits, vocab, peak, kept)
        token = int(kept.indices[0])
        logits[token] = -math.inf
        return token, peak - largest(logits, vocab)

    top_k = settings.top_k[row]
    bound = kth_largest(logits, vocab, top_k, kept) if 0 < top_k < vocab else LOWEST
    count = keep_at_least(logits, vocab, bound, kept)

    weights = logits
    total = _exponentiate(weights, kept.values, count, peak, float(temperature))
    top_p = settings.top_p[row]
    if top_p < 1:
        bound = threshold(kept.values, weights, np.bool_(True), count, top_p * total)
    token, lead = _race(kept, weights, count, bound, settings.min_p[row], at(settings.key, row))
    return token, lead * temperature


@function
def _edit(logits: Pointer, vocab: int, edits: _Edits, row: int) -> None:
    for i in range(edits.starts[row], edits.starts[row + 1]):
        token = edits.tokens[i]
        logit = logits[token]
        penalized = logit / edits.scales[i] if logit > 0 else logit * edits.scales[i]
        logits[token] = penalized + edits.shifts[i]

    if edits.mask_rows[row] >= 0:
        mask = at(edits.masks, edits.mask_rows[row])
        for i in range(0, vocab, WIDTH):
            allowed = mask[i // 32] >> (i % 32)
            store(logits + i, where_bits(allowed, load(logits + i), -math.inf))


def _sample(
    task: Task,
    out: _Results,
    all_logits: Pointer,
    vocab: int,
    settings: _Settings,
    edits: _Edits,
    scratch: _Scratch,
) -> None:
    row = task.start
    unedited = at(all_logits, row)
    logits = at(scratch.logits, task.thread)
    kept = Candidates(at(scratch.kept_logits, task.thread), at(scratch.kept_tokens, task.thread))
    for i in range(0, vocab, WIDTH):
        store(logits + i, load_part(unedited + i, vocab - i))
    store(logits + vocab, -math.inf)

    log_total = 0.0
    top = settings.logprobs[row]
    if top >= 0:
        peak = largest(logits, vocab)
        log_total = peak + math.log(_exponentiate(kept.values, logits, vocab, peak, 1.0))
    if top > 0:
        for i in range(sorted_top(logits, vocab, top, kept)):
            at(out.top_tokens, row)[i] = kept.indices[i]
            at(out.top_logprobs, row)[i] = kept.values[i] - log_total

    _edit(logits, vocab, edits, row)
    token = settings.forced[row]
    margin = 0.0
    if not math.isfinite(log_total):
        token = _NO_TOKEN
    elif token < 0:
        token, margin = _draw(logits, vocab, kept, settings, row)
    out.tokens[row] = token
    out.margins[row] = margin
    out.logprobs[row] = unedited[max(token, 0)] - log_total


class RowSampler:
    """The sampler. Each row's result depends on nothing but that row."""

    def __init__(self, launch: Launcher, vocab_size: int) -> None:
        self._launch = launch
        self._vocab_size = vocab_size

        padded = (ceil_div(vocab_size, WIDTH) + 2) * WIDTH
        self._scratch = _Scratch(
            logits=torch.zeros(launch.threads, padded, dtype=torch.float32),
            kept_logits=torch.zeros(launch.threads, padded, dtype=torch.float32),
            kept_tokens=torch.zeros(launch.threads, padded, dtype=torch.int32),
        )

    def __call__(self, logits: Tensor, batch: SampleBatch) -> Sampled:
        rows = len(logits)
        top = max(batch.most_logprobs, 0)
        out = _Results(
            tokens=torch.empty(rows, dtype=torch.int32),
            logprobs=torch.empty(rows, dtype=torch.float32),
            top_tokens=torch.zeros(rows, top, dtype=torch.int32),
            top_logprobs=torch.zeros(rows, top, dtype=torch.float32),
            margins=torch.empty(rows, dtype=torch.float32),
        )
        settings = _Settings(
            forced=batch.forced,
            temperature=batch.temperature,
            top_k=batch.top_k,
            top_p=batch.top_p,
            min_p=batch.min_p,
            key=batch.key,
            logprobs=batch.logprobs,
        )
        edits = _Edits(
            starts=batch.edit_starts,
            tokens=batch.edit_tokens,
            scales=batch.edit_scales,
            shifts=batch.edit_shifts,
            mask_rows=batch.mask_rows,
            masks=batch.masks,
        )
        self._launch(
            _sample, out, logits, self._vocab_size, settings, edits, self._scratch, rows=rows
        )
        return Sampled(*out)
