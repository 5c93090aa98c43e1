"""Paged attention. The backend owns the KV layout; the core knows page numbers only."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, Literal, Protocol

import numpy as np
from attrs import evolve, frozen
from numpy.typing import NDArray

from xllm.backend.op import OpSpec

if TYPE_CHECKING:
    from torch import Tensor

    from xllm.backend.device import Target
    from xllm.backend.graphs import Bucket


@frozen(kw_only=True)
class IndexerSpec:
    """The learned index of DeepSeek's sparse attention (DSA). Its heads share one key."""

    heads: int
    head_size: int
    top_k: int
    """How many keys it chooses for each token."""


@frozen(kw_only=True)
class AttentionSpec(OpSpec["Attention"]):
    """Causal attention over a paged KV cache, for several layers."""

    name = "attention"
    methods = ("attend",)

    heads: int
    kv_heads: int
    head_size: int
    scale: float
    page_size: int
    max_context: int
    windows: tuple[int | None, ...]
    """For each layer, how many keys a query sees, its own included. `None` is all."""
    chunked: bool = False
    """Whether windows are chunks, as in Llama 4: they start at multiples of their size.

    A query at `position` then sees the keys from `position // window * window` to its own.
    """
    sinks: bool = False
    """Whether each head has a learned logit that joins its softmax. See `SinkAttention`."""
    bidirectional: bool = False
    """Whether a row sees later keys too, up to its entry in `BatchLayout.last_visible()`.

    That is how the tokens of an image see each other in Gemma. Windows start where they would.
    """
    cache_dtype: Literal["int8"] | None = None
    """What keys and values are stored as. `None` is the target's storage type.

    Integers come with scales of the backend's choice: at least one for each head of each token.
    """
    soft_cap: float | None = None
    """Scores become `soft_cap * tanh(score / soft_cap)`."""
    latent_size: int | None = None
    """For latent attention (MLA): a value is so many leading channels of its key.

    Only keys are stored, `v` is ignored, and each head of the output has this size.
    """
    indexer: IndexerSpec | None = None
    """For sparse attention, in which a token sees only chosen keys. See `SparseAttention`.

    It is latent attention with one KV head, and no window, sinks or later keys.
    """
    indexer_layers: tuple[int, ...] = ()
    """The layers that choose keys, and so cache the indexer's too. The others reuse a choice."""
    shares_caches: bool = False
    """Whether it serves one of several cache groups, whose specs differ only in `windows`.

    The first group's attention allocates, and all use those caches, in different pages. Each has
    its own plan for a step, and those are in use at the same time.
    """

    @property
    def layers(self) -> int:
        return len(self.windows)

    @property
    def widest_window(self) -> int | None:
        return None if None in self.windows else max(filter(None, self.windows))

    @property
    def value_size(self) -> int:
        """The size of a head of the output."""
        return self.latent_size or self.head_size

    @property
    def page_values(self) -> int:
        """The keys' and values' elements in a page, over all layers, without any padding."""
        vectors = 1 if self.latent_size else 2
        per_token = self.layers * vectors * self.kv_heads * self.head_size
        if self.indexer:
            per_token += len(self.indexer_layers) * self.indexer.head_size
        return self.page_size * per_token

    def of_indexer(self) -> AttentionSpec:
        """The indexer's cache, described as latent attention over its keys."""
        assert self.indexer is not None
        return evolve(
            self,
            heads=self.indexer.heads,
            head_size=self.indexer.head_size,
            latent_size=self.indexer.head_size,
            windows=(None,) * len(self.indexer_layers),
            indexer=None,
            indexer_layers=(),
        )

    def paired_caches(self, latents: list[Any], index_keys: list[Any]) -> list[tuple[Any, Any]]:
        """For each layer of sparse attention its latent cache, and its indexer's or `None`."""
        by_layer = dict(zip(self.indexer_layers, index_keys, strict=True))
        return [(cache, by_layer.get(layer)) for layer, cache in enumerate(latents)]

    @property
    def features(self) -> frozenset[str]:
        used = {
            # Groups that share caches must come from one plugin, and some have windows.
            "sliding_window": any(self.windows) or self.shares_caches,
            "chunked_attention": self.chunked,
            "attention_sinks": self.sinks,
            "bidirectional_attention": self.bidirectional,
            "int8_cache": self.cache_dtype == "int8",
            "soft_cap": self.soft_cap,
            "latent_attention": self.latent_size,
            "sparse_attention": self.indexer,
            "cache_groups": self.shares_caches,
        }
        return frozenset(name for name, value in used.items() if value)

    def reference(self, target: Target) -> Attention:
        from xllm.backend.reference.attention import PagedAttention, PagedSparseAttention

        return (PagedSparseAttention if self.indexer else PagedAttention)(target, self)


