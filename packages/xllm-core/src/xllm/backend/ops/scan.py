"""Linear attention with a decaying state: Mamba-2's selective scan, and the gated delta rule.

Each head has a matrix `S`, `[key_size, value_size]`. For each token:

    step = clamp(softplus(step_input + step_bias))
    S = exp(-rate * step) * S
    update = step * v                            # Mamba-2, whose C, B and x are q, k and v
    update = sigmoid(beta) * (v - k @ S)         # the delta rule, with q and k of length 1
    S = S + outer(k, update)
    out = q @ S + skip * v                       # the delta rule divides q by sqrt(key_size)

So a log needs only each token's decay, key and update.
"""

import math
from collections.abc import Iterator
from typing import Any

from attrs import evolve, frozen
from torch import Tensor

from xllm.backend.cases import Call, Case, CaseData
from xllm.backend.device import Target
from xllm.backend.op import OpSpec
from xllm.backend.ops.recurrence import CASE_LOG_ROWS, Recurrence, prompt_call, steps_call

UNIT_EPS = 1e-6
"""Added to the squared length of a query or key before it is made 1."""


@frozen(kw_only=True)
class ScanSpec(OpSpec[Recurrence]):
    """A `Recurrence` with the inputs `q`, `k`, `v`, `step` and `beta`.

    `q` and `k` are `[rows, key_heads * key_size]`, and consecutive heads share a key head. `v` and
    the output are `[rows, heads * value_size]`. `step` and `beta` are `[rows, heads]`. Its weights
    `rate`, `step_bias` and `skip` are float32, `[heads]`.
    """

    name = "scan"

    heads: int
    key_heads: int
    key_size: int
    value_size: int
    delta_rule: bool
    """If not, `beta` is ignored."""
    step_limits: tuple[float, float] = (0.0, math.inf)

    @property
    def matrix_values(self) -> int:
        return self.key_size * self.value_size

    @property
    def entry_values(self) -> int:
        """Of one token in a head's log."""
        return 1 + self.key_size + self.value_size

    def slot_shape(self, log_rows: int) -> tuple[int, ...]:
        """Each head starts on a multiple of 64 bytes."""
        values = self.matrix_values + log_rows * self.entry_values
        return self.heads, math.ceil(values / 16) * 16

    def reference(
        self, target: Target, rate: Tensor, step_bias: Tensor, skip: Tensor
    ) -> Recurrence:
        from xllm.backend.reference.scan import BlockScan

        return BlockScan(target, self, rate, step_bias, skip)

    def probe(self, data: CaseData, rows: int, **weights: Any) -> Iterator[Call]:
        if rows == 1:  # the steps have rows of their own
            yield steps_call(data, self.slot_shape(CASE_LOG_ROWS), *self.input_widths)

    @classmethod
    def cases(cls, data: CaseData) -> Iterator[Case]:
        odd = cls(heads=4, key_heads=2, key_size=21, value_size=19, delta_rule=True)
        even = cls(heads=1, key_heads=1, key_size=32, value_size=32, delta_rule=False)
        specs = {
            "the delta rule": odd,
            "Mamba-2 with limits": evolve(even, step_limits=(0.3, 1.5)),
        }
        for name, spec in specs.items():
            call = steps_call(data, spec.slot_shape(CASE_LOG_ROWS), *spec.input_widths)
            yield Case(name, spec, spec.random_weights(data), [call])

    @classmethod
    def benchmark(cls, data: CaseData) -> Case:
        spec = cls(heads=16, key_heads=16, key_size=128, value_size=128, delta_rule=True)
        call = prompt_call(data, 64, spec.slot_shape(0), *spec.input_widths)
        return Case("64 rows", spec, spec.random_weights(data), [call])

    @property
    def input_widths(self) -> tuple[int, ...]:
        keys = self.key_heads * self.key_size
        return keys, keys, self.heads * self.value_size, self.heads, self.heads

    def random_weights(self, data: CaseData) -> dict[str, Tensor]:
        """Some heads remember all of a case's tokens, and others hardly one."""
        return {
            "rate": (data.random(self.heads, scale=2) - 3).exp(),
            "step_bias": data.random(self.heads),
            "skip": data.random(self.heads, scale=0.1),
        }
