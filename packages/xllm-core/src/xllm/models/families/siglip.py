"""SigLIP, the vision tower of Gemma 3 and Idefics3."""

from abc import ABC
from typing import Any

import numpy as np
from numpy.typing import NDArray

from xllm.models.builder import Builder
from xllm.models.encoder import EncoderLayer, EncoderNames, EncoderSpec, encoder_norm
from xllm.models.encoder_pieces import Block
from xllm.models.tower import PatchConvolution, Patches, Tower

_NAMES = EncoderNames(
    qkv=("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"),
    out="self_attn.out_proj",
    up=("mlp.fc1",),
    down="mlp.fc2",
    attention_norm="layer_norm1",
    mlp_norm="layer_norm2",
)


class Siglip(Tower, ABC):
    """The plain vision transformer: square tiles, and a learned embedding for each position."""

    def __init__(self, config: Any, build: Builder, processor: Any, merge: int) -> None:
        super().__init__(config, build, merge)
        tower = config.vision_config
        self.side: int = tower.image_size // tower.patch_size

        kernel = tower.patch_size, tower.patch_size
        within = build.within("embeddings.patch_embedding")
        self.convolution = PatchConvolution(self, within, processor, kernel, bias=True)
        self.table = build.embedding("embeddings.position_embedding", self.side**2, self.width)

        spec = EncoderSpec(
            names=_NAMES,
            width=self.width,
            heads=tower.num_attention_heads,
            head_size=self.width // tower.num_attention_heads,
            inner_size=tower.intermediate_size,
            activation=tower.hidden_act,
            norm_eps=tower.layer_norm_eps,
        )
        self.layers = [
            EncoderLayer(spec, build.within(f"encoder.layers.{index}"))
            for index in range(tower.num_hidden_layers)
        ]
        self.norm = encoder_norm(spec, build, "post_layernorm")

    def embed(self, patches: Patches) -> Block:
        rows, columns = self.table_positions(patches)
        embeddings = self.table.lookup(self.upload(rows * self.side + columns))
        return Block(self.convolution(patches.values), embeddings)

    def table_positions(self, patches: Patches) -> NDArray[np.int32]:
        """The patches' rows and columns in the table of embeddings."""
        return patches.positions
