"""What all vision towers share: patches go in, through the encoder's layers, and merge into tokens.

Attention does not care for the order of rows. So the patches of one token are made neighbours, and
merging them, in whichever way, is work on consecutive rows.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Generator, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from xllm.backend import Linear, Rope, power_above
from xllm.backend.ops.mrope import AXES, MropeSpec
from xllm.models.builder import Builder
from xllm.models.encoder import PackedBatch
from xllm.models.encoder_pieces import Block, Layer, cut_into_blocks, through_layer

Tiles = NDArray[Any]
"""`[tiles, rows, columns, values]`: the patches of an image's tiles, or of the whole as one."""

Head = Callable[[Block], Tensor]
"""From the patches of some tokens to a row for each token."""

ROW, COLUMN = range(2)
"""The axes of a patch's position."""

MOST_PATCHES_PER_SIDE = 2**13


class Layout(NamedTuple):
    """The order of a tile's rows in the tower."""

    tokens: NDArray[np.intp]
    """For each group of rows, the index of its token in the tile."""
    positions: NDArray[np.int32]
    """`[2, rows]`. Rows past the tokens' own are attended to, and then dropped."""
    window_starts: NDArray[np.intp] | None = None
    """For `windowed_layers`: the first row of each window, and then the end."""


class Patches(NamedTuple):
    """A block of a tile's patches."""

    values: Tensor
    """`[rows, values]`, on the device, as `Tiles` has them."""
    positions: NDArray[np.int32]
    """`[2, rows]`."""
    tile_shape: tuple[int, int]


