"""An op whose methods extensions have wrapped."""

from collections.abc import Callable
from typing import Any

from torch import nn


class WrappedOp(nn.Module):
    """Stands for an op. As a module that holds it, it keeps the op's buffers in sight of graphs."""

    def __init__(self, op: Any, methods: dict[str, Callable[..., Any]]) -> None:
        super().__init__()
        self.inner = op
        for name, method in methods.items():
            setattr(self, "forward" if name == "__call__" else name, method)

    def forward(self, *inputs: Any) -> Any:
        return self.inner(*inputs)

    def __getattr__(self, name: str) -> Any:
        try:
            return super().__getattr__(name)
        except AttributeError:
            if name == "inner":
                raise
            return getattr(self.inner, name)
