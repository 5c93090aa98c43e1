"""Puts what the vision tower made of images into the decoder's hidden states."""

import torch
from torch import Tensor, nn

from xllm.backend import StepInputs
from xllm.backend.graphs import IMAGE_FEATURES, IMAGE_MASK
from xllm.backend.ops.select_rows import SelectRowsSpec
from xllm.models.builder import Builder
from xllm.models.model import NamedInput


class ImageMerger(nn.Module):
    """Changes the rows of image tokens. The others keep their bits."""

    def __init__(self, build: Builder, width: int, deepstack_layers: int) -> None:
        super().__init__()
        self.select = build.backend.make(SelectRowsSpec())
        self.width = width
        self.deepstack_layers = deepstack_layers

        dtype = build.backend.target.activation_dtype
        self.named_inputs = {
            IMAGE_MASK: NamedInput(1, torch.int32),
            IMAGE_FEATURES: NamedInput((1 + deepstack_layers) * width, dtype),
        }

    def embed(self, x: Tensor, step: StepInputs) -> Tensor:
        """The images' embeddings replace those of their placeholder tokens."""
        return self.select(step.named[IMAGE_MASK], self._features(step, 0), x)

    def after_layer(self, layer: int, x: Tensor, step: StepInputs) -> Tensor:
        """DeepStack: features from inside the tower are added after each of the first layers."""
        if layer >= self.deepstack_layers:
            return x
        return self.select(step.named[IMAGE_MASK], x + self._features(step, 1 + layer), x)

    def _features(self, step: StepInputs, index: int) -> Tensor:
        return step.named[IMAGE_FEATURES].narrow(1, index * self.width, self.width)
