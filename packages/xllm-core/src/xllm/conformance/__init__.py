"""The conformance kit: every hook of a backend, checked against the reference.

`xllm backend check NAME` runs it. So can a test suite:

    @pytest.mark.parametrize("name", conformance.CHECKS)
    def test_conforms(name):
        result = conformance.check("acme", name)
        assert result.status != "failed", result.detail
"""

from collections.abc import Callable
from typing import Literal

from attrs import frozen

from xllm.backend.discovery import discover, select
from xllm.conformance import attention, device, model, ops, sampler
from xllm.conformance.context import CheckContext, Mismatch
from xllm.errors import describe

CHECKS: dict[str, Callable[[CheckContext], None]] = {
    "stream": device.check_stream,
    "memory_info": device.check_memory,
    "embedding": ops.check_embedding,
    "linear": ops.check_linear,
    "grouped_matmul": ops.check_grouped_matmul,
    "quantized": ops.check_quantized,
    "head_linear": ops.check_head_linear,
    "router": ops.check_router,
    "norm": ops.check_norm,
    "rope": ops.check_rope,
    "gated_activation": ops.check_gated_activation,
    "attention": attention.check_attention,
    "sampler": sampler.check_sampler,
    "model": model.check_model,
    "graphs": model.check_graphs,
}


@frozen
class Result:
    name: str
    status: Literal["passed", "fallen back", "failed"]
    error: float | None = None
    """The largest difference from the reference, relative to the size of its values."""
    speedup: float | None = None
    """The reference's time on the same device, over the plugin's."""
    detail: str = ""


def check(device: str, name: str, *, dtype: str = "auto", timed: bool = False) -> Result:
    """Run one of `CHECKS` on `NAME[:INDEX]`."""
    trial = CheckContext(*select(discover(), device), dtype, timed)
    if name not in ("model", "quantized") and name not in trial.backend.served:
        return Result(name, "fallen back")
    try:
        CHECKS[name](trial)
    except Mismatch as mismatch:
        return Result(name, "failed", trial.error, detail=f"{trial.case}: {mismatch}")
    except Exception as error:
        return Result(name, "failed", detail=f"{trial.case}: {describe(error)}")
    detail = f"declined: {'; '.join(trial.declined)}" if trial.declined else ""
    return Result(
        name, "passed" if trial.accepted else "fallen back", trial.error, trial.speedup, detail
    )
