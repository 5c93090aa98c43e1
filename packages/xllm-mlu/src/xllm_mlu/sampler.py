"""The top-p filter. The vendor's sampling kernel draws its own noise, so seeds would differ."""

import torch
import torch_mlu_ops
from torch import Tensor


def nucleus(logits: Tensor, top_p: Tensor) -> Tensor:
    """Without a top-k the kernel may want sorted logits, so it gets one that keeps all."""
    rows, vocab_size = logits.shape
    filtered: Tensor
    filtered, *_ = torch_mlu_ops.apply_topkp_v2(
        logits.contiguous(),
        torch.arange(vocab_size, dtype=torch.int32, device=logits.device),
        torch.ones_like(top_p),  # temperatures
        None,  # min-p
        torch.full((rows,), vocab_size, dtype=torch.int32, device=logits.device),
        top_p,
    )
    return filtered
