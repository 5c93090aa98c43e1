"""What the recurrent mixers share: the specs of their states, and their ops' weights."""

import torch
from attrs import evolve, frozen
from torch import Tensor

from xllm.backend.ops.recurrence import Recurrence
from xllm.backend.ops.scan import ScanSpec
from xllm.backend.ops.short_conv import ShortConvSpec
from xllm.errors import CheckpointError
from xllm.models.builder import Builder
from xllm.models.sharding import Shard, Split
from xllm.models.spec import StateSpec

CONV_STATE = 0
SCAN_STATE = 1


@frozen
class ConvState(StateSpec):
    """The state of a short convolution."""

    conv: ShortConvSpec

    def shapes(self, log_rows: int) -> list[tuple[int, ...]]:
        return [self.conv.slot_shape(log_rows)]

    def on_rank(self, shard: Shard) -> "ConvState":
        return ConvState(evolve(self.conv, channels=len(shard.channels(self.conv.channels))))


@frozen
class ScanState(StateSpec):
    """The states of a scan, and of the convolution over its queries, keys and values before it."""

    scan: ScanSpec
    taps: int

    @property
    def conv(self) -> ShortConvSpec:
        q, k, v, *_ = self.scan.input_widths
        return ShortConvSpec(channels=q + k + v, taps=self.taps, silu=True)

    def shapes(self, log_rows: int) -> list[tuple[int, ...]]:
        return [self.conv.slot_shape(log_rows), self.scan.slot_shape(log_rows)]

    def on_rank(self, shard: Shard) -> "ScanState":
        heads, key_heads = shard.heads(self.scan.heads, self.scan.key_heads)
        return evolve(self, scan=evolve(self.scan, heads=len(heads), key_heads=len(key_heads)))


def require_activation(model_type: str, found: str, *known: str) -> None:
    if found not in known:
        raise CheckpointError(
            f"a {model_type} model with the activation {found!r} is not supported, only {known[0]}"
        )


def short_conv(
    build: Builder, name: str, spec: ShortConvSpec, channels: Split, *, bias: bool
) -> Recurrence:
    """Over this rank's channels, for which the spec is."""
    whole = build.read({f"{name}.weight": channels.length}, 1, spec.taps, dtype=torch.float32)
    weight = torch.cat([whole[run.start : run.stop, 0] for run in channels.held])
    biases = floats(build, f"{name}.bias", channels) if bias else torch.zeros(len(channels))
    return build.backend.make(spec, weight=weight, bias=biases)


def scan(build: Builder, spec: ScanSpec, heads: Split, *, skip: str | None) -> Recurrence:
    """Over this rank's heads, for which the spec is."""
    return build.backend.make(
        spec,
        rate=floats(build, "A_log", heads).exp(),
        step_bias=floats(build, "dt_bias", heads),
        skip=floats(build, skip, heads) if skip else torch.zeros(len(heads)),
    )


def floats(build: Builder, name: str, size: Split) -> Tensor:
    return build.read({name: size}, dtype=torch.float32)
