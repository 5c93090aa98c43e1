"""The weights that a model is built from: a checkpoint's, or random ones."""

import math
import zlib
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cached_property
from typing import NamedTuple

import torch
from attrs import define
from torch import Tensor

from xllm.backend import Quantized, ceil_div
from xllm.checkpoint.config import CheckpointConfig
from xllm.checkpoint.expert_stacks import INPUTS_FIRST, ExpertStacks
from xllm.checkpoint.names import EMBEDDING, HEAD, StackedExpert, tensor_key
from xllm.checkpoint.quantize import Matrix, arranged, columns, joined, warn_of_widening, widened
from xllm.checkpoint.tensor_files import Entry, hash_of
from xllm.errors import CheckpointError, describe

_MATRIX_SUFFIXES = ("weight", "qweight", "weight_packed")


class Part(NamedTuple):
    """A tensor, or the slice of it that one rank holds."""

    name: str
    shape: tuple[int, ...]
    """Of the whole tensor."""
    kept: tuple[slice, ...] = ()
    """A slice for each axis, if not all of it is wanted."""


@define
class Tally:
    """The size of some matrices, once quantized or widened for the backend."""

    parameters: int = 0
    bytes: int = 0

    @property
    def bytes_per_parameter(self) -> float:
        return self.bytes / max(self.parameters, 1)

    def add(self, matrix: Matrix) -> None:
        self.parameters += math.prod(matrix.shape)
        self.bytes += matrix.least_nbytes if isinstance(matrix, Quantized) else matrix.nbytes


class Weights(ABC):
    """Gives tensors by name, in the dtype of the device, and counts what it has given."""

    stored = 0
    """How many parameters there are, if known beforehand. Quantized ones count for less."""

    def __init__(self, dtype: torch.dtype) -> None:
        self._dtype = dtype
        self._staging: dict[int, Tensor] = {}
        self.itemsize = dtype.itemsize
        self.loaded = 0
        self.bytes_saved = 0
        self.projections = Tally()
        self.experts = Tally()
        self.tables = Tally()
        self._on_read: Callable[[int], None] | None = None

    @property
    @abstractmethod
    def tied(self) -> bool:
        """Whether the embedding serves as the output head too."""

    @contextmanager
    def counting(self, on_read: Callable[[int], None] | None = None) -> Iterator[None]:
        """One model's reads. The counts start at 0, and the staging buffers go afterwards."""
        self.loaded = 0
        self.bytes_saved = 0
        self.projections = Tally()
        self.experts = Tally()
        self.tables = Tally()
        self._on_read = on_read
        try:
            yield
        finally:
            self._on_read = None
            self.free_buffers()

    def form(self, name: str) -> str | None:
        """Matrices of different forms would have to be widened, to be read together."""
        return None

    def free_buffers(self) -> None:
        self._staging.clear()

    def read(self, parts: list[Part], dtype: torch.dtype | None = None) -> Matrix:
        """Their rows one below the other, valid until the next read of that many dimensions."""
        matrices = [_cut(self._tensor(name, *shape), kept) for name, shape, kept in parts]
        self.loaded += sum(math.prod(matrix.shape) for matrix in matrices)
        if self._on_read:
            self._on_read(self.loaded)
        if quantized := joined(matrices):
            return quantized
        if len(matrices) > 1 and any(isinstance(matrix, Quantized) for matrix in matrices):
            warn_of_widening("matrices that are multiplied as one are not quantized alike")

        tensors = [widened(matrix) for matrix in matrices]
        first = tensors[0]
        row_axis = max(first.ndim - 2, 0)
        if dtype:
            return torch.cat(tensors, row_axis).to(dtype)
        if len(tensors) == 1 and first.dtype == self._dtype and first.is_contiguous():
            return first
        return self._stage(tensors, row_axis)

    def _stage(self, tensors: list[Tensor], axis: int) -> Tensor:
        """Joins them in a reused buffer: fresh ones would leave resident holes in the heap."""
        shape = tensors[0].shape
        count = sum(tensor.numel() for tensor in tensors)
        if len(self._staging.get(len(shape), ())) < count:
            self._staging[len(shape)] = torch.empty(count, dtype=self._dtype)
        staging = self._staging[len(shape)][:count].view(*shape[:axis], -1, *shape[axis + 1 :])

        targets = staging.split_with_sizes([tensor.shape[axis] for tensor in tensors], axis)
        for target, tensor in zip(targets, tensors, strict=True):
            if tensor.dtype == self._dtype and tensor.stride(-1) == 1:
                # Not by torch, whose threads would go on spinning while a backend packs.
                target.view(torch.uint8).numpy()[:] = tensor.view(torch.uint8).numpy()
            else:
                target.copy_(tensor)
        return staging

    @abstractmethod
    def _tensor(self, name: str, *shape: int) -> Matrix: ...


