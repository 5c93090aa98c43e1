"""What a family must say about images. The processors and towers are Transformers' own."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import torch
from attrs import evolve
from PIL.Image import Image
from torch import Tensor, nn

from xllm.models.builder import Builder
from xllm.models.spec import ImageSpec


class Prepared(NamedTuple):
    """An image as its processor leaves it."""

    text: str
    """Takes the place of the image's placeholder in the prompt."""
    inputs: Tensor | Mapping[str, Tensor]
    """For `encode`."""
    grid: tuple[int, int] | None = None
    """The rows and columns of its tokens, if the model has M-RoPE."""

    @property
    def nbytes(self) -> int:
        tensors = self.inputs.values() if isinstance(self.inputs, Mapping) else [self.inputs]
        return sum(tensor.nbytes for tensor in tensors)


class Vision(ABC):
    """A family's image processor and vision tower, which only rank 0 loads."""

    placeholder: str
    """What the chat template writes for an image."""
    bidirectional_tokens = 0
    """With `bidirectional_layers`, the most tokens of an image, which one step must hold."""

    def __init__(self, config: Any, folder: Path, build: Builder) -> None:
        self.image_token: int = config.image_token_id
        self.target = build.backend.target
        if not build.backend.capabilities.images:
            host = torch.device("cpu")
            self.target = evolve(self.target, device=host, activation_dtype=torch.float32)

    @classmethod
    def runs(cls, settings: Mapping[str, Any]) -> bool:
        """Whether a model with this `config.json` can take images. If not, it serves text."""
        return True

    @classmethod
    def features(cls, settings: Mapping[str, Any]) -> frozenset[str]:
        """Those that a backend must have for the model to take images by default."""
        return frozenset()

    @classmethod
    def spec(cls, config: Any) -> ImageSpec:
        """How the decoder takes this tower's results, which every rank must know."""
        return ImageSpec()

    @abstractmethod
    def count_tokens(self, width: int, height: int) -> int:
        """How many image tokens `prepare` gives an image of this size. Needs no pixels."""

    @abstractmethod
    def prepare(self, image: Image) -> Prepared: ...

    @abstractmethod
    def encode(self, inputs: Any) -> Tensor:
        """`[image tokens, 1 + deepstack_layers, width]`, with their embeddings first."""

    def tower(self, build: Builder, make: Callable[[], nn.Module]) -> Any:
        """A module of Transformers, with the checkpoint's weights."""
        from transformers.initialization import no_init_weights

        with no_init_weights():
            module = make().eval().requires_grad_(False)
        for name, tensor in module.state_dict(keep_vars=True).items():
            rows, *width = tensor.shape or (1,)
            stored = build.read({name: rows}, *width).view(tensor.shape)
            tensor.data = stored.to(self.target.device, self.target.activation_dtype, copy=True)
        return module.to(self.target.device)

    def to_device(self, pixels: Tensor) -> Tensor:
        return pixels.to(self.target.device, self.target.activation_dtype)
