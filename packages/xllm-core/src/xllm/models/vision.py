"""What a family must say about images: how one becomes patches and text, and its vision tower."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

from PIL.Image import Image

from xllm.models.builder import Builder
from xllm.models.spec import ImageSpec
from xllm.models.tower import Tiles, Tower

AS_BYTES = {"do_rescale": False, "do_normalize": False, "return_tensors": "np"}
"""For an image processor of Transformers. The tower's `PixelScale` does the rest."""


class Prepared(NamedTuple):
    """An image as its processor leaves it."""

    text: str
    """Takes the place of the image's placeholder in the prompt."""
    tiles: Tiles
    grid: tuple[int, int] | None = None
    """The rows and columns of its tokens, if the model has M-RoPE."""


class Vision(ABC):
    """A family's image processor and vision tower, which only rank 0 loads."""

    placeholder: str
    """What the chat template writes for an image."""
    tower: Tower
    bidirectional_tokens = 0
    """With `bidirectional_layers`, the most tokens of an image, which one step must hold."""

    def __init__(self, config: Any, folder: Path, build: Builder) -> None:
        self.image_token: int = config.image_token_id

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


def image_processor(folder: Path) -> Any:
    from transformers import AutoImageProcessor

    return AutoImageProcessor.from_pretrained(folder, trust_remote_code=False)
