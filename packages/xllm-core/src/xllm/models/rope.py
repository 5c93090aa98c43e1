"""The rotary embedding's angles, and the order of channels that lets one op serve every variant.

The op turns channel `i` of a head with channel `i + size / 2`. A checkpoint that pairs neighbours,
or turns only some channels, has its projections reordered at load; channels that do not turn get
the angle 0. Queries and keys are reordered alike, so their products do not change.
"""

from typing import Any

import torch
from torch import Tensor
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

from xllm.errors import CheckpointError

# `dynamic` changes its frequencies as a sequence grows, which would outdate cached keys.
_SCHEMES = ("default", "linear", "llama3", "yarn", "longrope")


def rope_kinds(config: Any) -> list[str | None]:
    """For each layer, which of the config's sets of parameters it uses; `None` if there is only one."""
    return (
        [None] * config.num_hidden_layers
        if "rope_type" in config.rope_parameters
        else list(config.layer_types)
    )


def usual_context(config: Any) -> int:
    """LongRoPE has other frequencies past its original length, and one engine can use only one set."""
    if config.rope_parameters.get("rope_type") == "longrope":
        return int(config.rope_parameters["original_max_position_embeddings"])
    return int(config.max_position_embeddings)


def rope_table(config: Any, size: int, positions: int, kind: str | None = None) -> Tensor:
    """`[positions, size]`: cosines, then sines."""
    parameters, turning = (
        config.rope_parameters[kind] if kind else config.rope_parameters,
        _turning(config, size),
    )
    scheme = parameters["rope_type"]
    if scheme not in _SCHEMES:
        raise CheckpointError(
            f"RoPE scaling {scheme!r} is not supported; these are: {', '.join(_SCHEMES)}"
        )
    if scheme == "default":
        frequencies, gain = (
            1.0 / parameters["rope_theta"] ** (torch.arange(0, turning, 2).float() / turning),
            1.0,
        )
    else:
        frequencies, gain = ROPE_INIT_FUNCTIONS[scheme](config, seq_len=positions, layer_type=kind)
    angles, table = (
        torch.outer(torch.arange(positions).float(), frequencies),
        torch.zeros(positions, 2, size // 2),
    )
    table[:, 0, turning // 2 :] = 1
    torch.cos(angles, out=table[:, 0, : turning // 2]).mul_(gain)
    torch.sin(angles, out=table[:, 1, : turning // 2]).mul_(gain)
    return table.flatten(1)


def channel_order(config: Any, size: int, heads: int, *, interleaved: bool) -> Tensor:
    """For each channel of these heads as the op wants them, the checkpoint's channel."""
    turning, channels = _turning(config, size), torch.arange(size)
    pairs = channels[:turning].view(-1, 2).T if interleaved else channels[:turning].view(2, -1)
    order = torch.cat([pairs, channels[turning:].view(2, (size - turning) // 2)], dim=1).flatten()
    return (torch.arange(heads)[:, None] * size + order).flatten()


def _turning(config: Any, size: int) -> int:
    return int(size * config.rope_parameters.get("partial_rotary_factor", 1))
