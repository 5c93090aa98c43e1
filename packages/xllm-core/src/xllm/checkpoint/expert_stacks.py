"""Experts' matrices that a checkpoint stores in one tensor for each layer and projection."""

from functools import partial

from torch import Tensor

from xllm.checkpoint.names import StackedExpert
from xllm.checkpoint.quantize import Matrix, arranged
from xllm.checkpoint.quantized_formats import Scheme, mxfp4
from xllm.checkpoint.tensor_files import TensorFiles

INPUTS_FIRST = ("gpt_oss", "llama4", "llama4_text")
"""The model types whose stacks are `[experts, inputs, outputs]` even in Transformers' modules."""


class ExpertStacks:
    """Reads one expert's matrix or bias from a stack, whichever way round that lies."""

    def __init__(self, files: TensorFiles, scheme: Scheme | None, model_type: str) -> None:
        self._files = files
        self._scheme = scheme
        self._interleaved = model_type == "gpt_oss"  # the rows of gate and up take turns

    def has(self, expert: StackedExpert) -> bool:
        return any(key in self._files.entries for key in (expert.stack, f"{expert.stack}_blocks"))

    def read(self, expert: StackedExpert) -> Matrix:
        """Raises `ValueError` or `RuntimeError` if the stack is malformed."""
        own_rows = partial(expert.own_rows, interleaved=self._interleaved)
        if (blocks := self._entry(expert, "_blocks")) is not None:
            exponents = self._entry(expert, "_scales")
            if exponents is None:
                raise ValueError("it has no scales")
            return mxfp4(own_rows(blocks), own_rows(exponents))

        fetch = partial(self._outputs_first, expert)
        matrix = fetch("weight")
        assert matrix is not None
        if self._scheme and matrix.ndim == 2:
            quantized = self._scheme.read(fetch, *matrix.shape)
            if quantized:
                return arranged(quantized, own_rows)
        return own_rows(matrix)

    def _outputs_first(self, expert: StackedExpert, name: str) -> Tensor | None:
        """A stack has no `.weight`, and its `weight_scale` is `STACK_scale`."""
        tensor = self._entry(expert, name.removeprefix("weight"))
        if tensor is None or tensor.ndim != 2:
            return tensor
        return tensor.T if self._is_transposed(expert) else tensor

    def _entry(self, expert: StackedExpert, suffix: str) -> Tensor | None:
        stack = self._files.read(expert.stack + suffix)
        if stack is None:
            return None
        if not stack.ndim or expert.expert >= len(stack):
            raise ValueError(f"it lacks expert {expert.expert}")
        return stack[expert.expert]

    def _is_transposed(self, expert: StackedExpert) -> bool:
        """One stack may be square, but a layer's two always show which axis is the hidden one."""
        experts = expert.stack.rpartition(".")[0]
        gate_up = self._files.entries.get(f"{experts}.gate_up_proj")
        down = self._files.entries.get(f"{experts}.down_proj")
        return gate_up is not None and down is not None and gate_up.shape[2:] != down.shape[1:2]
