"""The rotary embedding's angles, and the order of channels that lets one op serve every variant.

The op rotates channel `i` of a head with channel `i + size / 2`. A checkpoint that pairs
neighbours, or rotates only some channels, has its projections reordered at load; channels that do
not rotate get the angle 0. Queries and keys are reordered alike, so their products do not change.
"""

from typing import Any

import torch
from torch import Tensor

from xllm.checkpoint.saved import derived
from xllm.errors import CheckpointError
from xllm.models.spec import RotarySpec, rope_parameters

# `dynamic` changes its frequencies as a sequence grows, which would outdate cached keys.
_SCHEMES = ("default", "linear", "llama3", "yarn", "longrope", "proportional")


def longest_context(config: Any) -> int:
    """The most that `max_model_len` may be.

    YaRN stretches the original context by its factor, whether or not a config has raised
    `max_position_embeddings` to match.
    """
    declared = int(config.max_position_embeddings)
    rope = rope_parameters(config)
    if rope.get("rope_type") != "yarn" or not rope.get("factor"):
        return declared
    return max(declared, int(rope["original_max_position_embeddings"] * rope["factor"]))


def usual_context(config: Any) -> int:
    """The default of `max_model_len`.

    LongRoPE has other frequencies past its original length, and an engine can use only one set.
    """
    if rope_parameters(config).get("rope_type") == "longrope":
        return int(config.rope_parameters["original_max_position_embeddings"])
    return longest_context(config)


def rope_table(config: Any, spec: RotarySpec, positions: int) -> Tensor:
    """`[positions, head_size]`: cosines, then sines."""
    frequencies, gain = _frequencies(config, spec, positions)
    angles = torch.outer(torch.arange(positions).float(), frequencies)
    rotating_pairs = len(frequencies)

    table = torch.zeros(positions, 2, spec.head_size // 2)
    cos, sin = table.unbind(1)
    cos[:, rotating_pairs:] = 1
    torch.cos(angles, out=cos[:, :rotating_pairs]).mul_(gain)
    torch.sin(angles, out=sin[:, :rotating_pairs]).mul_(gain)
    return table.flatten(1)


def channel_order(config: Any, size: int, heads: int, *, interleaved: bool) -> Tensor:
    """For each channel of these heads as the op wants them, the checkpoint's channel."""
    count = _rotating_channels(config, size)
    rotating, fixed = torch.arange(size).split_with_sizes([count, size - count])
    halves = rotating.view(-1, 2).T if interleaved else rotating.view(2, -1)
    one_head = torch.cat([halves, fixed.view(2, len(fixed) // 2)], dim=1).flatten()
    head_starts = torch.arange(heads) * size
    return (head_starts[:, None] + one_head).flatten()


def _frequencies(config: Any, spec: RotarySpec, positions: int) -> tuple[Tensor, float]:
    """The frequency of each pair of channels, and the factor on cosines and sines."""
    parameters = config.rope_parameters
    if spec.layer_type:
        parameters = parameters[spec.layer_type]

    scheme = parameters["rope_type"]
    if scheme not in _SCHEMES:
        raise CheckpointError(
            f"RoPE scaling {scheme!r} is not supported; these are: {', '.join(_SCHEMES)}"
        )
    if scheme != "default":
        return _scaled_frequencies(config, scheme, spec.layer_type, positions)

    count = _rotating_channels(config, spec.head_size)
    exponents = torch.arange(0, count, 2).float() / count
    return 1.0 / parameters["rope_theta"] ** exponents, 1.0


def _scaled_frequencies(
    config: Any, scheme: str, layer_type: str | None, positions: int
) -> tuple[Tensor, float]:
    def compute(original: Any) -> tuple[list[float], float]:
        from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

        scaled = ROPE_INIT_FUNCTIONS[scheme]
        frequencies, gain = scaled(original, seq_len=positions, layer_type=layer_type)
        return frequencies.tolist(), gain

    frequencies, gain = derived(compute, config, layer_type, positions)
    return torch.tensor(frequencies, dtype=torch.float32), gain


def _rotating_channels(config: Any, size: int) -> int:
    rope = rope_parameters(config)
    if rope.get("rope_type") == "proportional":  # which gives its fixed channels the frequency 0
        return size
    return int(size * rope.get("partial_rotary_factor", 1))
