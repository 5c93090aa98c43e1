"""Balancing a matrix's columns before it is quantized, as AWQ and SmoothQuant do.

The weights of a group share a scale, so a small column loses most to rounding, although its input
may be the largest. Each column is therefore scaled to the size that its share of the product
deserves, and its input by the inverse. The result is the same however a checkpoint happens to split
that share between weights and activations, which is what makes outlier channels harmless.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

_MOST_UNEVEN = 8  # columns within this factor of the median need no balancing at 8 bits
_LEAST_SIZE = 1e-12  # of a column, relative to the median

# A column that gives n times the usual share of the product is made n**_EXPONENT times as large.
_EXPONENT = 0.375
_LEAST_SHARE_SQUARED = 0.1  # a few tokens cannot show that an input is always small


class Balance(NamedTuple):
    """How to quantize one matrix. Each field has a float32 for each column."""

    factors: Tensor
    """For the inputs. The weights are divided by them."""
    importance: Tensor
    """The mean square of each input once it is scaled, or an estimate."""

    @property
    def is_nearly_even(self) -> bool:
        return bool(1 / _MOST_UNEVEN < self.factors.min() <= self.factors.max() < _MOST_UNEVEN)


def balance(column_squares: Tensor, input_sizes: NDArray[np.float64] | None) -> Balance:
    """Without the inputs' sizes, all columns are taken to give equal shares of the product."""
    sizes = np.maximum(_over_median(np.sqrt(column_squares.numpy())), _LEAST_SIZE)
    squared_shares = np.ones(len(sizes))
    if input_sizes is not None:
        squared_shares = _over_median(sizes * input_sizes) ** 2 + _LEAST_SHARE_SQUARED

    wanted_sizes = squared_shares ** (_EXPONENT / 2)
    factors = sizes / wanted_sizes
    importance = squared_shares / wanted_sizes**2
    return Balance(torch.from_numpy(factors).float(), torch.from_numpy(importance).float())


def _over_median(values: NDArray[Any]) -> NDArray[np.float64]:
    """Relative to the median of those that are not 0. One that is not finite counts as usual."""
    is_finite = np.isfinite(values)
    positive = values[is_finite & (values > 0)]
    if not len(positive):
        return np.ones(len(values))
    return np.where(is_finite, values.astype(np.float64) / np.median(positive), 1)


class Balanced(nn.Module):
    """A projection or a token table whose matrix was divided by a factor for each column."""

    def __init__(self, op: Any, scale_columns: Callable[[Tensor], Tensor]) -> None:
        super().__init__()
        self.op: Any = op
        self.scale_columns = scale_columns

    def forward(self, x: Tensor, *others: Any) -> Any:
        return self.op(self.scale_columns(x), *others)

    def lookup(self, tokens: Tensor, *others: Any) -> Tensor:
        return self.scale_columns(self.op.lookup(tokens, *others))
