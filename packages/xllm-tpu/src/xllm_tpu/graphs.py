"""Graph capture: the step is compiled by `jax.jit` once for each bucket, with the KV cache donated."""

from typing import Any

import jax
import numpy as np
from torch import nn
from torch.func import functional_call

from xllm.backend import BatchLayout, Bucket, StepFunction, StepInputs, StepOutputs
from xllm.backend.accelerator import power_above
from xllm_tpu.bridge import to_jax, to_torch


def trace(model: nn.Module, inputs: StepInputs) -> tuple[Any, dict[str, Any]]:
    """The step as a JAX function, and the weights, which are its first argument so that no program holds a copy."""

    def step(weights: dict[str, Any], tokens: Any, positions: Any, plan: Any, caches: Any) -> Any:
        traced = StepInputs(to_torch(tokens), to_torch(positions), plan, caches, len(inputs.tokens))
        hidden, caches = functional_call(
            model, jax.tree.map(to_torch, weights), (traced,), tie_weights=False
        )
        return to_jax(hidden), caches

    weights = {name: to_jax(buffer) for name, buffer in model.named_buffers()}
    return jax.jit(step, donate_argnames="caches"), weights


def arguments(inputs: StepInputs) -> tuple[Any, ...]:
    return to_jax(inputs.tokens), to_jax(inputs.positions), inputs.plan, inputs.caches


class JitGraphs:
    """Buckets are coarse, since each costs seconds. The variant is the shape of the page table."""

    def bucket(self, layout: BatchLayout) -> Bucket:
        tokens, width = power_above(layout.tokens, least=16), int(np.diff(layout.page_starts).max())
        return Bucket(
            tokens,
            (
                min(power_above(layout.sequences, 4, least=16), tokens),
                power_above(width, 4, least=16),
            ),
        )

    def capture(self, step: StepFunction, inputs: StepInputs, bucket: Bucket) -> StepFunction:
        assert isinstance(step, nn.Module)
        function, weights = trace(step, inputs)
        program = function.lower(
            weights, *arguments(inputs)
        ).compile()  # refuses other shapes; it never recompiles

        def replay(inputs: StepInputs) -> StepOutputs:
            hidden, caches = program(weights, *arguments(inputs))
            return StepOutputs(to_torch(hidden), caches)

        return replay
