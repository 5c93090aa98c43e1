"""From image files to features, within a budget of memory. It runs where the device is."""

import hashlib
import threading
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from typing import NamedTuple
from weakref import WeakValueDictionary

import numpy as np
import torch
from attrs import define, frozen
from cachetools import LRUCache
from numpy.typing import NDArray

from xllm.engine.protocol import ImageFacts
from xllm.errors import RequestError, describe
from xllm.frontend.images import ImageFile
from xllm.models.vision import Prepared, Vision

_CACHE_BYTES = 512 * 2**20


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
class HeldImage:
    """One image of one request: its features, or its file until there is room for them."""

    key: _Key
    facts: ImageFacts
    content: _Lease | ImageFile

    @property
    def is_encoded(self) -> bool:
        return isinstance(self.content, _Lease)

    @property
    def features(self) -> NDArray[np.float32]:
        assert isinstance(self.content, _Lease)
        return self.content.encoded.features


class ImageEncoder:
    """Decodes images, runs the vision tower, and caches its features. Thread-safe.

    All callers' images take turns on one thread, so that only one is ever held as pixels.
    """

    def __init__(self, vision: Vision, max_held_bytes: int) -> None:
        self._vision = vision
        self._max_held_bytes = max_held_bytes
        self._pixel_thread = ThreadPoolExecutor(1, "xllm-images")

        self._lock = threading.RLock()
        self._holds = 0
        """Calls of `hold` that are on the pixel thread, or wait for it."""
        self._cache: LRUCache[_Key, _Encoded] = LRUCache(
            _CACHE_BYTES, getsizeof=lambda encoded: encoded.features.nbytes
        )
        self._leases: WeakValueDictionary[_Key, _Lease] = WeakValueDictionary()
        self._files: WeakValueDictionary[_Key, ImageFile] = WeakValueDictionary()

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
        """The image is encoded now if there is room and no other waits.

        Otherwise it is left to `encode`, which a request that is aborted meanwhile never calls.
        """
        key = _Key(cache_salt, hashlib.sha256(file.to_bytes()).digest())
        if encoded := self._known(key):
            return self._held(key, encoded, file)
        with self._lock:
            self._holds += 1
        try:
            return self._pixel_thread.submit(self._hold_new, key, file).result()
        finally:
            with self._lock:
                self._holds -= 1

    def encode(self, image: HeldImage) -> None:
        """Give the image its features, whether or not there is room."""
        if isinstance(image.content, ImageFile):
            encoded = self._pixel_thread.submit(self._encode, image.key, image.content).result()
            image.content = self._lease(image.key, encoded)

    def _hold_new(self, key: _Key, file: ImageFile) -> HeldImage:
        if self.has_room and self._holds == 1:
            return self._held(key, self._encode(key, file), file)
        return HeldImage(key, _facts(self._prepare(file)), self._shared(key, file))

    def _held(self, key: _Key, encoded: _Encoded, file: ImageFile) -> HeldImage:
        content = self._lease(key, encoded) if self.has_room else self._shared(key, file)
        return HeldImage(key, encoded.facts, content)

    def _lease(self, key: _Key, encoded: _Encoded) -> _Lease:
        with self._lock:
            return self._leases.setdefault(key, _Lease(encoded))

    def _shared(self, key: _Key, file: ImageFile) -> ImageFile:
        """Requests that wait with the same file hold it once."""
        with self._lock:
            return self._files.setdefault(key, file)

    def _known(self, key: _Key) -> _Encoded | None:
        with self._lock:
            lease = self._leases.get(key)
            return self._cache.get(key, lease.encoded if lease else None)

    def _prepare(self, file: ImageFile) -> Prepared:
        pixels = file.pixels()
        with _blaming(file.field):
            return self._vision.prepare(pixels)

    def _encode(self, key: _Key, file: ImageFile) -> _Encoded:
        if known := self._known(key):  # another request brought it while this one waited
            return known
        prepared = self._prepare(file)
        with torch.no_grad():
            features = self._vision.encode(prepared.inputs).float().cpu().numpy()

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
