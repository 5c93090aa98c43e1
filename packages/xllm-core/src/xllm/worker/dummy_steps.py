"""Made-up steps, which a worker runs before it serves."""

from itertools import accumulate

import numpy as np

from xllm.backend import StepLimits, StepShape, ceil_div
from xllm.backend.graphs import DRAFT_STATES
from xllm.backend.state_plan import STATE_PLAN, stateless_plan
from xllm.engine.cache.tables import batch_layout
from xllm.engine.commands import NO_ROWS, NamedRows, Step
from xllm.models.model import Model

_NOTHING_CARRIED = np.zeros((2, 0), np.int32)


def scratch_step(model: Model, limits: StepLimits, shape: StepShape) -> Step:
    """A step whose sequences lie wholly in the scratch page. A prompt that is too long is cut."""
    counts = [1] * shape.decodes
    for tokens in shape.prefills:
        counts += [min(left, limits.context) for left in range(tokens, 0, -limits.context)]
    ends = [max(min(shape.context, limits.context), counts[0]), *counts[1:]]

    page_starts = [0, *accumulate(ceil_div(end, limits.page_size) for end in ends)]
    pages = np.zeros(page_starts[-1], np.int32)
    layout = batch_layout([0, *accumulate(counts)], ends, page_starts, pages, limits.page_size)

    tokens_in = np.arange(shape.tokens, dtype=np.int32) % model.vocab_size
    layouts = [layout] * len(model.cache.attentions)
    return Step(tokens_in, layout.positions, layouts, _NOTHING_CARRIED, _no_states(model, counts))


def sequence_step(model: Model, page_size: int, tokens: list[int], end: int) -> Step:
    """A step with the last tokens of a sequence of length `end`, in a real page of each group."""
    pools = model.cache.group_pools
    pages = [pools[: group + 1].count(pool) for group, pool in enumerate(pools)]
    layouts = [
        batch_layout([0, len(tokens)], [end], [0, 1], np.array([page], np.int32), page_size)
        for page in pages
    ]
    named = _no_states(model, [len(tokens)])
    return Step(np.array(tokens, np.int32), layouts[0].positions, layouts, _NOTHING_CARRIED, named)


def _no_states(model: Model, counts: list[int]) -> dict[str, NamedRows]:
    if DRAFT_STATES in model.named_inputs:
        return {DRAFT_STATES: NO_ROWS}
    if STATE_PLAN not in model.named_inputs:
        return {}
    plan = stateless_plan(counts)
    return {STATE_PLAN: NamedRows(np.arange(len(plan)), plan)}
