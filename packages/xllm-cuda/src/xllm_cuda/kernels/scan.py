"""The scan of Mamba-2 and of the gated delta rule.

A program keeps some columns of one head's matrix in registers through all of a sequence's rows. It
takes a prompt's in chunks, as products on the tensor cores, and any others token by token.
The head's log follows its matrix, and an entry has a token's decay, its key and its update. All of
a head's programs read the logged keys, so a second launch moves the new ones there.
"""

import torch
import triton.language as tl
from torch import Tensor

from xllm.backend import Target, ceil_div, power_above
from xllm.backend.ops.scan import UNIT_EPS, ScanSpec
from xllm_cuda.kernels import MIN_DOT_SIZE, Varying, kernel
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
_CHUNK_WARPS = 8
_CHUNK_ROWS = tl.constexpr(16)  # more would spill registers
_CHUNK_ROUNDS = tl.constexpr(4)  # doublings from one row to a chunk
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
    """A key or a query. The delta rule gives them length 1."""
    x = tl.load(pointers, mask, other=0.0).to(tl.float32)
    if DELTA_RULE:
        x *= tl.rsqrt(tl.sum(x * x) + _UNIT_EPS)
    return x


@kernel
def _step_and_log_decay(step: tl.tensor, weights: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    x = tl.load(step).to(tl.float32) + tl.load(weights + _STEP_BIAS)
    power = tl.exp(tl.minimum(x, _SOFTPLUS_IS_LINEAR))
    softplus = tl.where(x < _SOFTPLUS_IS_EXP, power - 0.5 * power * power, tl.log(1 + power))
    softplus = tl.where(x > _SOFTPLUS_IS_LINEAR, x, softplus)

    size = tl.clamp(softplus, tl.load(weights + _LEAST_STEP), tl.load(weights + _MOST_STEP))
    return size, -tl.load(weights + _RATE) * size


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
def _is_prompt(run: tl.tensor) -> tl.tensor:
    """Whether the sequence whose first row this is fills a chunk, and logs none of its rows."""
    rows = tl.load(run + LATER) + 1
    return (rows >= _CHUNK_ROWS) & (tl.load(run + SETTLED) == tl.load(run + REPLAYED) + rows)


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
    SKIPS_PROMPTS: tl.constexpr,
) -> None:
    first_row = (tl.program_id(0) // HEADS).to(tl.int64)
    head = tl.program_id(0) % HEADS
    run = plan + first_row * COLUMNS
    if (tl.load(run + EARLIER) != 0) | (_is_prompt(run) & SKIPS_PROMPTS):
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
        step_size, log_decay = _step_and_log_decay(step + row * step_stride + head, weights)

        decay = tl.exp(log_decay)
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
def _product(a: tl.tensor, b: tl.tensor, DTYPE: tl.constexpr) -> tl.tensor:
    """Of operands that are rounded to `DTYPE`, summed in float32."""
    return tl.dot(a.to(DTYPE), b.to(DTYPE), input_precision="ieee")


@kernel
def _inverse_lengths(gram: tl.tensor) -> tl.tensor:
    """Of some rows, from their products with each other."""
    is_diagonal = tl.arange(0, _CHUNK_ROWS)[:, None] == tl.arange(0, _CHUNK_ROWS)[None, :]
    return tl.rsqrt(tl.sum(tl.where(is_diagonal, gram, 0.0), 1) + _UNIT_EPS)[:, None]


@kernel
def _unit_triangular_inverse(below: tl.tensor, DTYPE: tl.constexpr) -> tl.tensor:
    """The inverse of the identity plus a strictly lower matrix, by diagonal blocks that double."""
    PRECISION: tl.constexpr = "ieee" if DTYPE.is_fp32() else "tf32"
    rows = tl.arange(0, _CHUNK_ROWS)[:, None]
    columns = tl.arange(0, _CHUNK_ROWS)[None, :]
    inverse = tl.where(rows == columns, 1.0, tl.where(rows ^ columns == 1, -below, 0.0))
    for doubling in tl.static_range(1, _CHUNK_ROUNDS):
        joining = tl.where((rows ^ columns) >> doubling == 1, below, 0.0)
        half = tl.dot(inverse, joining, input_precision=PRECISION)
        inverse -= tl.dot(half, inverse, input_precision=PRECISION)
    return inverse


@kernel
def _chunk(
    matrix: tl.tensor,
    query: tl.tensor,
    key: tl.tensor,
    value: tl.tensor,
    log_decay: tl.tensor,
    strength: tl.tensor,
    DELTA_RULE: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """A chunk's results, and the matrix after it. A spare row's `log_decay` and key are 0.

    The delta rule's queries and keys stay as they are, and their products are scaled instead.
    """
    DTYPE: tl.constexpr = value.dtype
    distance = tl.arange(0, _CHUNK_ROWS)[:, None] - tl.arange(0, _CHUNK_ROWS)[None, :]
    later_decays = tl.where(distance > 0, log_decay[:, None], 0.0)

    # How much is left at a row: of the matrix, and of each earlier row's update.
    left_of_matrix = tl.exp(tl.cumsum(log_decay, 0))[:, None]
    left_of_row = tl.where(distance >= 0, tl.exp(tl.cumsum(later_decays, 0)), 0.0)

    updates = strength[:, None] * value.to(tl.float32)
    if DELTA_RULE:
        gram = _product(key, tl.trans(key), DTYPE)
        key_scales = _inverse_lengths(gram)
        weights = strength[:, None] * key_scales
        updates -= weights * left_of_matrix * _product(key, matrix, DTYPE)
        below = tl.where(distance > 0, weights * gram * tl.trans(key_scales) * left_of_row, 0.0)
        updates = key_scales * _product(_unit_triangular_inverse(below, DTYPE), updates, DTYPE)

    scores = _product(query, tl.trans(key), DTYPE) * left_of_row
    results = _product(query, matrix, DTYPE) * left_of_matrix + _product(scores, updates, DTYPE)
    if DELTA_RULE:
        results *= _inverse_lengths(_product(query, tl.trans(query), DTYPE))

    updates *= tl.exp(tl.sum(later_decays, 0))[:, None]
    matrix *= tl.exp(tl.sum(log_decay))
    return results, matrix + _product(tl.trans(key), updates, DTYPE)


@kernel
def _chunk_length(plan_rows: tl.tensor, rows_left: tl.tensor) -> tl.tensor:
    """A chunk ends early at a row whose state a snapshot needs."""
    offsets = tl.arange(0, _CHUNK_ROWS)
    snapshots = tl.load(plan_rows + offsets * COLUMNS + SNAPSHOT, offsets < rows_left, other=0)
    return tl.minimum(tl.min(tl.where(snapshots != 0, offsets + 1, _CHUNK_ROWS)), rows_left)


@kernel
def _scan_prompts(
    out: tl.tensor,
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
    """Programs look at every `_CHUNK_ROWS`th row, and the first that meets a prompt takes it."""
    seen_row = (tl.program_id(0) // HEADS + 1).to(tl.int64) * _CHUNK_ROWS - 1
    head = tl.program_id(0) % HEADS
    earlier = tl.load(plan + seen_row * COLUMNS + EARLIER)
    first_row = seen_row - earlier
    run = plan + first_row * COLUMNS
    if (earlier >= _CHUNK_ROWS) | ~_is_prompt(run):
        return

    keys = tl.arange(0, BLOCK_KEY)
    columns = tl.program_id(1) * BLOCK_COLUMNS + tl.arange(0, BLOCK_COLUMNS)
    tile_mask = (keys < KEY_SIZE)[:, None] & (columns < VALUE_SIZE)
    slot_values = HEADS * HEAD_VALUES
    tiles = states + head * HEAD_VALUES + keys[:, None] * VALUE_SIZE + columns
    logs = states + head * HEAD_VALUES + KEY_SIZE * VALUE_SIZE
    matrix = _replayed(run, tiles, logs, slot_values, keys, columns, KEY_SIZE, VALUE_SIZE)

    weights += head * _WEIGHTS
    key_columns = head // PER_KEY_HEAD * KEY_SIZE + keys
    value_columns = head * VALUE_SIZE + columns
    start = first_row
    end = first_row + tl.load(run + LATER) + 1
    while start < end:
        count = _chunk_length(plan + start * COLUMNS, (end - start).to(tl.int32))
        is_used = tl.arange(0, _CHUNK_ROWS) < count
        rows = start + tl.minimum(tl.arange(0, _CHUNK_ROWS), count - 1)
        key_mask = is_used[:, None] & (keys < KEY_SIZE)
        value_mask = is_used[:, None] & (columns < VALUE_SIZE)

        query = tl.load(q + rows[:, None] * q_stride + key_columns, key_mask, other=0.0)
        key = tl.load(k + rows[:, None] * k_stride + key_columns, key_mask, other=0.0)
        value = tl.load(v + rows[:, None] * v_stride + value_columns, value_mask, other=0.0)
        strength, log_decay = _step_and_log_decay(step + rows * step_stride + head, weights)
        log_decay = tl.where(is_used, log_decay, 0.0)
        if DELTA_RULE:
            strength = tl.sigmoid(tl.load(beta + rows * beta_stride + head).to(tl.float32))

        results, matrix = _chunk(matrix, query, key, value, log_decay, strength, DELTA_RULE)
        if DELTA_RULE:
            results *= KEY_SIZE**-0.5
        results += tl.load(weights + _SKIP) * value.to(tl.float32)
        tl.store(out + rows[:, None] * (HEADS * VALUE_SIZE) + value_columns, results, value_mask)

        start += count
        snapshot = tl.load(plan + (start - 1) * COLUMNS + SNAPSHOT).to(tl.int64)
        if snapshot != 0:
            tl.store(tiles + snapshot * slot_values, matrix, tile_mask)

    target = tl.load(run + TARGET).to(tl.int64)
    tl.store(tiles + target * slot_values, matrix, tile_mask & (target != 0))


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
        self._uses_chunks = not target.batch_invariant  # with which bits depend on the steps
        limits = [torch.full_like(rate, limit) for limit in spec.step_limits]
        self._weights = torch.stack([rate, step_bias, skip, *limits], dim=1).to(target.device)

    def __call__(self, plan: Tensor, states: Tensor, *inputs: Tensor) -> tuple[Tensor, Tensor]:
        spec = self._spec
        q, k, v, step, beta = inputs
        has_log = states.shape[2] >= spec.matrix_values + spec.entry_values
        out = v.new_empty(v.shape)
        new_keys = states.new_empty(len(v) if has_log else 1, spec.heads, 1 + spec.key_size)
        of_states = {
            "plan": plan,
            "states": states,
            "HEADS": spec.heads,
            "KEY_SIZE": spec.key_size,
            "VALUE_SIZE": spec.value_size,
            "HEAD_VALUES": states.shape[2],
        }
        block_key = power_above(spec.key_size, least=MIN_DOT_SIZE)
        of_scans = of_states | {
            "out": out,
            "q": q,
            "q_stride": q.stride(0),
            "k": k,
            "k_stride": k.stride(0),
            "v": v,
            "v_stride": v.stride(0),
            "step": step,
            "step_stride": step.stride(0),
            "beta": beta,
            "beta_stride": beta.stride(0),
            "weights": self._weights,
            "PER_KEY_HEAD": spec.heads // spec.key_heads,
            "DELTA_RULE": spec.delta_rule,
            "BLOCK_KEY": block_key,
            "BLOCK_COLUMNS": _BLOCK_COLUMNS,
        }

        tiles = ceil_div(spec.value_size, _BLOCK_COLUMNS)
        if self._uses_chunks:
            seen_rows = len(v) // _CHUNK_ROWS.value
            _scan_prompts[seen_rows * spec.heads, tiles](**of_scans, num_warps=_CHUNK_WARPS)
        _scan[len(v) * spec.heads, tiles](
            **of_scans,
            new_keys=new_keys,
            SKIPS_PROMPTS=self._uses_chunks,
            num_warps=ceil_div(block_key, _KEYS_PER_WARP),
        )
        if has_log:
            block = power_above(1 + spec.key_size)
            _log_keys[len(v), spec.heads](**of_states, new_keys=new_keys, BLOCK=block)
        return out, states
