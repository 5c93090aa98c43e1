"""From a prompt's pictures to what the engine needs of them. Encoding runs on the caller's thread."""

import threading
from collections import OrderedDict
from collections.abc import Sequence

import numpy as np
import torch
from attrs import define, evolve
from numpy.typing import NDArray

from xllm.backend import host_threads
from xllm.config import EngineConfig
from xllm.engine.messages import EncodedImage, Request
from xllm.errors import RequestError, describe
from xllm.frontend.images import Picture, Source
from xllm.models.vision import Prepared, Vision

_CACHE_BYTES = 512 * 2**20


@define
class PromptImage:
    digest: bytes
    prepared: Prepared
    features: NDArray[np.float32] | None = None


class ImageEncoder:
    def __init__(self, vision: Vision, config: EngineConfig) -> None:
        self._vision, self._limit = vision, config.limit_image_per_prompt
        self._hosts = {host.strip().lower() for host in config.allowed_image_hosts.split(",")} - {
            ""
        }
        self._cache: OrderedDict[bytes, PromptImage] = OrderedDict()  # the longest unused first
        self._cache_lock, self._encoding = threading.Lock(), threading.Lock()

    def look(
        self, prompt: str, sources: Sequence[tuple[str, Source]]
    ) -> tuple[str, list[PromptImage]]:
        """The prompt with each placeholder expanded. `sources` are the images, each with its field."""
        if len(sources) > self._limit:
            raise RequestError(
                "messages", f"has {len(sources)} images; limit_image_per_prompt is {self._limit}"
            )
        first, *rest = prompt.split(self._vision.placeholder)
        if len(rest) != len(sources):
            raise RequestError(
                "messages", f"has {self._vision.placeholder} in its text, which marks an image here"
            )
        seen = [
            self._prepare(Picture.open(source, field, self._hosts)) for field, source in sources
        ]
        return first + "".join(
            each.prepared.text + text for each, text in zip(seen, rest, strict=True)
        ), seen

    def attach(self, request: Request, seen: list[PromptImage]) -> Request:
        """Encode the images of a request that has been admitted."""
        features = list(map(self._features, seen))
        places = np.flatnonzero(np.array(request.prompt) == self._vision.image_token)
        rows = np.split(places, np.cumsum([len(each) for each in features])[:-1])
        images = tuple(
            EncodedImage(*each)
            for each in zip((each.digest for each in seen), rows, features, strict=True)
        )
        grids = [
            (int(own[0]), each.prepared.grid)
            for own, each in zip(rows, seen, strict=True)
            if each.prepared.grid
        ]
        return evolve(
            request,
            images=images,
            positions=_positions(len(request.prompt), grids) if grids else None,
        )

    def _prepare(self, picture: Picture) -> PromptImage:
        if cached := self._cached(picture.digest):
            return cached
        pixels = picture.pixels()
        try:
            return PromptImage(picture.digest, self._vision.prepare(pixels))
        except ValueError as error:
            raise RequestError(
                picture.field, f"the model cannot take this image: {describe(error)}"
            ) from error

    def _features(self, seen: PromptImage) -> NDArray[np.float32]:
        if seen.features is not None:
            return seen.features
        with self._encoding, torch.no_grad():
            if (cached := self._cached(seen.digest)) and cached.features is not None:
                return cached.features
            torch.set_num_threads(host_threads())
            features: NDArray[np.float32] = (
                self._vision.encode(seen.prepared.inputs).float().cpu().numpy()
            )
            with self._cache_lock:
                self._cache[seen.digest] = PromptImage(
                    seen.digest, seen.prepared._replace(inputs=None), features
                )
                while (
                    sum(
                        each.features.nbytes
                        for each in self._cache.values()
                        if each.features is not None
                    )
                    > _CACHE_BYTES
                ):
                    self._cache.popitem(last=False)
        return features

    def _cached(self, digest: bytes) -> PromptImage | None:
        with self._cache_lock:
            if digest in self._cache:
                self._cache.move_to_end(digest)
            return self._cache.get(digest)


def _positions(length: int, grids: list[tuple[int, tuple[int, int]]]) -> NDArray[np.int32]:
    """`[3, length]`. Text counts on in all axes; an image's tokens add their row and column to where it starts."""
    positions = np.tile(np.arange(length, dtype=np.int32), (3, 1))
    for start, (rows, columns) in grids:
        end = start + rows * columns
        positions[:, start:end] = positions[0, start] + np.indices((1, rows, columns)).reshape(
            3, -1
        )
        positions[:, end:] -= rows * columns - max(rows, columns)
    return positions
