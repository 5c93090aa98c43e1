"""The scan of Mamba-2 and of the gated delta rule, token by token.

A program keeps some columns of one head's matrix in registers through all of a sequence's rows.
The head's log follows its matrix, and an entry has a token's decay, its key and its update. All of
a head's programs read the logged keys, so a second launch moves the new ones there.
"""

import torch
import triton.language as tl
from torch import Tensor

from xllm.backend import Target, ceil_div, power_above
from xllm.backend.ops.scan import UNIT_EPS, ScanSpec
from xllm_cuda.kernels import Varying, kernel
from xllm_cuda.kernels.plan_columns import (
    COLUMNS,
    EARLIER,
    LATER,
    REPLAY_SNAPSHOT,
    REPLAY_SNAPSHOT_AFTER,
    REPLAYED,
    SETTLED,
    SNAPSHOT,
    SOURCE,
    TARGET,
)

_BLOCK_COLUMNS = 16
_KEYS_PER_WARP = 64
_UNIT_EPS = tl.constexpr(UNIT_EPS)
_SOFTPLUS_IS_LINEAR = tl.constexpr(20.0)
_SOFTPLUS_IS_EXP = tl.constexpr(-8.0)

# What a head's row of weights has.
_RATE = tl.constexpr(0)
_STEP_BIAS = tl.constexpr(1)
_SKIP = tl.constexpr(2)
_LEAST_STEP = tl.constexpr(3)
_MOST_STEP = tl.constexpr(4)
_WEIGHTS = tl.constexpr(5)


@kernel
def _key(pointers: tl.tensor, mask: tl.tensor, DELTA_RULE: tl.constexpr) -> tl.tensor:
    """A key or a query, which the delta rule gives length 1."""
    x = tl.load(pointers, mask, other=0.0).to(tl.float32)
    if DELTA_RULE:
        x *= tl.rsqrt(tl.sum(x * x) + _UNIT_EPS)
    return x


