"""Graph capture: `jax.jit` compiles the step once for each bucket, with the KV cache donated."""

import sys
from typing import Any

import jax
import numpy as np
from torch import Tensor, nn
from torch.func import functional_call

from xllm.backend import (
    BatchLayout,
    Bucket,
    StepFunction,
    StepInputs,
    StepLimits,
    StepOutputs,
    StepShape,
)
from xllm.backend.accelerator import power_above
from xllm_tpu.bridge import to_jax, to_torch

_LEAST_TOKENS = 16


def trace(model: nn.Module, inputs: StepInputs) -> tuple[Any, dict[str, Any]]:
    """The step as a JAX function, and the model's weights.

    They are its first argument, so that no compiled program holds a copy of them.
    """

    def step(weights: dict[str, Any], arrays: Any, plan: Any, caches: Any) -> Any:
        tokens, positions, named = jax.tree.map(to_torch, arrays)
        traced = StepInputs(tokens, positions, plan, _wrapped(caches, inputs), len(tokens), named)
        buffers = jax.tree.map(to_torch, weights)
        hidden, caches = functional_call(model, buffers, (traced,), tie_weights=False)
        return to_jax(hidden), _unwrapped(caches)

    weights = {name: to_jax(buffer) for name, buffer in model.named_buffers()}
    return jax.jit(step, donate_argnames="caches"), weights


def arguments(inputs: StepInputs) -> tuple[Any, ...]:
    """What the traced function takes after the weights."""
    arrays = jax.tree.map(to_jax, (inputs.tokens, inputs.positions, dict(inputs.named)))
    return arrays, inputs.plan, _unwrapped(inputs.caches)


def _unwrapped(caches: list[Any]) -> list[Any]:
    """Attention's caches are arrays already, but a recurrent state is a tensor."""
    return [to_jax(cache) if isinstance(cache, Tensor) else cache for cache in caches]


def _wrapped(arrays: list[Any], like: StepInputs) -> list[Any]:
    pairs = zip(arrays, like.caches, strict=True)
    return [to_torch(array) if isinstance(old, Tensor) else array for array, old in pairs]


class JitGraphs:
    """Compiled steps. Buckets are coarse, since each costs seconds to compile."""

    takes_named_inputs = True
    takes_encoders = True
    max_graphs = sys.maxsize  # an eager step would compile each of its ops instead

    def bucket(self, layout: BatchLayout) -> Bucket:
        """The variant is the shape of the page table."""
        tokens = power_above(layout.tokens, least=_LEAST_TOKENS)
        most_pages = int(np.diff(layout.page_starts).max())
        table_rows = min(power_above(layout.sequences, 4, least=16), tokens)
        table_width = power_above(most_pages, 4, least=16)
        return Bucket(tokens, (table_rows, table_width))

    def warm_up_shapes(self, limits: StepLimits) -> list[StepShape]:
        """Decoding, and one prompt, for each size of step. Longer tables compile on first use."""
        powers = [_LEAST_TOKENS << shift for shift in range(limits.tokens.bit_length())]
        decodes = sorted({min(power, limits.sequences) for power in powers})
        prompts = sorted({min(power, limits.tokens, limits.context) for power in powers})
        return [*map(StepShape, decodes), *(StepShape(0, (length,)) for length in prompts)]

    def capture(self, step: StepFunction, inputs: StepInputs, bucket: Bucket) -> StepFunction:
        assert isinstance(step, nn.Module)
        function, weights = trace(step, inputs)
        # Compiled ahead of time, a program refuses other shapes where `jit` would compile again.
        program = function.lower(weights, *arguments(inputs)).compile()
        buffers = dict(step.named_buffers())

        def replay(inputs: StepInputs) -> StepOutputs:
            # Read anew each time, since loading a LoRA adapter replaces arrays.
            latest = {name: to_jax(buffer) for name, buffer in buffers.items()}
            hidden, caches = program(latest, *arguments(inputs))
            return StepOutputs(to_torch(hidden), _wrapped(caches, inputs))

        return replay
