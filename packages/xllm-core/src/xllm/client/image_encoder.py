"""From image files to features, within a budget of memory. It runs where the device is."""

import hashlib
import threading
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from typing import NamedTuple
from weakref import WeakValueDictionary

import numpy as np
from attrs import define, frozen
from cachetools import LRUCache
from numpy.typing import NDArray

from xllm.engine.encoder_jobs import Pieces
from xllm.engine.protocol import ImageFacts
from xllm.engine.stats import DeviceStats
from xllm.errors import RequestError, describe
from xllm.frontend.images import ImageFile
from xllm.models.tower import MOST_PATCHES_PER_SIDE
from xllm.models.vision import Prepared, Vision
from xllm.worker.encoder_runner import run_pieces
from xllm.worker.stream import CheckedStream

_CACHE_BYTES = 512 * 2**20
_PREPARED_BYTES = 64 * 2**20
"""For the tower's inputs of waiting images. Those that do not fit are decoded again."""


class _Key(NamedTuple):
    cache_salt: str | None
    digest: bytes


class _Encoded(NamedTuple):
    facts: ImageFacts
    features: NDArray[np.float32]


@frozen(eq=False)
class _Lease:
    """Features that count against the budget for as long as any request holds this."""

    encoded: _Encoded


@define(eq=False)
class _Pending:
    """An image that waits for the vision tower. Requests with the same file share it."""

    file: ImageFile
    prepared: Prepared | None = None


@define(eq=False)
class HeldImage:
    """One image of one request: its features, or what they will be made from."""

    key: _Key
    facts: ImageFacts
    content: _Lease | _Pending

    @property
    def is_encoded(self) -> bool:
        return isinstance(self.content, _Lease)

    @property
    def features(self) -> NDArray[np.float32]:
        assert isinstance(self.content, _Lease)
        return self.content.encoded.features


class ImageEncoder:
    """Decodes images, runs the vision tower, and caches its features. Thread-safe.

    All callers' images take turns on one thread, so that only one is decoded at a time. The tower
    runs on the stepping thread.
    """

    def __init__(self, vision: Vision, max_held_bytes: int, stats: DeviceStats) -> None:
        self._vision = vision
        self._stream = CheckedStream(vision.tower.stream, stats)
        self.is_bidirectional = vision.bidirectional_tokens > 0
        self._max_held_bytes = max_held_bytes
        self._pixel_thread = ThreadPoolExecutor(1, "xllm-images")

        self._lock = threading.RLock()
        self._cache: LRUCache[_Key, _Encoded] = LRUCache(
            _CACHE_BYTES, getsizeof=lambda encoded: encoded.features.nbytes
        )
        self._leases: WeakValueDictionary[_Key, _Lease] = WeakValueDictionary()
        self._pending: WeakValueDictionary[_Key, _Pending] = WeakValueDictionary()

    @property
    def has_room(self) -> bool:
        """Whether the features that requests hold are within the budget."""
        with self._lock:
            held = sum(lease.encoded.features.nbytes for lease in self._leases.values())
        return held < self._max_held_bytes

    def count_tokens(self, field: str, width: int, height: int) -> int:
        with _blaming(field):
            return self._vision.count_tokens(width, height)

    def describe(self, file: ImageFile) -> ImageFacts:
        return self._pixel_thread.submit(lambda: _facts(self._prepare(file))).result()

    def hold(self, file: ImageFile, cache_salt: str | None) -> HeldImage:
        """A new image is checked and measured now, and the vision tower is left to `encode`."""
        key = _Key(cache_salt, hashlib.sha256(file.to_bytes()).digest())
        known = self._known(key)
        if known is None:
            return self._pixel_thread.submit(self._hold_new, key, file).result()

        content = self._lease(key, known) if self.has_room else self._shared(key, file)
        return HeldImage(key, known.facts, content)

    def encode(self, image: HeldImage) -> Pieces[None]:
        """Give the image its features, whether or not there is room."""
        if isinstance(image.content, _Pending):
            known = self._known(image.key)  # another request may have brought it meanwhile
            encoded = known or (yield from self._encode(image.key, image.content))
            image.content = self._lease(image.key, encoded)

    def _hold_new(self, key: _Key, file: ImageFile) -> HeldImage:
        pending = self._shared(key, file)
        prepared = pending.prepared or self._prepare(file)
        with self._lock:
            kept = [each.prepared for each in self._pending.values() if each.prepared]
        if not kept or sum(each.tiles.nbytes for each in [*kept, prepared]) <= _PREPARED_BYTES:
            pending.prepared = prepared
        return HeldImage(key, _facts(prepared), pending)

    def _lease(self, key: _Key, encoded: _Encoded) -> _Lease:
        with self._lock:
            return self._leases.setdefault(key, _Lease(encoded))

    def _shared(self, key: _Key, file: ImageFile) -> _Pending:
        with self._lock:
            return self._pending.setdefault(key, _Pending(file))

    def _known(self, key: _Key) -> _Encoded | None:
        with self._lock:
            lease = self._leases.get(key)
            return self._cache.get(key, lease.encoded if lease else None)

    def _prepare(self, file: ImageFile) -> Prepared:
        pixels = file.pixels()
        with _blaming(file.field):
            prepared = self._vision.prepare(pixels)
            if max(prepared.tiles.shape[1:3]) >= MOST_PATCHES_PER_SIDE:
                raise ValueError(f"it has {MOST_PATCHES_PER_SIDE} patches a side, or more")
        return prepared

    def _prepared(self, pending: _Pending) -> Pieces[Prepared]:
        if prepared := pending.prepared:
            pending.prepared = None
            return prepared

        decoding = self._pixel_thread.submit(self._prepare, pending.file)
        try:
            yield decoding
        finally:
            decoding.cancel()  # if the job is cancelled before its turn on that thread
        return decoding.result()

    def _encode(self, key: _Key, pending: _Pending) -> Pieces[_Encoded]:
        prepared = yield from self._prepared(pending)
        features = yield from run_pieces(self._stream, self._vision.tower.encode(prepared.tiles))

        encoded = _Encoded(_facts(prepared), features)
        if features.nbytes <= _CACHE_BYTES:
            with self._lock:
                self._cache[key] = encoded
        return encoded


def _facts(prepared: Prepared) -> ImageFacts:
    return ImageFacts(prepared.text, prepared.grid)


@contextmanager
def _blaming(field: str) -> Iterator[None]:
    """Processors raise `ValueError` for a shape that they cannot take."""
    try:
        yield
    except ValueError as error:
        problem = f"the model cannot take this image: {describe(error)}"
        raise RequestError(field, problem) from error
