"""The scan's chunks, against the reference."""

import pytest
import torch

from xllm.backend.ops.scan import ScanSpec
from xllm.backend.state_plan import stateless_plan

ROWS = 70
SPEC = ScanSpec(heads=1, key_heads=1, key_size=128, value_size=16, delta_rule=True)


@pytest.mark.parametrize(("dtype", "tolerance"), [("float32", 1e-5), ("bfloat16", 0.02)])
def test_a_prompt_of_nearly_equal_keys_that_never_decay(comparison_for, dtype, tolerance):
    """The hardest case for the inverse of a chunk's triangular matrix."""
    comparison = comparison_for(dtype)
    data = comparison.data
    weights = SPEC.random_weights(data) | {"rate": torch.zeros(1)}
    q, k, v, step, beta = (data.random(ROWS, width) for width in SPEC.input_widths)
    k[:, 8:] = k[0, 8:].clone()
    inputs = q, k, v, step, torch.full_like(beta, 4)
    plan = torch.from_numpy(stateless_plan([ROWS]))
    states = torch.zeros(1, *SPEC.slot_shape(0))

    expected, _ = SPEC.reference(data.host, **weights)(plan, states, *inputs)
    scan = comparison.backend.make(SPEC, **weights)
    [got] = comparison.run(
        lambda plan, states, *rows: scan(plan, states.float(), *rows)[0], plan, states, *inputs
    )

    comparison.compare_rows(got, expected, tolerance)
