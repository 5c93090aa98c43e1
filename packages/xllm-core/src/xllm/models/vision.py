"""What a family must say about images. The processors and towers are Transformers' own."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from PIL.Image import Image
from torch import Tensor, nn

from xllm.models.builder import Builder


class Prepared(NamedTuple):
    text: str
    """Takes the place of the image's placeholder in the prompt."""
    inputs: Any
    """For `encode`."""
    grid: tuple[int, int] | None = None
    """The rows and columns of its tokens, if RoPE knows them."""


class Vision(ABC):
    placeholder: str
    """What the chat template writes for an image."""
    rope_axes: NDArray[np.int64] | None = None
    """For each frequency of RoPE, whether it counts time (0), rows (1) or columns (2)."""

    def __init__(self, config: Any, folder: Path, build: Builder) -> None:
        self.image_token: int = config.image_token_id
        self.target = build.backend.target

    @abstractmethod
    def count_tokens(self, width: int, height: int) -> int:
        """How many image tokens `prepare` gives an image of this size. Needs no pixels."""

    @abstractmethod
    def prepare(self, image: Image) -> Prepared: ...

    @abstractmethod
    def encode(self, inputs: Any) -> Tensor:
        """`[image tokens, 1 + layers, width]`: their embeddings, then what is added after each of the first layers."""

    def tower(self, build: Builder, make: Callable[[], nn.Module]) -> Any:
        """A module of Transformers, with the checkpoint's weights."""
        from transformers.initialization import no_init_weights

        with no_init_weights():
            module = make().eval().requires_grad_(False)
        for name, parameter in module.named_parameters():
            stored = build.read({name: len(parameter)}, *parameter.shape[1:])
            parameter.data = stored.to(self.target.device, self.target.activation_dtype, copy=True)
        return module.to(self.target.device)

    def place(self, pixels: Tensor) -> Tensor:
        return pixels.to(self.target.device, self.target.activation_dtype)
