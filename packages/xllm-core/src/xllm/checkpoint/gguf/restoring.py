"""Undoing what llama.cpp's converter does to a family's tensors.

Each function takes the model's settings, a tensor's key in Transformers, and what the file holds.
"""

import re
from collections.abc import Callable

import torch
from torch import Tensor

from xllm.checkpoint.gguf.settings import Settings
from xllm.checkpoint.quantize import Matrix, arranged, column_runs, widened

Restore = Callable[[Settings, str, Matrix], Matrix]


def as_stored(settings: Settings, key: str, matrix: Matrix) -> Matrix:
    return matrix


def restore_llama(settings: Settings, key: str, matrix: Matrix) -> Matrix:
    """There RoPE pairs neighbouring channels, and in Transformers the halves of a head."""

    def in_halves(rows: Tensor) -> Tensor:
        pairs = torch.unflatten(rows, 0, (-1, settings["head_dim"] // 2, 2))
        return pairs.transpose(1, 2).flatten(0, 2)

    return arranged(matrix, in_halves) if re.search(r"\.[qk]_proj\.", key) else matrix


def restore_gemma(settings: Settings, key: str, matrix: Matrix) -> Matrix:
    """There a norm's weight includes the 1 that the model adds."""
    return widened(matrix).float() - 1 if key.endswith("norm.weight") else matrix


def restore_qwen35(settings: Settings, key: str, matrix: Matrix) -> Matrix:
    """There DeltaNet's key heads take turns among the value heads. Here each has a run of them."""
    if key.endswith("shared_expert_gate.weight"):
        return widened(matrix).reshape(1, -1)
    _, is_delta_net, name = key.removesuffix(".weight").partition(".linear_attn.")
    if not is_delta_net:
        return restore_gemma(settings, key, matrix)
    if name == "norm":
        return matrix

    heads = torch.arange(settings["linear_num_value_heads"])
    order = heads.view(-1, settings["linear_num_key_heads"]).T.flatten()
    if name == "out_proj":
        return column_runs(matrix, order)

    has_channels = name in ("in_proj_qkv", "in_proj_z", "conv1d")
    size = settings["linear_value_head_dim"] if has_channels else 1
    rows = torch.arange(matrix.shape[0])
    of_values = rows[-len(heads) * size :].view(len(heads), size)  # which come last
    of_values.copy_(of_values[order])
    matrix = arranged(matrix, lambda tensor: tensor[rows])

    if name == "conv1d":
        return widened(matrix)[:, None]
    return (-widened(matrix)).log() if name == "A_log" else matrix
