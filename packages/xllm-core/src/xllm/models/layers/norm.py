"""A family's RMSNorm."""

import torch
from torch import Tensor

from xllm.backend import Norm
from xllm.backend.ops.qk_norm import NormEachHead, QkNorm, QkNormSpec
from xllm.models.builder import Builder
from xllm.models.spec import Design


def rms_norm(
    design: Design, build: Builder, name: str, width: int | None = None, order: Tensor | None = None
) -> Norm:
    """Over the hidden state, unless another width is given."""
    width = width or design.config.hidden_size
    return build.norm(name, width, _eps(design), design.norm_offset, order)


def qk_norm(design: Design, build: Builder, order: Tensor | None) -> QkNorm:
    """The norms of query and key heads, as one op where the backend has that."""
    size = design.head_size
    spec = QkNormSpec(head_size=size, eps=_eps(design))
    if not build.backend.supports(spec):
        q_norm = rms_norm(design, build, "q_norm", size, order)
        k_norm = rms_norm(design, build, "k_norm", size, order)
        return NormEachHead(q_norm, k_norm, size)

    stored = build.read({"q_norm.weight": size, "k_norm.weight": size}, dtype=torch.float32)
    weight = (stored + design.norm_offset).to(build.backend.target.activation_dtype).view(2, size)
    return build.backend.make(spec, weight=weight if order is None else weight[:, order])


def weightless_norm(design: Design, build: Builder, width: int) -> Norm:
    ones = torch.ones(width, dtype=build.backend.target.activation_dtype)
    return build.backend.norm(ones, _eps(design))


def _eps(design: Design) -> float:
    return design.config.rms_norm_eps if design.norm_eps is None else design.norm_eps