class Tower(ABC):
    """A vision tower on the backend's ops. A family gives its layers, `embed` and `project`."""

    layers: Sequence[Layer]
    windowed_layers: Collection[int] = ()
    window_rows = 1
    """The most that a window has."""
    deepstack: Mapping[int, Head] = {}
    """By the layer whose result they take, in rising order."""

    def __init__(self, config: Any, build: Builder, merge: int) -> None:
        """A square of patches with the side `merge` becomes one token."""
        self.backend = build.backend
        self.stream = build.backend.stream
        self.width: int = config.vision_config.hidden_size
        self.text_width: int = config.text_config.hidden_size
        self.merge = merge
        self.patches_per_token = merge**2

    @abstractmethod
    def embed(self, patches: Patches) -> Block:
        """The input of the first layer."""

    @abstractmethod
    def project(self, block: Block) -> Tensor:
        """The `Head` that makes the tokens' embeddings from the result of the last layer."""

    def layout(self, rows: int, columns: int) -> Layout:
        tokens = np.arange(rows * columns // self.patches_per_token)
        return Layout(tokens, self.positions_of(tokens, columns))

    def encode(self, tiles: Tiles) -> Generator[Tensor, None, NDArray[np.float32]]:
        """The features, `[image tokens, 1 + deepstack_layers, width]`, the embeddings first.

        It runs within the stream's scope, and yields a tensor to wait for after each piece.
        """
        layout = self.layout(*tiles.shape[1:3])
        token_shape = 1 + len(self.deepstack), self.text_width
        features = np.empty((len(tiles), len(layout.tokens), *token_shape), np.float32)
        for tile, tile_features in zip(tiles, features, strict=True):
            yield from self._encode_tile(tile, layout, tile_features)
        return features.reshape(-1, *token_shape)

    # For the families

    def positions_of(self, tokens: NDArray[np.intp], columns: int) -> NDArray[np.int32]:
        """Those of these tokens' patches, in a tile with so many columns of patches."""
        corners = np.array(np.divmod(tokens, columns // self.merge)) * self.merge
        offsets = np.indices((self.merge, self.merge)).reshape(2, 1, -1)
        positions: NDArray[np.int32] = (corners[:, :, None] + offsets).astype(np.int32)
        return positions.reshape(2, -1)

    def upload(self, values: NDArray[Any]) -> Tensor:
        host = torch.from_numpy(np.ascontiguousarray(values))
        buffer = torch.empty(host.shape, dtype=host.dtype, device=self.backend.target.device)
        self.stream.upload(buffer, host)
        return buffer

    def keep(self, values: NDArray[Any]) -> Tensor:
        """As `upload`, while the tower is built."""
        with self.stream.scope():
            return self.upload(values)

    def rope_positions(self, positions: NDArray[np.int32]) -> Tensor:
        """For `axial_rope`."""
        return self.upload(np.pad(positions, ((0, AXES - len(positions)), (0, 0))))

    def side_by_side(self, x: Tensor) -> Tensor:
        """Each token's patches in one row. It is also known as pixel shuffle."""
        return x.reshape(len(x) // self.patches_per_token, -1)

    def average(self, x: Tensor) -> Tensor:
        """The mean of each token's patches, in float32, and summed in a fixed order."""
        first, *others = x.float().reshape(-1, self.patches_per_token, self.width).unbind(1)
        return sum(others, first) / self.patches_per_token

    def _encode_tile(
        self, tile: NDArray[Any], layout: Layout, features: NDArray[np.float32]
    ) -> Iterator[Tensor]:
        rows = layout.positions.shape[1]
        capabilities = self.backend.capabilities
        cut = cut_into_blocks(rows, self.width, capabilities, self.patches_per_token)
        padded = np.pad(layout.positions, ((0, 0), (0, cut.rows - rows)))

        blocks = []
        for own_rows in cut.blocks:
            positions = padded[:, own_rows]
            values = self.upload(tile[positions[ROW], positions[COLUMN]])
            blocks.append(self.embed(Patches(values, positions, tile.shape[:2])))
            yield blocks[-1].x

        whole = self._packed(np.array([0, rows]), cut.rows)
        windows = whole
        if layout.window_starts is not None:
            windows = self._packed(layout.window_starts, self.window_rows)

        levels = iter(features.swapaxes(0, 1))
        embeddings = next(levels)
        for index, layer in enumerate(self.layers):
            batch = windows if index in self.windowed_layers else whole
            yield from through_layer(layer, blocks, batch)
            if head := self.deepstack.get(index):
                yield from self._read_out(head, blocks, layout, next(levels))
        yield from self._read_out(self.project, blocks, layout, embeddings)

    def _packed(self, starts: NDArray[np.intp], longest: int) -> PackedBatch:
        """Empty sequences follow, so that `starts` has one of few shapes."""
        empty = power_above(len(starts)) - len(starts)
        padded = np.pad(starts.astype(np.int32), (0, empty), mode="edge")
        return PackedBatch(self.upload(padded), longest)

    def _read_out(
        self, head: Head, blocks: list[Block], layout: Layout, out: NDArray[np.float32]
    ) -> Iterator[Tensor]:
        """Write what the head makes of each token into that token's row of `out`."""
        first = 0
        for block in blocks:
            copy = self.stream.download(head(block).float())
            yield copy
            tokens = layout.tokens[first : first + len(copy)]
            out[tokens] = self.stream.read(copy).numpy()[: len(tokens)]
            first += len(copy)


class PixelScale:
    """Takes a patch's bytes to what the image processor would have made of them.

    Doing that on the device keeps a waiting image at a quarter of the size.
    """

    def __init__(self, tower: Tower, processor: Any, channels: NDArray[np.intp]) -> None:
        """`channels` has the colour of each of a patch's values."""
        factor = processor.rescale_factor if processor.do_rescale else 1
        mean = np.broadcast_to(processor.image_mean if processor.do_normalize else 0, 3)
        std = np.broadcast_to(processor.image_std if processor.do_normalize else 1, 3)
        self._factors = tower.keep((factor / std)[channels].astype(np.float32))
        self._offsets = tower.keep((-mean / std)[channels].astype(np.float32))

    def __call__(self, values: Tensor) -> Tensor:
        """In float32."""
        return values.float() * self._factors + self._offsets


class PatchConvolution:
    """A convolution whose stride is its kernel's size, which is a projection of each patch."""

    def __init__(
        self, tower: Tower, build: Builder, processor: Any, kernel: tuple[int, ...], *, bias: bool
    ) -> None:
        weight = build.read({"weight": tower.width}, 3, *kernel).flatten(1)
        biases = build.read({"bias": tower.width}) if bias else None
        self._linear: Linear = build.backend.linear(weight, biases)
        self._scale = PixelScale(tower, processor, np.arange(3).repeat(weight.shape[1] // 3))
        self._dtype = build.backend.target.activation_dtype

    def __call__(self, values: Tensor) -> Tensor:
        return self._linear(self._scale(values).to(self._dtype))


def patches_of(pixels: NDArray[Any], side: int) -> Tiles:
    """From `[tiles, 3, height, width]`. Pixels past the last whole patch are dropped."""
    tiles, colours, height, width = pixels.shape
    rows = height // side
    columns = width // side
    whole = pixels[:, :, : rows * side, : columns * side]
    squares = whole.reshape(tiles, colours, rows, side, columns, side).transpose(0, 2, 4, 1, 3, 5)
    return squares.reshape(tiles, rows, columns, -1)


def rope_frequencies(config: Any, channels: int) -> Tensor:
    """One for each pair of so many channels."""
    exponents = torch.arange(0, channels, 2).float() / channels
    frequencies: Tensor = 1.0 / config.rope_parameters["rope_theta"] ** exponents
    return frequencies


def axial_rope(build: Builder, frequencies: Mapping[int, Tensor]) -> Rope:
    """2-D RoPE. A head's pairs of channels follow these axes in turn, with these frequencies."""
    axes = tuple(axis for axis, own in frequencies.items() for _ in own)
    positions = torch.arange(MOST_PATCHES_PER_SIDE).float()
    angles = torch.outer(positions, torch.cat(list(frequencies.values())))
    table = torch.cat([angles.cos(), angles.sin()], dim=1)
    return build.backend.make(MropeSpec(axes=axes), table=table)
