"""The top-p filter. The vendor's sampling kernel takes noise by rank, so seeds would differ."""

import torch_npu
from torch import Tensor


def nucleus(logits: Tensor, top_p: Tensor) -> Tensor:
    filtered: Tensor = torch_npu.npu_top_k_top_p(logits, p=top_p)
    return filtered
