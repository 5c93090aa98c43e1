"""The forward pass at load that shows each quantized projection how large its inputs are.

Random tokens serve as well as text does, and favour no language. What counts is to have several
sequences, since a first token gives some channels massive activations.
"""

import numpy as np
import torch

from xllm.backend import StepInputs
from xllm.backend.graphs import GroupPlans
from xllm.backend.state_plan import STATE_PLAN, stateless_plan
from xllm.models.model import Model
from xllm.worker.selfcheck.attention import Steps, step_layouts

_SEQUENCES = 4
_TOKENS = 16


def calibrate(model: Model, page_size: int) -> None:
    """Run one step on a throw-away cache. The model must be on the host."""
    cache = model.cache
    length = min(_TOKENS, cache.max_context)
    pages, [layout] = step_layouts(Steps([(length,) * _SEQUENCES]), page_size)

    # Tokenizers number the frequent tokens first, so ids are drawn by Zipf's law.
    exponents = np.random.RandomState(0).random_sample(layout.tokens)
    tokens = (model.vocab_size**exponents).astype(np.int32) - 1

    with torch.no_grad(), cache.backend.stream.scope():
        plans = [attention.plan(layout, None) for attention in cache.attentions]
        inputs = StepInputs(
            torch.from_numpy(tokens),
            torch.tensor(layout.positions),
            plans[0] if len(plans) == 1 else GroupPlans(tuple(plans)),
            cache.allocate(pages),
            layout.tokens,
            {STATE_PLAN: torch.from_numpy(stateless_plan([length] * _SEQUENCES))},
        )
        model(inputs)
