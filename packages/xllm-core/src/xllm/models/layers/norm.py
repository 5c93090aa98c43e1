"""A family's RMSNorm."""

from torch import Tensor

from xllm.backend import Norm
from xllm.models.builder import Builder
from xllm.models.spec import Design


def rms_norm(
    design: Design, build: Builder, name: str, width: int | None = None, order: Tensor | None = None
) -> Norm:
    """Over the hidden state, unless another width is given."""
    config = design.config
    eps = config.rms_norm_eps if design.norm_eps is None else design.norm_eps
    return build.norm(name, width or config.hidden_size, eps, design.norm_offset, order)
