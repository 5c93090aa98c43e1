"""The sampling op: logits to tokens and logprobs."""

from __future__ import annotations

from typing import TYPE_CHECKING, NamedTuple, Protocol

import numpy as np
from attrs import frozen
from numpy.typing import NDArray

from xllm.backend.op import OpSpec

if TYPE_CHECKING:
    from torch import Tensor

    from xllm.backend.device import Target


@frozen(kw_only=True, eq=False)
class SampleBatch:
    """What to do with each row of logits, as host arrays.

    A row is edited, masked, divided by its temperature, and cut by top-k, top-p and min-p in that
    order; tokens that tie at a cut all stay. The rest is sampled with the Gumbel trick, in its
    exponential form: the token with the least `-log(1 - u) / probability` is drawn, where
    `u = (bits + 0.5) / 2**32` and `bits = mix(mix(token + key[0]) ^ key[1])`. `mix` is
    MurmurHash3's 32-bit finaliser: not every device has 64-bit integers.
    """

    forced: NDArray[np.int32]
    """A token to score instead of drawing one, or -1."""
    temperature: NDArray[np.float32]
    """0 takes the first of the likeliest tokens."""
    top_k: NDArray[np.int32]
    """0 keeps all."""
    top_p: NDArray[np.float32]
    min_p: NDArray[np.float32]
    key: NDArray[np.int32]
    """`[rows, 2]`."""
    logprobs: NDArray[np.int32]
    """How many of the likeliest tokens to report beside the chosen one, or -1 for no logprobs."""
    edit_starts: NDArray[np.int32]
    """Row `i` has the edits `edit_starts[i]:edit_starts[i + 1]`, at most one for a token."""
    edit_tokens: NDArray[np.int32]
    edit_scales: NDArray[np.float32]
    """First, this divides a positive logit and multiplies a negative one."""
    edit_shifts: NDArray[np.float32]
    """Then this is added. It may be minus infinity."""
    mask_rows: NDArray[np.int32]
    """Each row's row of `masks`, or -1 to allow every token."""
    masks: NDArray[np.int32]
    """`[masks, words]`. A token is allowed if bit `token % 32` of word `token // 32` is set."""

    @property
    def most_logprobs(self) -> int:
        return int(max(self.logprobs.tolist()))  # for a few rows, far quicker than numpy


class Sampled(NamedTuple):
    """Logprobs are those of the unedited logits. What a row did not ask for is unspecified."""

    tokens: Tensor
    """`[rows]`; -1 where the row has no finite maximum."""
    logprobs: Tensor
    """`[rows]`, of `tokens`."""
    top_tokens: Tensor
    """`[rows, at least most_logprobs]`, the likeliest first."""
    top_logprobs: Tensor
    margins: Tensor | None = None
    """`[rows]`: how far the drawn token's logit could fall before another token is drawn.

    It is optional. On a synchronous device it lets a draft end once it is likely to be wrong.
    """


class Sampler(Protocol):
    """Turns `[rows, vocab_size]` logits into tokens and logprobs."""

    def __call__(self, logits: Tensor, batch: SampleBatch, /) -> Sampled: ...


@frozen(kw_only=True)
class SamplerSpec(OpSpec[Sampler]):
    """The sampler for one vocabulary."""

    name = "sampler"
    in_graphs = False

    vocab_size: int

    def reference(self, target: Target) -> Sampler:
        from xllm.backend.reference.sampler import sample

        return sample
