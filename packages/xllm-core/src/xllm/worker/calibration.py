"""The forward pass at load that shows quantized projections and KV caches their channels' sizes.

Random tokens serve as well as text does, and favour no language. What counts is to have several
sequences, since a first token gives some channels massive activations.
"""

from contextlib import ExitStack
from typing import Any, cast

import numpy as np
import torch
from numpy.typing import NDArray

from xllm.backend import StepInputs
from xllm.backend.graphs import DRAFT_STATES, GroupPlans
from xllm.backend.state_plan import STATE_PLAN, stateless_plan
from xllm.config import EngineConfig
from xllm.models.heads.base import DraftHead
from xllm.models.model import Model
from xllm.worker.selfcheck.attention import Steps, step_layouts

_SEQUENCES = 4
_TOKENS = 16


def calibration_tokens(vocab_size: int, count: int) -> NDArray[np.int32]:
    """Tokenizers number the frequent tokens first, so ids are drawn by Zipf's law."""
    exponents = np.random.RandomState(0).random_sample(count)
    return (vocab_size**exponents).astype(np.int32) - 1


def calibrate(
    model: Model, config: EngineConfig, *, for_weights: bool, target: Model | None = None
) -> None:
    """Run one step on a throw-away cache, if anything needs it. The model must be on the host.

    A draft head gets its states from such a step of its `target`.
    """
    attentions: list[Any] = model.cache.attentions
    uncalibrated = [each for each in attentions if getattr(each, "needs_calibration", False)]
    if not uncalibrated and not for_weights:
        return

    has_int8_cache = config.kv_cache_dtype == "int8"
    sequences = _SEQUENCES if for_weights or has_int8_cache else 1  # 16 bits forgive a rough guess
    with torch.no_grad(), model.cache.backend.stream.scope(), ExitStack() as calibrating:
        for attention in uncalibrated:
            calibrating.enter_context(attention.calibration())
        inputs = _random_step(model, config, sequences)
        if target:
            target_states = target(_random_step(target, config, sequences)).hidden
            states = cast(DraftHead, model).first_state(target_states)
            inputs = inputs._replace(named={DRAFT_STATES: states})

        hidden = model(inputs).hidden
        if for_weights:
            model.logits(hidden)


def _random_step(model: Model, config: EngineConfig, sequences: int) -> StepInputs:
    cache = model.cache
    length = min(_TOKENS, cache.max_context)
    pages, [layout] = step_layouts(Steps([(length,) * sequences]), cast(int, config.block_size))

    # Over a whole context, RoPE turns a huge channel of the keys into its partner.
    spacing = cache.max_context // length if config.kv_cache_dtype == "int8" else 1
    tokens = calibration_tokens(model.vocab_size, layout.tokens)

    plans = [attention.plan(layout, None) for attention in cache.attentions]
    return StepInputs(
        torch.from_numpy(tokens),
        torch.from_numpy(layout.positions * spacing),
        plans[0] if len(plans) == 1 else GroupPlans(tuple(plans)),
        cache.allocate(pages),
        layout.tokens,
        {STATE_PLAN: torch.from_numpy(stateless_plan([length] * sequences))},
    )