def _cut(matrix: Matrix, kept: tuple[slice, ...]) -> Matrix:
    if isinstance(matrix, Tensor):
        return matrix[kept]
    if not kept:
        return matrix
    rows = arranged(matrix, lambda tensor: tensor[kept[:-1]])
    return columns(rows, kept[-1])


class DummyWeights(Weights):
    """Random, the same on every run and in every dtype, and scaled so that each layer matters."""

    _POOL = 1_000_003  # a prime, so that no two rows of a matrix are alike

    def __init__(self, dtype: torch.dtype, *, tied: bool = False) -> None:
        super().__init__(dtype)
        self._tied = tied
        self._pool = torch.randn(self._POOL, generator=torch.Generator().manual_seed(0))

    @property
    def tied(self) -> bool:
        return self._tied

    def _tensor(self, name: str, *shape: int) -> Tensor:
        count = math.prod(shape)
        start = zlib.crc32(name.encode()) % self._POOL
        values = self._pool.roll(start)[:count]
        if len(shape) > 1:
            values = values * shape[-1] ** -0.5
        else:
            mean = 1 if "norm" in name else 0
            values = values * 0.1 + mean
        return values.bfloat16().repeat(ceil_div(count, self._POOL))[:count].view(shape)


class StoredWeights(Weights):
    """A checkpoint's tensors as Transformers would load them, with its adapter merged in."""

    def __init__(self, checkpoint: CheckpointConfig, dtype: torch.dtype) -> None:
        super().__init__(dtype)
        self._name = checkpoint.base.name
        self._scheme = checkpoint.scheme
        self._adapter = checkpoint.adapter
        self._files = checkpoint.tensor_files
        self._base_vocab_size = checkpoint.base_vocab_size
        model_type = checkpoint.settings["model_type"]
        self._stacks = ExpertStacks(self._files, self._scheme, model_type)

        self._shared_table = self._find_shared_table() if checkpoint.tied else None
        self.stored = self._files.parameters
        if self._shared_table == EMBEDDING and HEAD in self._files.entries:
            self.stored -= math.prod(self._files.entries[HEAD].shape)

        for key in self._adapter.changed_keys if self._adapter else ():
            expert = StackedExpert.of(key)
            if expert and self._stacks.has(expert) and model_type in INPUTS_FIRST:
                raise CheckpointError(
                    f"the adapter {checkpoint.location.name} changes the experts, "
                    f"which xllm cannot merge in a {model_type} model"
                )
            if not self._has(self._source(key)):
                raise CheckpointError(
                    f"the adapter {checkpoint.location.name} changes {key}, "
                    f"which its base model {self._name} does not have"
                )

    @cached_property
    def tied(self) -> bool:
        adapter = self._adapter
        if not self._shared_table or not adapter:
            return bool(self._shared_table)
        if adapter.updates(EMBEDDING) or adapter.updates(HEAD):
            return False

        embedding = self._replacement(EMBEDDING)
        head = self._replacement(HEAD)
        return embedding.equals(head) if embedding and head else embedding is head

    def form(self, name: str) -> str | None:
        return self._files.form(tensor_key(name))

    def digest(self) -> str:
        """A hash that tells checkpoints of one shape apart without reading all their weights."""
        adapter = self._adapter.digest() if self._adapter else None
        return hash_of(self._files.digest(sampled=True), adapter)

    def _find_shared_table(self) -> str | None:
        """The stored table that is both embedding and head. Two that differ stay apart."""
        if not self._has(HEAD):
            return EMBEDDING
        if not self._has(EMBEDDING):
            return HEAD
        embedding = self._files.entries.get(EMBEDDING)
        head = self._files.entries.get(HEAD)
        return EMBEDDING if embedding and head and embedding.equals(head) else None

    def _source(self, key: str) -> str:
        """The key under which the base model stores this tensor."""
        return self._shared_table if self._shared_table and key in (EMBEDDING, HEAD) else key

    def _has(self, key: str) -> bool:
        """Whether the base model stores this tensor: as it is, quantized, or within a stack."""
        keys = [key]
        if key.endswith(".weight"):
            keys += [key.removesuffix("weight") + suffix for suffix in _MATRIX_SUFFIXES]
        expert = StackedExpert.of(key)
        if expert and self._stacks.has(expert):
            return True
        return any(each in self._files.entries for each in keys)

    def _replacement(self, key: str) -> Entry | None:
        if not self._adapter:
            return None
        return self._adapter.replacement(key, tied=bool(self._shared_table))

    def _tensor(self, name: str, *shape: int) -> Matrix:
        key = tensor_key(name)
        expert = StackedExpert.of(key)
        matrix: Matrix
        if replacement := self._replacement(key):
            matrix = _checked(replacement, replacement.read(), shape)
        elif expert and (stack := self._replacement(expert.stack)):
            matrix = _from_stack(stack, expert, shape)
        elif key in (EMBEDDING, HEAD):
            table = self._base_tensor(name, self._source(key), (self._base_vocab_size, *shape[1:]))
            matrix = _resized(table, shape[0])
        else:
            matrix = self._base_tensor(name, key, shape)

        if self._adapter and self._adapter.updates(key):
            return self._adapter.merge(key, widened(matrix))
        return matrix

    def _base_tensor(self, name: str, key: str, shape: tuple[int, ...]) -> Matrix:
        if not self._has(key):
            if key.endswith(".bias") and not self._has_in_any_layer(key):
                return torch.zeros(shape)
            hint = ", and config.json does not set tie_word_embeddings" if key == HEAD else ""
            raise CheckpointError(f"{self._name} lacks the tensor {name}{hint}")

        expert = StackedExpert.of(key)
        if expert and self._stacks.has(expert):
            return self._stacked(expert, shape)

        if quantized := self._quantized(name, key, shape):
            return quantized
        if key not in self._files.entries:
            raise CheckpointError(f"{name} of {self._name} is packed, with no quantization_config")
        return _checked(self._files.entries[key], self._files.matrix(key), shape)

    def _stacked(self, expert: StackedExpert, shape: tuple[int, ...]) -> Matrix:
        where = f"{expert.stack} of {self._name}"
        try:
            matrix = self._stacks.read(expert)
        except (ValueError, RuntimeError) as error:
            raise CheckpointError(f"cannot read {where}: {describe(error)}") from error
        _check(where, matrix, shape)
        return matrix

    def _has_in_any_layer(self, key: str) -> bool:
        """Conversions to Llama leave out a bias that is zero throughout, such as `o_proj`'s."""
        ending = ".".join(key.split(".")[-2:])
        expert = StackedExpert.of(key)
        endings = (ending, expert.stack.rpartition(".")[2]) if expert else ending
        return any(stored.endswith(endings) for stored in self._files.entries)

    def _quantized(self, name: str, key: str, shape: tuple[int, ...]) -> Quantized | None:
        if not self._scheme or len(shape) != 2 or not key.endswith(".weight"):
            return None
        module = key.removesuffix("weight")
        try:
            return self._scheme.read(lambda suffix: self._files.read(module + suffix), *shape)
        except (ValueError, RuntimeError) as error:
            raise CheckpointError(
                f"cannot read {name.removesuffix('.weight')} of {self._name}: {describe(error)}"
            ) from error


