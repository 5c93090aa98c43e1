"""From a prompt's images to what the engine needs of them."""

import threading
from collections import OrderedDict
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import numpy as np
import torch
from attrs import evolve, frozen
from numpy.typing import NDArray

from xllm.config import EngineConfig
from xllm.engine.messages import EncodedImage, Request
from xllm.errors import RequestError, describe
from xllm.frontend.images import ImageFile, ImageSource
from xllm.models.vision import Prepared, Vision

_CACHE_BYTES = 512 * 2**20

Grid = tuple[int, int]
_CacheKey = tuple[str | None, bytes]  # the cache salt, and the image's digest


@frozen
class PromptImage:
    """An image that the vision tower has encoded."""

    digest: bytes
    text: str
    """Takes the place of its placeholder in the prompt."""
    grid: Grid | None
    features: NDArray[np.float32]


class ImageEncoder:
    """Decodes and encodes images, and caches their features. Thread-safe.

    All callers' images take turns on one thread, so that only one is ever held as pixels.
    """

    def __init__(self, vision: Vision, config: EngineConfig) -> None:
        self._vision = vision
        self._limit = config.limit_image_per_prompt
        hosts = config.allowed_image_hosts.lower().split(",")
        self._hosts = {host.strip() for host in hosts} - {""}

        self._pixel_thread = ThreadPoolExecutor(1, "xllm-images")
        self._header_lock = threading.Lock()  # even a header can unpack to 64 MiB
        self._cache: OrderedDict[_CacheKey, PromptImage] = OrderedDict()  # least recent first
        self._cache_lock = threading.Lock()

    def read(self, sources: Sequence[ImageSource]) -> list[ImageFile]:
        if len(sources) > self._limit:
            problem = f"has {len(sources)} images; limit_image_per_prompt is {self._limit}"
            raise RequestError("messages", problem)
        return [source.read(self._hosts) for source in sources]

    def count_tokens(self, file: ImageFile) -> int:
        """How many image tokens the file will become. It is not decoded."""
        with self._header_lock:
            width, height = file.size()
        with _blaming(file):
            return self._vision.count_tokens(width, height)

    def text(self, file: ImageFile) -> str:
        """What takes the place of the file's placeholder. The vision tower does not run."""
        return self._pixel_thread.submit(lambda: self._prepare(file).text).result()

    def encode(self, file: ImageFile, cache_salt: str | None) -> PromptImage:
        key = (cache_salt, file.digest())
        return self._cached(key) or self._pixel_thread.submit(self._encode, file, key).result()

    def expand(self, prompt: str, texts: Sequence[str]) -> str:
        """The prompt with each placeholder replaced by its image's text."""
        first, *rest = prompt.split(self._vision.placeholder)
        if len(rest) != len(texts):
            problem = f"has {len(texts)} images, but the chat template shows {len(rest)}"
            raise RequestError("messages", problem)
        return first + "".join(text + after for text, after in zip(texts, rest, strict=True))

    def attach(self, request: Request, images: Sequence[PromptImage]) -> Request:
        """The request with its images, each at the rows of its tokens."""
        image_rows = np.flatnonzero(np.array(request.prompt) == self._vision.image_token)
        ends = np.cumsum([len(image.features) for image in images])

        encoded = []
        grids = []
        for image, rows in zip(images, np.split(image_rows, ends[:-1]), strict=True):
            encoded.append(EncodedImage(image.digest, rows, image.features))
            if image.grid:
                grids.append((int(rows[0]), image.grid))

        positions = _mrope_positions(len(request.prompt), grids) if grids else None
        return evolve(request, images=tuple(encoded), positions=positions)

    def _prepare(self, file: ImageFile) -> Prepared:
        pixels = file.pixels()
        with _blaming(file):
            return self._vision.prepare(pixels)

    def _encode(self, file: ImageFile, key: _CacheKey) -> PromptImage:
        if cached := self._cached(key):  # another request brought it while this one waited
            return cached
        prepared = self._prepare(file)
        with torch.no_grad():
            features = self._vision.encode(prepared.inputs).float().cpu().numpy()

        _, digest = key
        image = PromptImage(digest, prepared.text, prepared.grid, features)
        with self._cache_lock:
            self._cache[key] = image
            while sum(each.features.nbytes for each in self._cache.values()) > _CACHE_BYTES:
                self._cache.popitem(last=False)
        return image

    def _cached(self, key: _CacheKey) -> PromptImage | None:
        with self._cache_lock:
            if key in self._cache:
                self._cache.move_to_end(key)
            return self._cache.get(key)


@contextmanager
def _blaming(file: ImageFile) -> Iterator[None]:
    """Processors raise `ValueError` for a shape that they cannot take."""
    try:
        yield
    except ValueError as error:
        problem = f"the model cannot take this image: {describe(error)}"
        raise RequestError(file.field, problem) from error


def _mrope_positions(length: int, grids: list[tuple[int, Grid]]) -> NDArray[np.int32]:
    """M-RoPE's positions, `[3, length]`, given where each image starts.

    Text counts on in all axes. An image's tokens add their row and column to its first position.
    """
    positions = np.tile(np.arange(length, dtype=np.int32), (3, 1))
    for start, (rows, columns) in grids:
        end = start + rows * columns
        offsets = np.indices((1, rows, columns)).reshape(3, -1)
        positions[:, start:end] = positions[0, start] + offsets
        positions[:, end:] -= rows * columns - max(rows, columns)
    return positions
