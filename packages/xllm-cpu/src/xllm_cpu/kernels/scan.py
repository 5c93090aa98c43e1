"""The scan of Mamba-2 and of the gated delta rule. A task takes one head of a sequence.

It goes token by token, so the bits depend neither on chunks nor on whether a token is replayed.
A head's matrix lies in strips of `WIDTH` columns, `[key_size, WIDTH]`. Columns do not affect each
other, so a strip takes a block of tokens while it stays in the first-level cache. The head's log
follows its matrix, and an entry has a token's decay, its key and its update.
"""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from xllm.backend import state_plan
from xllm.backend.ops.scan import UNIT_EPS, ScanSpec
from xllm_cpu.jit.compiler import function, inlined
from xllm_cpu.jit.language import Pointer, Vector
from xllm_cpu.jit.pointers import at, strided
from xllm_cpu.jit.vectors import fma, load_part, splat, store_part, sum_of
from xllm_cpu.kernels.floats import copy_floats
from xllm_cpu.launcher import Launcher, Task
from xllm_cpu.machine import WIDTH
from xllm_cpu.memory import per_thread

_BLOCK_TOKENS = 16
_SOFTPLUS_IS_LINEAR = 20.0

# A prepared token has these, and then its key and its query.
_DECAY = 0
_STRENGTH = 1  # the factor on its update
_KEY = 16


class _Heads(NamedTuple):
    """The op's sizes and weights."""

    per_key_head: int
    key_size: int
    value_size: int
    delta_rule: int
    least_step: float
    most_step: float
    rate: Pointer
    step_bias: Pointer
    skip: Pointer


class _Rows(NamedTuple):
    """The op's output and inputs."""

    out: Pointer
    q: Pointer
    k: Pointer
    v: Pointer
    step: Pointer
    beta: Pointer


class _Memory(NamedTuple):
    """The slots, and what stands in where there is none."""

    states: Pointer
    head_values: int
    zeros: Pointer
    spare: Pointer
    """For each thread, a matrix that is not kept."""
    prepared: Pointer
    """For each thread, a block of tokens."""


class _Block(NamedTuple):
    """Consecutive tokens of one head."""

    tokens: Pointer
    length: int
    v: Pointer
    out: Pointer
    skip: float
    log: Pointer
    is_logged: bool


@function
def _copy_scaled(target: Pointer, x: Pointer, heads: _Heads, length: float) -> None:
    """A query or a key. The delta rule gives it this length."""
    size = heads.key_size
    scale = 1.0
    if heads.delta_rule:
        squares = splat(0.0)
        for i in range(0, size, WIDTH):
            part = load_part(x + i, size - i)
            squares = fma(part, part, squares)
        scale = length / math.sqrt(sum_of(squares) + UNIT_EPS)
    for i in range(0, size, WIDTH):
        store_part(target + i, load_part(x + i, size - i) * scale, size - i)


@function
def _prepare(token: Pointer, rows: _Rows, row: int, heads: _Heads, head: int) -> None:
    step = float(at(rows.step, row)[head] + heads.step_bias[head])
    if step < _SOFTPLUS_IS_LINEAR:
        step = math.log1p(math.exp(step))
    step = min(max(step, heads.least_step), heads.most_step)
    token[_DECAY] = math.exp(-heads.rate[head] * step)
    if heads.delta_rule:
        token[_STRENGTH] = 1.0 / (1.0 + math.exp(-float(at(rows.beta, row)[head])))
    else:
        token[_STRENGTH] = step

    size = heads.key_size
    start = head // heads.per_key_head * size
    _copy_scaled(token + _KEY, at(rows.k, row) + start, heads, 1.0)
    _copy_scaled(token + _KEY + size, at(rows.q, row) + start, heads, 1.0 / math.sqrt(size))


