"""The angles of the rotary embedding."""

from typing import Any

import torch
from torch import Tensor
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

from xllm.errors import CheckpointError

# The others change their frequencies as a sequence grows, which would outdate cached keys.
_SCHEMES = ("default", "linear", "llama3", "yarn")


def rope_table(config: Any, head_size: int, positions: int) -> Tensor:
    """`[positions, head_size]`: cosines, then sines."""
    scheme = config.rope_parameters["rope_type"]
    if scheme not in _SCHEMES:
        raise CheckpointError(f"RoPE scaling {scheme!r} is not supported; these are: {', '.join(_SCHEMES)}")
    if config.rope_parameters.get("partial_rotary_factor", 1) != 1:
        raise CheckpointError("RoPE on part of a head (partial_rotary_factor) is not supported")
    if scheme == "default":
        exponents = torch.arange(0, head_size, 2, dtype=torch.float32) / head_size
        frequencies, gain = 1.0 / config.rope_parameters["rope_theta"] ** exponents, 1.0
    else:
        frequencies, gain = ROPE_INIT_FUNCTIONS[scheme](config)
    angles = torch.outer(torch.arange(positions, dtype=torch.float32), frequencies)
    return torch.cat([angles.cos(), angles.sin()], dim=-1) * gain
