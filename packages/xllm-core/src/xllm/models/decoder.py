"""The decoder that every family shares."""

from typing import Any

import numpy as np
import torch
from attrs import define
from numpy.typing import NDArray
from torch import Tensor, nn

from xllm.backend import Attention, Rope, RotaryAttend, StepInputs, StepOutputs
from xllm.backend.ops.rope import rotate
from xllm.models.builder import Builder
from xllm.models.design import Design
from xllm.models.layers import Context, norm
from xllm.models.rope import rope_kinds, rope_table


def scaled(x: Tensor, factor: float) -> Tensor:
    return x if factor == 1 else x * factor


class Block(nn.Module):
    def __init__(self, design: Design, build: Builder, layer: int) -> None:
        super().__init__()
        self.attention, self.scale = (
            design.attention(design, build.within("self_attn")),
            design.residual_scale,
        )
        self.mlp = design.mlp(design, build, layer)
        self.before_attention = norm(design, build, design.norms.before_attention)
        self.before_mlp = norm(design, build, design.norms.before_mlp)
        after = design.norms.after_attention, design.norms.after_mlp
        self.after_attention, self.after_mlp = (
            norm(design, build, name) if name else None for name in after
        )

    def forward(
        self, x: Tensor, residual: Tensor | None, context: Context
    ) -> tuple[Tensor, Tensor]:
        x, residual = self.before_attention(x, residual)
        x = self.attention(x, context)
        x = self.after_attention(x, None)[0] if self.after_attention else x
        x, residual = self.before_mlp(scaled(x, self.scale), residual)
        x = self.mlp(x)
        x = self.after_mlp(x, None)[0] if self.after_mlp else x
        return scaled(x, self.scale), residual


class Rotation(nn.Module):
    """One set of RoPE's angles, with the ops that use it."""

    def __init__(self, build: Builder, attention: Attention, table: Tensor) -> None:
        super().__init__()
        self.table, self.rope = table, build.backend.rope(table)
        self.attend = build.backend.rotary_attention(attention, self.rope)


@define
class _Context:
    attention: Attention
    rope: Rope
    fused: RotaryAttend
    step: StepInputs
    layer: int
    caches: list[Any]

    def rotate(self, q: Tensor, k: Tensor) -> tuple[Tensor, Tensor]:
        if self.step.images and (angles := self.step.images.angles) is not None:
            return rotate(q, angles), rotate(k, angles)
        return self.rope(q, k, self.step.positions)

    def attend(self, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        out, self.caches[self.layer] = self.attention.attend(
            self.layer, q, k, v, self.caches[self.layer], self.step.plan
        )
        return out

    def rotate_and_attend(self, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        step, layer = self.step, self.layer
        if step.images:
            return self.attend(*self.rotate(q, k), v)
        out, self.caches[layer] = self.fused(
            layer, q, k, v, step.positions, self.caches[layer], step.plan
        )
        return out


class Decoder(nn.Module):
    def __init__(
        self, design: Design, build: Builder, attention: Attention, context: int, *, own_head: bool
    ) -> None:
        super().__init__()
        config, model = design.config, build.within("model")
        vocab, width, self.kinds = (
            config.vocab_size,
            config.hidden_size,
            list(map(str, rope_kinds(config))),
        )
        self.design, self.attention = design, attention
        size = design.rope_size or design.head_size
        tables = {
            str(kind): rope_table(config, size, context, kind) for kind in set(rope_kinds(config))
        }
        self.rotations = nn.ModuleDict(
            {kind: Rotation(build, attention, table) for kind, table in tables.items()}
        )
        self.embedding = model.embedding("embed_tokens", vocab, width)
        self.blocks = nn.ModuleList(
            Block(design, model.within(f"layers.{i}"), i) for i in range(len(self.kinds))
        )
        self.norm = norm(design, model, "norm")
        self.head = build.head("lm_head", vocab, width) if own_head else self.embedding

    def forward(self, step: StepInputs) -> StepOutputs:
        x, residual, caches = (
            scaled(self.embedding.lookup(step.tokens), self.design.embedding_scale),
            None,
            list(step.caches),
        )
        if images := step.images:
            x = x.index_copy(0, images.rows, images.features[:, 0])
        for layer, (block, kind) in enumerate(zip(self.blocks, self.kinds, strict=True)):
            rotation: Any = self.rotations[kind]
            x, residual = block(
                x,
                residual,
                _Context(self.attention, rotation.rope, rotation.attend, step, layer, caches),
            )
            if images and layer + 1 < images.features.shape[1]:
                x = x.index_add(0, images.rows, images.features[:, layer + 1])
        return StepOutputs(self.norm(x, residual)[0], caches)

    def angles(self, axes: NDArray[np.int64] | None, positions: NDArray[np.int32]) -> Tensor:
        """A row of RoPE's table for each column of `positions`, in which each frequency follows its own axis."""
        assert axes is not None
        rotation: Any = self.rotations[self.kinds[0]]
        table: Tensor = rotation.table
        return table.gather(0, torch.from_numpy(positions[np.tile(axes, 2)].T.astype(np.int64)))

    def logits(self, hidden: Tensor) -> Tensor:
        return self.head(scaled(hidden, self.design.logit_scale))

    @property
    def idle_parameters(self) -> int:
        """Those of the experts that a token does not use."""
        return sum(getattr(block.mlp, "idle_parameters", 0) for block in self.blocks)
