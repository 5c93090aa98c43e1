"""The vision towers of Qwen2.5-VL, and of Qwen3-VL and Qwen3.5."""

from abc import ABC
from collections.abc import Callable
from functools import partial
from itertools import product
from math import isqrt
from typing import Any

import numpy as np
from attrs import evolve
from numpy.typing import NDArray
from torch import Tensor

from xllm.backend import Norm, ceil_div
from xllm.models.builder import Builder
from xllm.models.encoder import (
    EncoderLayer,
    EncoderNames,
    EncoderSpec,
    encoder_norm,
    plain_activation,
)
from xllm.models.encoder_pieces import Block
from xllm.models.tower import (
    COLUMN,
    ROW,
    Layout,
    PatchConvolution,
    Patches,
    Tower,
    axial_rope,
    rope_frequencies,
)

_NAMES = EncoderNames(
    qkv=("attn.qkv",),
    out="attn.proj",
    up=("mlp.linear_fc1",),
    down="mlp.linear_fc2",
    attention_norm="norm1",
    mlp_norm="norm2",
)
_GATED_NAMES = _NAMES._replace(up=("mlp.gate_proj", "mlp.up_proj"), down="mlp.down_proj")


def _layer_spec(tower: Any) -> EncoderSpec:
    return EncoderSpec(
        names=_NAMES,
        width=tower.hidden_size,
        heads=tower.num_heads,
        head_size=tower.hidden_size // tower.num_heads,
        inner_size=tower.intermediate_size,
        activation=tower.hidden_act,
        norm_eps=1e-6,
    )


class _QwenTower(Tower, ABC):
    """The whole image is one tile, with 2-D RoPE. An MLP merges each token's patches."""

    merger: Callable[[Tensor], Tensor]

    def __init__(self, config: Any, build: Builder, processor: Any, spec: EncoderSpec) -> None:
        tower = config.vision_config
        super().__init__(config, build, tower.spatial_merge_size)

        kernel = tower.temporal_patch_size, tower.patch_size, tower.patch_size
        within = build.within("patch_embed.proj")
        has_bias = spec.norm == "layer"
        self.convolution = PatchConvolution(self, within, processor, kernel, bias=has_bias)

        frequencies = rope_frequencies(tower, spec.head_size // 2)
        rope = axial_rope(build, {ROW: frequencies, COLUMN: frequencies})
        self.layers = [
            EncoderLayer(spec, build.within(f"blocks.{index}"), rope=rope)
            for index in range(tower.depth)
        ]
        self.norm = encoder_norm(spec, build, "merger.ln_q" if spec.gated else "merger.norm")

    def embed(self, patches: Patches) -> Block:
        x = self.convolution(patches.values)
        return Block(x, positions=self.rope_positions(patches.positions))

    def project(self, block: Block) -> Tensor:
        x, _ = self.norm(block.x, block.residual)
        return self.merger(self.side_by_side(x))

    def merging_mlp(self, build: Builder, names: tuple[str, str]) -> Callable[[Tensor], Tensor]:
        width = self.patches_per_token * self.width
        up = build.linear(width, {names[0]: width}, bias=True)
        activation = plain_activation(build, "gelu")
        down = build.linear(width, {names[1]: self.text_width}, bias=True)
        return lambda x: down(activation(up(x)))


class Qwen25Tower(_QwenTower):
    """RMSNorm and a gated MLP. In most layers a patch sees only its own window."""

    def __init__(self, config: Any, build: Builder, processor: Any) -> None:
        tower = config.vision_config
        spec = evolve(_layer_spec(tower), names=_GATED_NAMES, gated=True, norm="rms")
        super().__init__(config, build, processor, spec)
        self.merger = self.merging_mlp(build.within("merger"), ("mlp.0", "mlp.2"))

        self.windowed_layers = set(range(tower.depth)) - set(tower.fullatt_block_indexes)
        self.window_side: int = tower.window_size // self.merge // tower.patch_size
        """In tokens."""
        self.window_rows = self.window_side**2 * self.patches_per_token

    def layout(self, rows: int, columns: int) -> Layout:
        """Window by window."""
        shape = rows // self.merge, columns // self.merge
        window_rows, window_columns = np.indices(shape).reshape(2, -1) // self.window_side
        windows = window_rows * ceil_div(shape[COLUMN], self.window_side) + window_columns

        tokens = np.argsort(windows, kind="stable")
        ends = np.bincount(windows).cumsum() * self.patches_per_token
        return Layout(tokens, self.positions_of(tokens, columns), np.append(0, ends))


class Qwen3Tower(_QwenTower):
    """A learned table of positions is stretched to the image. Some layers feed DeepStack."""

    def __init__(self, config: Any, build: Builder, processor: Any) -> None:
        tower = config.vision_config
        spec = _layer_spec(tower)
        super().__init__(config, build, processor, spec)
        self.table = build.embedding("pos_embed", tower.num_position_embeddings, self.width)
        self.table_side = isqrt(tower.num_position_embeddings)

        names = "linear_fc1", "linear_fc2"
        self.merger = self.merging_mlp(build.within("merger"), names)

        self.deepstack = {}
        for index, layer in enumerate(getattr(tower, "deepstack_visual_indexes", ())):
            within = build.within(f"deepstack_merger_list.{index}")
            norm = encoder_norm(spec, within, "norm", self.patches_per_token * self.width)
            mlp = self.merging_mlp(within, names)
            self.deepstack[layer] = partial(self._deep_features, norm, mlp)

    def embed(self, patches: Patches) -> Block:
        block = super().embed(patches)
        block.residual = self._position_embeddings(patches).to(block.x.dtype)
        return block

    def _deep_features(self, norm: Norm, mlp: Callable[[Tensor], Tensor], block: Block) -> Tensor:
        x, _ = norm(self.side_by_side(block.hidden), None)
        return mlp(x)

    def _position_embeddings(self, patches: Patches) -> Tensor:
        """Bilinear interpolation, with the table's corners at the image's."""
        rows, columns = map(self._neighbours, patches.positions, patches.tile_shape)
        terms = []
        for (row, row_weight), (column, column_weight) in product(rows, columns):
            embeddings = self.table.lookup(self.upload(row * self.table_side + column))
            terms.append(embeddings * self.upload((row_weight * column_weight)[:, None]))
        return sum(terms[1:], terms[0])

    def _neighbours(
        self, positions: NDArray[np.int32], length: int
    ) -> list[tuple[NDArray[np.int32], NDArray[np.float32]]]:
        """Along one axis: the index in the table below and above each position, and its weight."""
        last = self.table_side - 1
        stretched = positions.astype(np.float32) * last / max(length - 1, 1)
        fraction, below = np.modf(stretched)
        index = below.astype(np.int32)
        return [(index, 1 - fraction), (np.minimum(index + 1, last), fraction)]
