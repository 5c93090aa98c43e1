"""Triton kernels, one op in each file, and the means to compile them all before serving.

Triton compiles a kernel anew for each set of constants, for integers that are 1 or a multiple of
16, and for pointers that are aligned. Here all of those depend on the model alone: what changes
from step to step is `Varying`, and tilings that a step chooses among are `Variants`.
"""

from collections.abc import Callable, Hashable, Mapping
from typing import Any, TypeAlias

import triton

MIN_DOT_SIZE = 16
"""Of each side of a `tl.dot`."""

Varying: TypeAlias = triton.language.core.base_value  # a signature may name only Triton's types
"""Marks an integer or a pointer for whose value or alignment no kernel is specialised."""


def kernel(function: Callable[..., Any]) -> Any:
    """`triton.jit`, which knows `Varying`."""
    annotations = function.__annotations__
    varying = [name for name, annotation in annotations.items() if annotation is Varying]
    return triton.jit(function, do_not_specialize=varying, do_not_specialize_on_alignment=varying)


class Variants:
    """A kernel with several sets of constants. The first launch compiles and loads all of them."""

    def __init__(self, function: Any, constants: Mapping[Any, Mapping[str, Any]]) -> None:
        self._function = function
        self._constants = constants
        self._loaded = False

    def launch(self, variant: Hashable, grid: tuple[int, ...], **arguments: Any) -> None:
        if not self._loaded:
            for constants in self._constants.values():
                self._function[0,](**arguments, **constants)  # an empty grid runs nothing
            self._loaded = True
        self._function[grid](**arguments, **self._constants[variant])


def warps_for(block: int) -> int:
    """The warps for a program that works on one block: 8 elements to a thread, up to 16 warps."""
    return min(max(block // 256, 1), 16)
