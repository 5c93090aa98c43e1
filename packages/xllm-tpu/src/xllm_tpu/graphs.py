"""Graph capture: `jax.jit` compiles the step once for each bucket, with the KV cache donated."""

from typing import Any

import jax
import numpy as np
from torch import nn
from torch.func import functional_call

from xllm.backend import BatchLayout, Bucket, StepFunction, StepInputs, StepOutputs
from xllm.backend.accelerator import power_above
from xllm_tpu.bridge import to_jax, to_torch


def trace(model: nn.Module, inputs: StepInputs) -> tuple[Any, dict[str, Any]]:
    """The step as a JAX function, and the model's weights.

    They are its first argument, so that no compiled program holds a copy of them.
    """

    def step(weights: dict[str, Any], tokens: Any, positions: Any, plan: Any, caches: Any) -> Any:
        traced = StepInputs(to_torch(tokens), to_torch(positions), plan, caches, len(inputs.tokens))
        buffers = jax.tree.map(to_torch, weights)
        hidden, caches = functional_call(model, buffers, (traced,), tie_weights=False)
        return to_jax(hidden), caches

    weights = {name: to_jax(buffer) for name, buffer in model.named_buffers()}
    return jax.jit(step, donate_argnames="caches"), weights


def arguments(inputs: StepInputs) -> tuple[Any, ...]:
    """What the traced function takes after the weights."""
    return to_jax(inputs.tokens), to_jax(inputs.positions), inputs.plan, inputs.caches


class JitGraphs:
    """Compiled steps. Buckets are coarse, since each costs seconds to compile."""

    def bucket(self, layout: BatchLayout) -> Bucket:
        """The variant is the shape of the page table."""
        tokens = power_above(layout.tokens, least=16)
        most_pages = int(np.diff(layout.page_starts).max())
        table_rows = min(power_above(layout.sequences, 4, least=16), tokens)
        table_width = power_above(most_pages, 4, least=16)
        return Bucket(tokens, (table_rows, table_width))

    def capture(self, step: StepFunction, inputs: StepInputs, bucket: Bucket) -> StepFunction:
        assert isinstance(step, nn.Module)
        function, weights = trace(step, inputs)
        # Compiled ahead of time, a program refuses other shapes where `jit` would compile again.
        program = function.lower(weights, *arguments(inputs)).compile()

        def replay(inputs: StepInputs) -> StepOutputs:
            hidden, caches = program(weights, *arguments(inputs))
            return StepOutputs(to_torch(hidden), caches)

        return replay
