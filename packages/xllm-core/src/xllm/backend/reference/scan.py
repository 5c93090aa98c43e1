"""The scan in plain torch. No shape depends on the plan, so any graph can hold it.

It takes the flat batch in blocks of rows, whatever sequences they belong to, and computes the state
after each row of a block at once. A head's slot has its matrix, and then its log.
"""

from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional

from xllm.backend import state_plan
from xllm.backend.device import Target
from xllm.backend.ops.scan import UNIT_EPS, ScanSpec

_BLOCK_ROWS = 32


class _Tokens(NamedTuple):
    """Some rows' inputs in float32, each `[heads, rows, width]`."""

    q: Tensor
    k: Tensor
    v: Tensor
    log_decay: Tensor
    strength: Tensor
    """The factor on the update."""


class BlockScan(nn.Module):
    """The reference's scan."""

    def __init__(
        self, target: Target, spec: ScanSpec, rate: Tensor, step_bias: Tensor, skip: Tensor
    ) -> None:
        super().__init__()
        self.spec = spec
        self.rate = nn.Buffer(rate.clone().to(target.device))
        self.step_bias = nn.Buffer(step_bias.clone().to(target.device))
        self.skip = nn.Buffer(skip.clone().to(target.device))

    def forward(self, plan: Tensor, states: Tensor, *inputs: Tensor) -> tuple[Tensor, Tensor]:
        # Rows meet in products, so one that is not finite must be kept from the other sequences.
        is_finite = torch.cat(inputs, dim=1).isfinite().all(dim=1, keepdim=True)
        tokens = self._tokens(*(torch.where(is_finite, x.float(), 0) for x in inputs))

        outputs = []
        carried = None
        for start in range(0, len(plan), _BLOCK_ROWS):
            rows = slice(start, start + _BLOCK_ROWS)
            block = _Tokens(*(x[:, rows] for x in tokens))
            matrices = self._run_block(plan[rows].long().T, states, block, carried)
            outputs.append((block.q[..., None, :] @ matrices)[..., 0, :])
            carried = matrices[:, -1:]

        out = torch.cat(outputs, dim=1) + self.skip[:, None, None] * tokens.v
        out = torch.where(is_finite, out.transpose(0, 1).flatten(1), torch.nan)
        return out.to(inputs[0].dtype), states

    def _tokens(self, q: Tensor, k: Tensor, v: Tensor, step: Tensor, beta: Tensor) -> _Tokens:
        spec = self.spec
        shape = (len(q), spec.key_heads, -1, spec.key_size)
        q, k = (x.reshape(shape).expand(-1, -1, spec.heads // spec.key_heads, -1) for x in (q, k))
        step = functional.softplus(step + self.step_bias).clamp(*spec.step_limits)

        strength = step
        if spec.delta_rule:
            q = _unit(q) * spec.key_size**-0.5
            k = _unit(k)
            strength = beta.sigmoid()
        fields = q, k, v, -self.rate * step, strength
        return _Tokens(*(x.reshape(len(x), spec.heads, -1).transpose(0, 1) for x in fields))

    def _run_block(
        self, columns: Tensor, states: Tensor, block: _Tokens, carried: Tensor | None
    ) -> Tensor:
        """Stores the block's states, and returns each row's: `[heads, rows, keys, values]`."""
        earlier = columns[state_plan.EARLIER]
        rows = torch.arange(len(earlier), device=earlier.device)
        distance = rows[:, None] - rows
        sees = (distance >= 0) & (distance <= earlier[:, None])

        slots = states[columns[state_plan.SOURCE]].transpose(0, 1)
        slots = torch.where(columns[state_plan.SOURCE, :, None] != 0, slots, 0)
        in_replay = self._replayed(slots, columns[state_plan.REPLAY_SNAPSHOT_AFTER])
        initial = self._replayed(slots, columns[state_plan.REPLAYED])
        if carried is not None:
            initial = torch.where((earlier > rows)[:, None, None], carried, initial)

        # How much is left at a row: of its initial matrix, and of each earlier row's update.
        log_decay = block.log_decay
        left_of_initial = (log_decay.transpose(1, 2) * sees).sum(-1, keepdim=True).exp()
        left_of_row = (log_decay * (distance > 0)).cumsum(1).exp() * sees

        updates = block.strength * block.v
        if self.spec.delta_rule:
            predicted = left_of_initial * (block.k[..., None, :] @ initial)[..., 0, :]
            overlaps = block.k @ block.k.transpose(1, 2) * left_of_row * (distance > 0)
            mixing = _unit_triangular_inverse(block.strength * overlaps)
            updates = mixing @ (updates - block.strength * predicted)

        keys = left_of_row[..., None, :] * block.k.transpose(1, 2)[:, None]
        added = (keys.flatten(1, 2) @ updates).reshape(initial.shape)
        matrices = left_of_initial[..., None] * initial + added

        self._store(columns, states, in_replay, initial, matrices)
        self._log(columns, states, torch.cat([log_decay, block.k, updates], dim=-1))
        return matrices

    def _replayed(self, slots: Tensor, counts: Tensor) -> Tensor:
        """The matrices of slots, `[heads, rows, values]`, after so many tokens of their logs."""
        spec = self.spec
        matrices = slots[..., : spec.matrix_values].reshape(*slots.shape[:2], spec.key_size, -1)
        log_rows = (slots.shape[-1] - spec.matrix_values) // spec.entry_values
        if not log_rows:
            return matrices

        log = slots[..., spec.matrix_values : spec.matrix_values + log_rows * spec.entry_values]
        log = log.reshape(*slots.shape[:2], log_rows, -1)
        entries = torch.arange(log_rows, device=slots.device)
        log = torch.where((entries < counts[:, None])[..., None], log, 0)
        log_decay, keys, updates = log.split_with_sizes([1, spec.key_size, spec.value_size], -1)

        left_of_entry = (log_decay * (entries[:, None] > entries)).sum(-2, keepdim=True).exp()
        added = (keys.transpose(-1, -2) * left_of_entry) @ updates
        return log_decay.sum(-2, keepdim=True).exp() * matrices + added

    def _store(
        self, columns: Tensor, states: Tensor, in_replay: Tensor, initial: Tensor, after: Tensor
    ) -> None:
        """Every row stores something, but most of them in slot 0."""
        is_first = columns[state_plan.EARLIER] == 0
        settled_rows = columns[state_plan.SETTLED] - columns[state_plan.REPLAYED]
        settles_before = is_first & (settled_rows == 0)
        settles_after = columns[state_plan.EARLIER] + 1 == settled_rows
        settled = torch.where(settles_before[:, None, None], initial, after)

        for slots, matrices in (
            (columns[state_plan.SNAPSHOT], after),
            (columns[state_plan.REPLAY_SNAPSHOT] * is_first, in_replay),
            (columns[state_plan.TARGET] * (settles_before | settles_after), settled),
        ):
            states[slots, :, : self.spec.matrix_values] = matrices.flatten(2).transpose(0, 1)

    def _log(self, columns: Tensor, states: Tensor, entries: Tensor) -> None:
        spec = self.spec
        if states.shape[-1] < spec.matrix_values + spec.entry_values:
            return
        in_run = columns[state_plan.REPLAYED] + columns[state_plan.EARLIER]
        index = in_run - columns[state_plan.SETTLED]
        slots = columns[state_plan.TARGET] * (index >= 0)

        starts = spec.matrix_values + index.clamp(min=0) * spec.entry_values
        values = starts[:, None] + torch.arange(spec.entry_values, device=states.device)
        heads = torch.arange(spec.heads, device=states.device)
        states.index_put_((slots[:, None], heads[:, None, None], values), entries)


def _unit(x: Tensor) -> Tensor:
    return x * torch.rsqrt((x * x).sum(-1, keepdim=True) + UNIT_EPS)


def _unit_triangular_inverse(below: Tensor) -> Tensor:
    """The inverse of the identity plus a strictly lower matrix, by diagonal blocks that double."""
    index = torch.arange(below.shape[-1], device=below.device)
    inverse = (index[:, None] == index).float().expand(below.shape)
    size = 1
    while size < len(index):
        block = index // size
        joins_two = (block[:, None] == block + 1) & (block % 2 == 0)
        inverse = inverse - inverse @ (below * joins_two) @ inverse
        size *= 2
    return inverse
