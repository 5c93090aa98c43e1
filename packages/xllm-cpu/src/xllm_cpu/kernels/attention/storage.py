"""The host's side of a KV cache: its sizes, its memory, and its channels' scales."""

from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from xllm.backend import AttentionSpec, ceil_div
from xllm_cpu.kernels.attention import cache as kv
from xllm_cpu.kernels.attention.plan import Plan
from xllm_cpu.launcher import Kernel, Launcher
from xllm_cpu.machine import PAIR_PRODUCT, WIDTH
from xllm_cpu.memory import reserve


class Storage:
    """The cache of a spec's layers, as `cache` lays it out. `write` is the kernel that fills it."""

    def __init__(
        self, launch: Launcher, spec: AttentionSpec, dtype: torch.dtype, write: Kernel
    ) -> None:
        self._launch = launch
        self._spec = spec
        self._write = write
        self._is_calibrating = False
        self.dtype = _cache_dtype(spec, dtype)
        self.padded_head = ceil_div(spec.head_size, WIDTH) * WIDTH

        scale_rows = spec.kv_heads * kv.SCALE_ROWS
        self._channel_scales = np.ones((spec.layers, scale_rows, self.padded_head), np.float32)

        token_scale = 0 if self.dtype.is_floating_point else 4 // self.dtype.itemsize
        self.keys_size = (self.padded_head + token_scale) * WIDTH
        self._runs_per_layer = spec.kv_heads * (1 if spec.latent_size else 2)
        self._strip_size = spec.layers * self._runs_per_layer * self.keys_size
        self.bytes_per_page = spec.page_size // WIDTH * self._strip_size * self.dtype.itemsize

    @contextmanager
    def calibration(self) -> Iterator[None]:
        """Meanwhile each layer takes its channels' scales from the keys and values that it gets."""
        self._is_calibrating = True
        try:
            yield
        finally:
            self._is_calibrating = False

    def allocate(self, pages: int) -> list[Tensor]:
        """The layers' keys and values lie between each other, so each gets the whole memory."""
        memory = reserve(pages * self.bytes_per_page)
        return [memory.view(self.dtype).view(-1, self._strip_size)] * self._spec.layers

    def store(
        self, layer: int, q: Tensor, k: Tensor, v: Tensor, memory: Tensor, plan: Plan
    ) -> kv.Cache:
        """Returns the layer's cache as kernels take it."""
        spec = self._spec
        if self._is_calibrating:
            self._calibrate(layer, q, k, k if spec.latent_size else v)

        cache = kv.Cache(
            memory=memory,
            strips=len(memory),
            keys_size=self.keys_size,
            key_run=layer * self._runs_per_layer,
            has_values=int(not spec.latent_size),
            channel_scales=self._channel_scales[layer],
            head_size=spec.head_size,
            value_size=spec.value_size,
            page_size=spec.page_size,
        )
        self._launch(
            self._write,
            cache,
            k,
            v,
            plan.rows,
            rows=len(k),
            rows_per_task=WIDTH,
            columns=spec.kv_heads,
        )
        return cache

    def _calibrate(self, layer: int, q: Tensor, k: Tensor, v: Tensor) -> None:
        spec = self._spec
        by_head = self._channel_scales[layer].reshape(spec.kv_heads, kv.SCALE_ROWS, -1)
        rows = by_head[:, :, : spec.head_size].swapaxes(0, 1)
        key_sizes = _typical_sizes(k, spec.kv_heads)
        if spec.cache_dtype and not spec.latent_size:
            # As in SmoothQuant: the channels that weigh most in a score get the most of 8 bits.
            by_query = _typical_sizes(q, spec.heads).reshape(spec.kv_heads, -1, spec.head_size)
            query_sizes = np.sqrt(np.square(by_query).mean(axis=1))
            key_sizes = np.sqrt(key_sizes / query_sizes)

        rows[kv.KEY_SCALES] = key_sizes
        rows[kv.VALUE_SCALES] = _typical_sizes(v, spec.kv_heads)
        rows[kv.KEY_INVERSES] = 1 / rows[kv.KEY_SCALES]
        rows[kv.VALUE_INVERSES] = 1 / rows[kv.VALUE_SCALES]


def _cache_dtype(spec: AttentionSpec, dtype: torch.dtype) -> torch.dtype:
    """16-bit floats are stored as integers where the CPU multiplies those faster."""
    if spec.cache_dtype:
        return torch.int8
    return torch.int16 if PAIR_PRODUCT and dtype.itemsize == 2 else dtype


def _typical_sizes(x: Tensor, heads: int) -> NDArray[np.float64]:
    """Each channel's root mean square. One that is dead or broken gets its head's largest, or 1."""
    squares = np.square(x.numpy().reshape(len(x), heads, -1), dtype=np.float64)
    sizes = np.sqrt(squares.mean(axis=0))
    is_usable = np.isfinite(sizes) & (sizes > kv.LEAST_SCALE)
    largest = sizes.max(axis=1, keepdims=True, where=is_usable, initial=0)
    return np.where(is_usable, sizes, np.where(largest > 0, largest, 1))
