"""An all-reduce whose bits do not depend on the size of the step."""

from functools import reduce

import torch
from torch import Tensor

from xllm.backend.accelerator import GroupCollectives


class OrderedCollectives(GroupCollectives):
    """Gathers, then adds the ranks in order. NCCL's own order changes with an element's place."""

    def sum(self, x: Tensor) -> Tensor:
        x = x.contiguous()
        parts = [torch.empty_like(x) for _ in range(self.group.size())]
        self.group.allgather([parts], [x]).wait()
        return reduce(torch.add, parts)
