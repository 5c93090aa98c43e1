"""Conversions between torch tensors and JAX arrays. A torchax tensor wraps an array."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import jax
import torch
import torchax
from torch import Tensor
from torchax.view import View

from xllm.backend import Stream

ENV = torchax.default_env()
# DLPack would share memory that the loader uses again.
ENV.config.use_dlpack_for_data_conversion = False


def to_jax(tensor: Any) -> Any:
    return tensor.jax()


def to_torch(array: Any) -> Tensor:
    tensor: Tensor = ENV.j2t_iso(array)
    return tensor


def jax_dtype(dtype: torch.dtype) -> Any:
    return jax.numpy.dtype(str(dtype).removeprefix("torch."))


class JaxStream(Stream):
    """JAX's queue of work. It waits for values, so an event is the arrays themselves."""

    def __init__(self, device: Any) -> None:
        self._device = device

    @contextmanager
    def scope(self) -> Iterator[None]:
        with jax.default_device(self._device), ENV:
            yield

    def upload(self, buffer: Any, values: Tensor) -> None:
        array = ENV.t2j_copy(values.clone())
        if isinstance(buffer, View):  # the leading rows of a buffer that graphs share
            buffer.update(array)
        else:
            buffer.apply_jax_(lambda old: array)

    def download(self, values: Tensor) -> Tensor:
        array = to_jax(values)
        array.copy_to_host_async()
        return to_torch(array)

    def record(self, *values: Tensor) -> object:
        return list(map(to_jax, values))

    def wait(self, event: object) -> None:
        jax.block_until_ready(event)

    def read(self, values: Tensor) -> Tensor:
        tensor: Tensor = ENV.j2t_copy(to_jax(values))
        return tensor
