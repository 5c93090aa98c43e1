"""Puts images into a prompt. The engine decodes them and runs the vision tower."""

import threading
from collections.abc import Sequence

import numpy as np
from attrs import evolve
from numpy.typing import NDArray

from xllm.engine.client import EngineClient, Handle
from xllm.engine.messages import ImageSlot, Request
from xllm.engine.protocol import (
    CountImageTokens,
    DescribeImage,
    HoldImage,
    ImageFacts,
    ImageMarkers,
    plain_salt,
)
from xllm.errors import RequestError
from xllm.frontend.images import ImageFile, ImageSource

Grid = tuple[int, int]
PromptImage = Handle[ImageFacts]
"""An image that the engine holds."""


class ImagePrompts:
    """Reads a conversation's images, and hands them to the engine. Thread-safe."""

    def __init__(self, engine: EngineClient, markers: ImageMarkers) -> None:
        config = engine.info.config
        hosts = config.allowed_image_hosts.lower().split(",")
        self._engine = engine
        self._markers = markers
        self._limit = config.limit_image_per_prompt
        self._hosts = {host.strip() for host in hosts} - {""}
        self._one_at_a_time = threading.Lock()  # even a header can unpack to 64 MiB

    def read(self, sources: Sequence[ImageSource]) -> list[ImageFile]:
        if len(sources) > self._limit:
            problem = f"has {len(sources)} images; limit_image_per_prompt is {self._limit}"
            raise RequestError("messages", problem)
        return [source.read(self._hosts) for source in sources]

    def count_tokens(self, file: ImageFile) -> int:
        """How many image tokens the file will become. It is not decoded."""
        with self._one_at_a_time:
            width, height = file.size()
        return self._engine.ask(CountImageTokens(file.field, width, height)).tokens

    def text(self, file: ImageFile) -> str:
        """What takes the place of the file's placeholder. The vision tower does not run."""
        return self._engine.ask(DescribeImage(file.field, self._bytes(file))).text

    def hold(self, file: ImageFile, cache_salt: str | None) -> PromptImage:
        question = HoldImage(file.field, self._bytes(file), plain_salt(cache_salt))
        return self._engine.hold(question)

    def expand(self, prompt: str, texts: Sequence[str]) -> str:
        """The prompt with each placeholder replaced by its image's text."""
        first, *rest = prompt.split(self._markers.placeholder)
        if len(rest) != len(texts):
            problem = f"has {len(texts)} images, but the chat template shows {len(rest)}"
            raise RequestError("messages", problem)
        return first + "".join(text + after for text, after in zip(texts, rest, strict=True))

    def attach(
        self, request: Request, images: Sequence[PromptImage], token_counts: Sequence[int]
    ) -> Request:
        """The request with its images, each at the rows of its tokens."""
        image_rows = np.flatnonzero(np.array(request.prompt) == self._markers.token)
        ends = np.cumsum(token_counts)

        slots = []
        grids = []
        for image, rows in zip(images, np.split(image_rows, ends[:-1]), strict=True):
            slots.append(ImageSlot(image.number, rows))
            if image.facts.grid:
                grids.append((int(rows[0]), image.facts.grid))

        positions = _mrope_positions(len(request.prompt), grids) if grids else None
        return evolve(request, image_slots=tuple(slots), positions=positions)

    def _bytes(self, file: ImageFile) -> bytes:
        with self._one_at_a_time:
            return file.to_bytes()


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