@frozen(eq=False)
class BatchLayout:
    """Which rows of a flat batch belong to which sequence, and where its keys live. Host arrays.

    Sequence `i` has rows `query_starts[i]:query_starts[i + 1]`, which are the last of its
    `context_lengths[i]` tokens, and pages `pages[page_starts[i]:page_starts[i + 1]]`.

    Pages that lie wholly behind every layer's window may have been freed. Their entries then repeat
    a later, full page of the sequence: they may be read, but must be masked.
    """

    query_starts: NDArray[np.int32]
    context_lengths: NDArray[np.int32]
    page_starts: NDArray[np.int32]
    pages: NDArray[np.int32]
    positions: NDArray[np.int32]
    """Each row's position in its sequence."""
    slots: NDArray[np.int32]
    """Where each row's key and value go: `page * page_size + offset`.

    Rows from `tokens` on are padding. They are in no sequence, and their slots are in page 0,
    which no sequence ever has.
    """
    last_keys: NDArray[np.int32] | None = None
    """Set if some rows may see later keys. Read it through `last_visible`."""

    @property
    def tokens(self) -> int:
        return int(self.query_starts[-1])

    @property
    def sequences(self) -> int:
        return len(self.context_lengths)

    def last_visible(self) -> NDArray[np.int32]:
        """For `bidirectional` attention, the position of the last key that each row sees.

        It lies between the row's own and its sequence's last, and is at least the row before's.
        """
        if self.last_keys is None:
            return self.positions
        return np.concatenate([self.last_keys, self.positions[len(self.last_keys) :]])

    def page_table(self, rows: int = 0, width: int = 0) -> NDArray[np.int32]:
        """A row of pages for each sequence, filled up with page 0 to at least this shape."""
        counts = np.diff(self.page_starts)
        table = np.zeros((max(rows, self.sequences), max(width, counts.max())), np.int32)
        in_use = np.arange(table.shape[1]) < counts[:, None]
        table[: self.sequences][in_use] = self.pages
        return table


class Attention(Protocol):
    """One cache group's attention. Caches and plans are opaque to the core.

    On the host it may have `needs_calibration = True`, and a context manager `calibration()`. The
    engine then runs one step of fixed tokens within that, before any other.
    """

    @property
    def bytes_per_page(self) -> int:
        """Over all layers, padding included."""

    def allocate(self, pages: int) -> list[Any]:
        """A cache for each layer. Called at most once."""

    def plan(self, layout: BatchLayout, bucket: Bucket | None) -> Any:
        """Turn a step's layout into what `attend` needs, once for all layers.

        With a bucket the plan feeds a graph: device data must go to the same buffers every time.
        """

    def attend(
        self, layer: int, q: Tensor, k: Tensor, v: Tensor, cache: Any, plan: Any
    ) -> tuple[Tensor, Any]:
        """Store `k` and `v`, then attend. Returns the output, a row for each of `q`, and the cache.

        The inputs are `[rows, heads * head_size]`, and their rows may be strided. All rows are
        stored before any is read: a sequence may read a page that another fills in the same step.
        """


class SelectiveAttention(Attention, Protocol):
    """An attention with which a prompt's last layer can skip the rows that nobody reads."""

    def plan_for_rows(self, layout: BatchLayout, rows: NDArray[np.int32]) -> Any:
        """An eager plan under which all rows are stored, but only these rows' outputs count."""


class SinkAttention(Attention, Protocol):
    """The attention for a spec with `sinks`, whose `attend` gets one more argument."""

    def attend(
        self,
        layer: int,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        cache: Any,
        plan: Any,
        sinks: Tensor | None = None,
    ) -> tuple[Tensor, Any]:
        """`sinks` is `[heads]` in float32, and for one layer always the same tensor.

        Each is the score of a key that every query of the head sees, and whose value is zero. It is
        neither scaled nor capped.
        """


class SparseAttention(Attention, Protocol):
    """The attention for a spec with an `indexer`. A layer's cache holds that one's keys too."""

    def choose(
        self, layer: int, q: Tensor, k: Tensor, weights: Tensor, cache: Any, plan: Any
    ) -> tuple[Tensor, Any]:
        """Store the indexer's keys `k`, then choose. Returns the chosen positions, and the cache.

        `q` has the indexer's heads, and `weights` a value for each. A key's score is the sum over
        the heads of `weight * relu(q @ key)`. A row chooses the `top_k` highest up to its own
        position, and of equal scores the earlier. The result is int32, `[rows, top_k]`: in each row
        `min(position + 1, top_k)` positions in rising order, and then anything.
        """

    def attend(
        self,
        layer: int,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        cache: Any,
        plan: Any,
        chosen: Tensor | None = None,
    ) -> tuple[Tensor, Any]:
        """`chosen` is from `choose` in the same step, of this layer or an earlier one."""