@kernel
def _step_and_decay(step: tl.tensor, weights: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    x = tl.load(step).to(tl.float32) + tl.load(weights + _STEP_BIAS)
    power = tl.exp(tl.minimum(x, _SOFTPLUS_IS_LINEAR))
    softplus = tl.where(x < _SOFTPLUS_IS_EXP, power - 0.5 * power * power, tl.log(1 + power))
    softplus = tl.where(x > _SOFTPLUS_IS_LINEAR, x, softplus)

    size = tl.clamp(softplus, tl.load(weights + _LEAST_STEP), tl.load(weights + _MOST_STEP))
    return size, tl.exp(-tl.load(weights + _RATE) * size)


@kernel
def _updated(decayed: tl.tensor, key: tl.tensor, update: tl.tensor) -> tl.tensor:
    """One explicit FMA, so that a replayed token rounds as it did the first time."""
    keys, updates = tl.broadcast(key[:, None], update[None, :])
    return tl.fma(keys, updates, decayed)


@kernel
def _replayed(
    run: tl.tensor,
    tiles: tl.tensor,
    logs: tl.tensor,
    slot_values: tl.tensor,
    keys: tl.tensor,
    columns: tl.tensor,
    KEY_SIZE: tl.constexpr,
    VALUE_SIZE: tl.constexpr,
) -> tl.tensor:
    """The matrix before a sequence's first row. `tiles` and `logs` point into slot 0."""
    key_mask = keys < KEY_SIZE
    column_mask = columns < VALUE_SIZE
    tile_mask = key_mask[:, None] & column_mask
    source = tl.load(run + SOURCE).to(tl.int64)
    matrix = tl.load(tiles + source * slot_values, tile_mask & (source != 0), other=0.0)

    for index in range(tl.load(run + REPLAYED)):
        entry = logs + source * slot_values + index * (1 + KEY_SIZE + VALUE_SIZE)
        key = tl.load(entry + 1 + keys, key_mask, other=0.0)
        update = tl.load(entry + 1 + KEY_SIZE + columns, column_mask, other=0.0)
        matrix = _updated(matrix * tl.load(entry), key, update)
        if index + 1 == tl.load(run + REPLAY_SNAPSHOT_AFTER):
            snapshot = tl.load(run + REPLAY_SNAPSHOT).to(tl.int64)
            tl.store(tiles + snapshot * slot_values, matrix, tile_mask)
    return matrix


@kernel
def _scan(
    out: tl.tensor,
    new_keys: tl.tensor,
    q: tl.tensor,
    q_stride: tl.tensor,
    k: tl.tensor,
    k_stride: tl.tensor,
    v: tl.tensor,
    v_stride: tl.tensor,
    step: Varying,
    step_stride: tl.tensor,
    beta: Varying,
    beta_stride: tl.tensor,
    plan: Varying,
    states: tl.tensor,
    weights: tl.tensor,
    HEADS: tl.constexpr,
    PER_KEY_HEAD: tl.constexpr,
    KEY_SIZE: tl.constexpr,
    VALUE_SIZE: tl.constexpr,
    HEAD_VALUES: tl.constexpr,
    DELTA_RULE: tl.constexpr,
    BLOCK_KEY: tl.constexpr,
    BLOCK_COLUMNS: tl.constexpr,
) -> None:
    first_row = (tl.program_id(0) // HEADS).to(tl.int64)
    head = tl.program_id(0) % HEADS
    run = plan + first_row * COLUMNS
    if tl.load(run + EARLIER) != 0:
        return

    keys = tl.arange(0, BLOCK_KEY)
    columns = tl.program_id(1) * BLOCK_COLUMNS + tl.arange(0, BLOCK_COLUMNS)
    key_mask = keys < KEY_SIZE
    column_mask = columns < VALUE_SIZE
    tile_mask = key_mask[:, None] & column_mask
    slot_values = HEADS * HEAD_VALUES
    entry_values = 1 + KEY_SIZE + VALUE_SIZE
    tiles = states + head * HEAD_VALUES + keys[:, None] * VALUE_SIZE + columns
    logs = states + head * HEAD_VALUES + KEY_SIZE * VALUE_SIZE

    target = tl.load(run + TARGET).to(tl.int64)
    settled = tl.load(run + SETTLED) - tl.load(run + REPLAYED)  # of its rows
    matrix = _replayed(run, tiles, logs, slot_values, keys, columns, KEY_SIZE, VALUE_SIZE)
    tl.debug_barrier()  # the log is overwritten from here on
    if (settled == 0) & (target != 0):
        tl.store(tiles + target * slot_values, matrix, tile_mask)

    weights += head * _WEIGHTS
    key_columns = head // PER_KEY_HEAD * KEY_SIZE + keys
    value_columns = head * VALUE_SIZE + columns
    for index in range(tl.load(run + LATER) + 1):
        row = first_row + index
        query = _key(q + row * q_stride + key_columns, key_mask, DELTA_RULE)
        key = _key(k + row * k_stride + key_columns, key_mask, DELTA_RULE)
        value = tl.load(v + row * v_stride + value_columns, column_mask, other=0.0).to(tl.float32)
        step_size, decay = _step_and_decay(step + row * step_stride + head, weights)

        matrix *= decay
        if DELTA_RULE:
            strength = tl.sigmoid(tl.load(beta + row * beta_stride + head).to(tl.float32))
            update = strength * (value - tl.sum(key[:, None] * matrix, axis=0))
            query *= KEY_SIZE**-0.5
        else:
            update = step_size * value
        matrix = _updated(matrix, key, update)

        result = tl.sum(query[:, None] * matrix, axis=0) + tl.load(weights + _SKIP) * value
        tl.store(out + row * (HEADS * VALUE_SIZE) + value_columns, result, column_mask)

        snapshot = tl.load(run + index * COLUMNS + SNAPSHOT).to(tl.int64)
        if snapshot != 0:
            tl.store(tiles + snapshot * slot_values, matrix, tile_mask)
        if (index + 1 == settled) & (target != 0):
            tl.store(tiles + target * slot_values, matrix, tile_mask)
        if (index >= settled) & (target != 0):
            new_entry = logs + target * slot_values + (index - settled) * entry_values
            tl.store(new_entry + 1 + KEY_SIZE + columns, update, column_mask)
            if tl.program_id(1) == 0:
                new_key = new_keys + (row * HEADS + head) * (1 + KEY_SIZE)
                tl.store(new_key, decay)
                tl.store(new_key + 1 + keys, key, key_mask)


@kernel
def _log_keys(
    new_keys: tl.tensor,
    plan: Varying,
    states: tl.tensor,
    HEADS: tl.constexpr,
    KEY_SIZE: tl.constexpr,
    VALUE_SIZE: tl.constexpr,
    HEAD_VALUES: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """The decay and the key of each row that is not settled."""
    row = tl.program_id(0).to(tl.int64)
    head = tl.program_id(1)
    run = plan + row * COLUMNS
    target = tl.load(run + TARGET).to(tl.int64)
    index = tl.load(run + REPLAYED) + tl.load(run + EARLIER) - tl.load(run + SETTLED)

    offsets = tl.arange(0, BLOCK)
    mask = (offsets < 1 + KEY_SIZE) & (target != 0) & (index >= 0)
    values = tl.load(new_keys + (row * HEADS + head) * (1 + KEY_SIZE) + offsets, mask)
    log = states + (target * HEADS + head) * HEAD_VALUES + KEY_SIZE * VALUE_SIZE
    tl.store(log + index * (1 + KEY_SIZE + VALUE_SIZE) + offsets, values, mask)


class Scan:
    """Linear attention with a decaying state."""

    def __init__(
        self, target: Target, spec: ScanSpec, rate: Tensor, step_bias: Tensor, skip: Tensor
    ) -> None:
        self._spec = spec
        limits = [torch.full_like(rate, limit) for limit in spec.step_limits]
        self._weights = torch.stack([rate, step_bias, skip, *limits], dim=1).to(target.device)

    def __call__(self, plan: Tensor, states: Tensor, *inputs: Tensor) -> tuple[Tensor, Tensor]:
        spec = self._spec
        q, k, v, step, beta = inputs
        has_log = states.shape[2] >= spec.matrix_values + spec.entry_values
        out = v.new_empty(v.shape)
        new_keys = states.new_empty(len(v) if has_log else 1, spec.heads, 1 + spec.key_size)
        common = {
            "new_keys": new_keys,
            "plan": plan,
            "states": states,
            "HEADS": spec.heads,
            "KEY_SIZE": spec.key_size,
            "VALUE_SIZE": spec.value_size,
            "HEAD_VALUES": states.shape[2],
        }

        block_key = power_above(spec.key_size)
        _scan[len(v) * spec.heads, ceil_div(spec.value_size, _BLOCK_COLUMNS)](
            out=out,
            q=q,
            q_stride=q.stride(0),
            k=k,
            k_stride=k.stride(0),
            v=v,
            v_stride=v.stride(0),
            step=step,
            step_stride=step.stride(0),
            beta=beta,
            beta_stride=beta.stride(0),
            weights=self._weights,
            **common,
            PER_KEY_HEAD=spec.heads // spec.key_heads,
            DELTA_RULE=spec.delta_rule,
            BLOCK_KEY=block_key,
            BLOCK_COLUMNS=_BLOCK_COLUMNS,
            num_warps=ceil_div(block_key, _KEYS_PER_WARP),
        )
        if has_log:
            _log_keys[len(v), spec.heads](**common, BLOCK=power_above(1 + spec.key_size))
        return out, states