@inlined
def _updated(
    strip: Pointer, width: int, i: int, decay: float, key: float, update: Vector
) -> Vector:
    """A row of a strip after one token."""
    return fma(key, update, load_part(strip + i * width, width) * decay)


@inlined
def _run_strip(
    target: Pointer, source: Pointer, heads: _Heads, block: _Block, column: int, width: int
) -> None:
    """Each pass over the strip also finds what it predicts for the next token's key."""
    size = heads.key_size
    predicted = splat(0.0)
    if heads.delta_rule:
        for i in range(size):
            predicted = fma(block.tokens[_KEY + i], load_part(source + i * width, width), predicted)

    for index in range(block.length):
        token = at(block.tokens, index)
        decay = token[_DECAY]
        key = token + _KEY
        query = key + size
        next_key = at(key, 1)

        value = load_part(at(block.v, index) + column, width)
        error = value - predicted * decay if heads.delta_rule else value
        update = error * token[_STRENGTH]
        if block.is_logged:
            store_part(at(block.log, index) + 1 + size + column, update, width)

        out = value * block.skip
        predicted = splat(0.0)
        for i in range(size):
            row = _updated(source, width, i, decay, key[i], update)
            store_part(target + i * width, row, width)
            out = fma(query[i], row, out)
            predicted = fma(next_key[i], row, predicted)
        store_part(at(block.out, index) + column, out, width)
        source = target


@function
def _run_block(target: Pointer, source: Pointer, heads: _Heads, block: _Block) -> None:
    for column in range(0, heads.value_size, WIDTH):
        start = column * heads.key_size
        left = heads.value_size - column
        if left >= WIDTH:  # with a constant width, the loops need no masks
            _run_strip(target + start, source + start, heads, block, column, WIDTH)
        else:
            _run_strip(target + start, source + start, heads, block, column, left)

    if block.is_logged:
        for index in range(block.length):
            entry = at(block.log, index)
            entry[0] = at(block.tokens, index)[_DECAY]
            copy_floats(entry + 1, at(block.tokens, index) + _KEY, heads.key_size)


@function
def _replay(target: Pointer, source: Pointer, heads: _Heads, log: Pointer, count: int) -> None:
    """The target becomes the source after so many logged tokens, at least one."""
    size = heads.key_size
    for column in range(0, heads.value_size, WIDTH):
        width = min(heads.value_size - column, WIDTH)
        before = source + column * size
        after = target + column * size
        for index in range(count):
            entry = at(log, index)
            decay = entry[0]
            update = load_part(entry + 1 + size + column, width)
            for i in range(size):
                row = _updated(before, width, i, decay, entry[1 + i], update)
                store_part(after + i * width, row, width)
            before = after


@function
def _matrix(memory: _Memory, slot: int, head: int, otherwise: Pointer) -> Pointer:
    return at(memory.states, slot) + head * memory.head_values if slot else otherwise


@function
def _log_of(matrix: Pointer, heads: _Heads) -> Pointer:
    entry_values = 1 + heads.key_size + heads.value_size
    return strided(matrix + heads.key_size * heads.value_size, entry_values)


@function
def _start(run: Pointer, memory: _Memory, heads: _Heads, head: int, spare: Pointer) -> Pointer:
    """The matrix before a sequence's first row."""
    source = _matrix(memory, run[state_plan.SOURCE], head, memory.zeros)
    target = _matrix(memory, run[state_plan.TARGET], head, spare)
    log = _log_of(source, heads)
    replayed = run[state_plan.REPLAYED]
    settled = run[state_plan.SETTLED]

    if run[state_plan.REPLAY_SNAPSHOT]:
        snapshot = _matrix(memory, run[state_plan.REPLAY_SNAPSHOT], head, spare)
        _replay(snapshot, source, heads, log, run[state_plan.REPLAY_SNAPSHOT_AFTER])
    if replayed:
        result = target if settled else spare
        _replay(result, source, heads, log, replayed)
        return result
    if not settled and run[state_plan.SOURCE] != run[state_plan.TARGET]:
        copy_floats(target, source, heads.key_size * heads.value_size)
    return source


