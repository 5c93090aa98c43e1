"""The tiles of the grouped matmul. With tiles of 128, the grid's steps cost more than the work."""

from typing import NamedTuple

from xllm.backend import ceil_div

_UNIT = 128
_MOST_ROWS = 512
_MOST_INPUTS = 2048
_MOST_OUTPUTS = 2048
# megablox takes no limit of its own, and the least default is 16 MiB. The rest is for spills.
_VMEM_BYTES = 12 << 20


class Tiles(NamedTuple):
    """The extents of one step of megablox's grid."""

    rows: int
    inputs: int
    outputs: int

    def vmem_bytes(self, itemsize: int) -> int:
        """Both operands and the float32 result are double-buffered, beside an accumulator."""
        operands = (self.rows + self.outputs) * self.inputs * itemsize
        result = self.rows * self.outputs * 4
        return 2 * operands + 3 * result


def choose_tiles(rows: int, experts: int, inputs: int, outputs: int, itemsize: int) -> Tiles:
    """The widest that fit vector memory. Routing is uneven, so rows are twice an expert's mean."""
    row_tile = min(_rounded(ceil_div(2 * rows, experts)), _rounded(rows), _MOST_ROWS)
    most_inputs = _MOST_INPUTS * 2 // itemsize
    input_tile = _even_part(inputs, most_inputs)

    candidates = (
        Tiles(row_tile, input_tile, _even_part(outputs, most_outputs))
        for most_outputs in range(_MOST_OUTPUTS, 0, -_UNIT)
    )
    return next(tiles for tiles in candidates if tiles.vmem_bytes(itemsize) <= _VMEM_BYTES)


def _even_part(length: int, most: int) -> int:
    """A tile for the fewest parts, which leaves the last one as full as it can be."""
    parts = ceil_div(length, most)
    return _rounded(ceil_div(length, parts))


def _rounded(length: int) -> int:
    return ceil_div(length, _UNIT) * _UNIT
