"""Cross-attention, as layouts for any backend's causal attention over a paged cache.

An encoder's keys and values fill pages of the last cache group. To read them, each row of a step
poses as the last token of a sequence that has those pages, and stores its own key in the scratch
page. So no backend needs an op for it.
"""

from collections.abc import Sequence

import numpy as np

from xllm.backend import BatchLayout
from xllm.engine.cache.tables import batch_layout
from xllm.engine.messages import CrossPages


def reading_layout(
    sources: Sequence[CrossPages], query_starts: Sequence[int], page_size: int
) -> BatchLayout:
    """Of a step whose sequences cross-attend to these pages, of which all have equally many."""
    tables = np.stack([source.pages for source in sources]).repeat(np.diff(query_starts), axis=0)
    rows, pages = tables.shape
    numbers = np.arange(rows + 1, dtype=np.int32)
    lengths = np.full(rows, sources[0].rows, np.int32)
    scratch_slots = numbers[:-1] % page_size
    return BatchLayout(
        numbers, lengths, numbers * pages, tables.ravel(), lengths - 1, scratch_slots
    )


def writing_layout(target: CrossPages, page_size: int) -> BatchLayout:
    """Under which attending stores an encoder's rows. Each page is a sequence, so that is cheap."""
    starts = [*range(0, target.rows, page_size), target.rows]
    lengths = np.diff(starts).tolist()
    return batch_layout(starts, lengths, range(len(starts)), target.pages, page_size)
