"""What the ops with a recurrent state have in common."""

from collections.abc import Callable
from typing import Protocol

import torch
from torch import Tensor

from xllm.backend.cases import Call, CaseData
from xllm.backend.state_plan import Run, Snapshot, state_plan

CASE_LOG_ROWS = 3
_CASE_SLOTS = 10

# A run is: rows, source, replayed, target, settled.
_CASE_STEPS = [
    # Prompts, one of them with snapshots.
    state_plan(
        [Run(19, 0, 0, 1, 19), Run(1, 0, 0, 2, 1), Run(5, 0, 0, 3, 5)],
        [Snapshot(0, 2, 4), Snapshot(0, 19, 5)],
    ),
    # Draft tokens, prefix hits, and padding.
    state_plan(
        [
            Run(4, 1, 0, 1, 1),
            Run(2, 4, 0, 6, 2),
            Run(3, 4, 0, 7, 1),
            Run(1, 5, 0, 8, 0),
            Run(1, 0, 0, 0, 0),
        ]
    ),
    # Some draft tokens were accepted, or all. The last sequence adds to its log.
    state_plan([Run(1, 1, 2, 1, 2), Run(2, 7, 2, 7, 3), Run(1, 8, 1, 8, 0)], [Snapshot(0, 1, 9)]),
    state_plan([Run(2, 1, 1, 1, 0), Run(1, 9, 0, 9, 1), Run(1, 7, 0, 7, 1), Run(1, 8, 2, 8, 3)]),
    state_plan([Run(1, 2, 0, 2, 1), Run(35, 1, 3, 1, 38), Run(1, 3, 0, 3, 1), Run(1, 6, 0, 6, 1)]),
    state_plan([Run(1, 1, 0, 1, 1), Run(2, 0, 0, 4, 2), Run(1, 7, 0, 7, 1), Run(1, 8, 0, 8, 1)]),
]


class Recurrence(Protocol):
    """An op that carries a state from token to token, as `backend.state_plan` describes."""

    def __call__(self, plan: Tensor, states: Tensor, /, *inputs: Tensor) -> tuple[Tensor, Tensor]:
        """The output, a row for each of the inputs', and the states.

        `states` is float32 and contiguous, with the spec's `slot_shape` after its first axis. It
        starts out as anything, and what a slot holds where is the op's own affair.
        """


def steps_call(data: CaseData, slot_shape: tuple[int, ...], *widths: int) -> Call:
    """Steps that use every part of a state plan, on random inputs of these widths."""
    return _call(data, [torch.from_numpy(plan) for plan in _CASE_STEPS], slot_shape, widths)


def prompt_call(data: CaseData, rows: int, slot_shape: tuple[int, ...], *widths: int) -> Call:
    plan = state_plan([Run(rows, source=0, replayed=0, target=1, settled=rows)])
    return _call(data, [torch.from_numpy(plan)], slot_shape, widths)


def _call(
    data: CaseData, plans: list[Tensor], slot_shape: tuple[int, ...], widths: tuple[int, ...]
) -> Call:
    sizes = [len(plan) for plan in plans]

    def in_steps(op: Recurrence) -> Callable[..., Tensor]:
        def run(*arrays: Tensor) -> Tensor:
            shape = (_CASE_SLOTS, *slot_shape)
            states = torch.full(shape, torch.nan, dtype=torch.float32, device=arrays[0].device)
            outputs = []
            for plan, *inputs in zip(*(x.split_with_sizes(sizes) for x in arrays), strict=True):
                out, states = op(plan, states, *inputs)
                outputs.append(out)
            return torch.cat(outputs)

        return run

    inputs = [data.random(sum(sizes), width) for width in widths]
    return Call((torch.cat(plans), *inputs), strided=True, through=in_steps)