@function
def _block_end(run: Pointer, start: int, limit: int) -> int:
    """A block ends early at a row that has a snapshot."""
    end = min(start + _BLOCK_TOKENS, limit)
    for row in range(start, end):
        if at(run, row)[state_plan.SNAPSHOT]:
            return row + 1
    return end


def _scan(task: Task, rows: _Rows, plan: Pointer, memory: _Memory, heads: _Heads) -> None:
    head = task.column
    values = head * heads.value_size
    spare = at(memory.spare, task.thread)
    tokens = strided(at(memory.prepared, task.thread), _KEY + 2 * heads.key_size)

    for first_row in range(task.start, task.stop):
        run = at(plan, first_row)
        if run[state_plan.EARLIER]:
            continue
        count = run[state_plan.LATER] + 1
        settled = run[state_plan.SETTLED] - run[state_plan.REPLAYED]  # of its rows
        target = _matrix(memory, run[state_plan.TARGET], head, spare)
        current = _start(run, memory, heads, head, spare)

        start = 0
        while start < count:
            is_settled = start < settled
            end = _block_end(run, start, settled if is_settled else count)
            for row in range(start, end):
                _prepare(at(tokens, row - start), rows, first_row + row, heads, head)

            block = _Block(
                tokens,
                end - start,
                at(rows.v, first_row + start) + values,
                at(rows.out, first_row + start) + values,
                heads.skip[head],
                at(_log_of(target, heads), start - settled),
                not is_settled and run[state_plan.TARGET] != 0,
            )
            result = target if is_settled else spare
            _run_block(result, current, heads, block)
            current = result
            start = end

            if at(run, end - 1)[state_plan.SNAPSHOT]:
                snapshot = _matrix(memory, at(run, end - 1)[state_plan.SNAPSHOT], head, spare)
                copy_floats(snapshot, current, heads.key_size * heads.value_size)


class ScanScratch:
    """The threads' working memory, which all scans of one size share."""

    def __init__(self, threads: int, key_size: int, value_size: int) -> None:
        self.zeros = torch.zeros(key_size * value_size)
        self.spare = per_thread(threads, key_size * value_size, torch.float32)
        # The last token of a block reads a next key too, and ignores the result.
        block_values = (_BLOCK_TOKENS + 1) * (_KEY + 2 * key_size)
        self.prepared = per_thread(threads, block_values, torch.float32)


class Scan:
    """Linear attention with a decaying state."""

    def __init__(
        self,
        launch: Launcher,
        scratch: ScanScratch,
        spec: ScanSpec,
        *,
        rate: Tensor,
        step_bias: Tensor,
        skip: Tensor,
    ) -> None:
        self._launch = launch
        self._scratch = scratch
        self._count = spec.heads
        least_step, most_step = spec.step_limits
        self._heads = _Heads(
            per_key_head=spec.heads // spec.key_heads,
            key_size=spec.key_size,
            value_size=spec.value_size,
            delta_rule=int(spec.delta_rule),
            least_step=float(least_step),
            most_step=float(most_step),
            rate=rate.clone(),
            step_bias=step_bias.clone(),
            skip=skip.clone(),
        )

    def __call__(
        self, plan: Tensor, states: Tensor, q: Tensor, k: Tensor, v: Tensor, *gates: Tensor
    ) -> tuple[Tensor, Tensor]:
        out = torch.empty(v.shape, dtype=torch.float32)
        scratch = self._scratch
        memory = _Memory(states, states.shape[2], scratch.zeros, scratch.spare, scratch.prepared)
        self._launch(
            _scan,
            _Rows(out, q, k, v, *gates),
            plan,
            memory,
            self._heads,
            rows=len(out),
            rows_per_task=2,
            columns=self._count,
        )
        return out, states