def _checked(entry: Entry, tensor: Matrix, shape: tuple[int, ...]) -> Matrix:
    """`tensor` is the entry's, or a part of it."""
    tensor = tensor[None] if isinstance(tensor, Tensor) and not tensor.ndim else tensor
    _check(f"{entry.name} in {entry.path}", tensor, shape)
    return tensor


def _check(where: str, matrix: Matrix, shape: tuple[int, ...]) -> None:
    if matrix.shape != shape:
        raise CheckpointError(
            f"{where} has shape {tuple(matrix.shape)}, but config.json implies {shape}"
        )
    if isinstance(matrix, Tensor) and (not matrix.is_floating_point() or matrix.itemsize < 2):
        raise CheckpointError(
            f"{where} is {matrix.dtype}, which no quantization_config accounts for"
        )


def _from_stack(stack: Entry, expert: StackedExpert, shape: tuple[int, ...]) -> Matrix:
    if len(stack.shape) != 3 or expert.expert >= stack.shape[0]:
        raise CheckpointError(f"{stack.name} in {stack.path} lacks expert {expert.expert}")
    return _checked(stack, expert.pick(stack.read()), shape)


def _resized(table: Matrix, vocab_size: int) -> Matrix:
    """The table for an adapter's vocabulary. New tokens get the mean row, as in Transformers."""
    added = vocab_size - table.shape[0]
    if added <= 0:
        return arranged(table, lambda tensor: tensor[:vocab_size])
    rows = widened(table)
    mean = rows.mean(0, dtype=torch.float32).to(rows.dtype)
    return torch.cat([rows, mean.expand(added, -1)])
