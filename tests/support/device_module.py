"""A stand-in for `torch.cuda` and its likes, on the CPU.

Its graphs behave as real ones do: a replay runs the recorded launches on the recorded buffers,
host arguments are frozen, and a capture may not talk to the host.
"""

import copy
import functools
import threading
from contextlib import contextmanager
from types import SimpleNamespace

import torch
from torch.utils import _pytree as pytree
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes

_state = threading.local()
_HOST_OPS = (
    torch.ops.aten._local_scalar_dense.default,
    torch.ops.aten.lift_fresh.default,
    torch.ops.aten.nonzero.default,
)


def capturing():
    """The graph that this thread is capturing, if any."""
    return getattr(_state, "graph", None)


def vendor_op(function):
    """One launch, however much torch the function uses."""

    @functools.wraps(function)
    def launch(*args, **kwargs):
        assert getattr(_state, "stream", None), "launched outside the engine's stream"
        graph = capturing()
        _state.graph = None
        try:
            with _disable_current_modes():
                result = function(*args, **kwargs)
        finally:
            _state.graph = graph
        if graph:
            graph.add(function, args, kwargs, result)
        return result

    return launch


class _Recorder(TorchDispatchMode):
    """Adds torch's own ops to the graph that is being captured."""

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if func in _HOST_OPS:
            raise RuntimeError(f"{func} is not permitted while the stream is capturing")
        kwargs = kwargs or {}
        result = func(*args, **kwargs)
        if not func.is_view and "empty" not in func.__name__:
            capturing().add(func, args, kwargs, result)
        return result


def _frozen(argument):
    return argument if isinstance(argument, torch.Tensor) else copy.copy(argument)


class Graph:
    def __init__(self):
        self.launches = []

    def add(self, function, args, kwargs, result):
        args, kwargs = pytree.tree_map(_frozen, (args, kwargs))
        launch = SimpleNamespace(function=function, args=args, kwargs=kwargs, result=result)
        self.launches.append(launch)

    def replay(self):
        for launch in self.launches:
            recorded = pytree.tree_leaves(launch.result)
            fresh = pytree.tree_leaves(launch.function(*launch.args, **launch.kwargs))
            for old, new in zip(recorded, fresh, strict=True):
                if isinstance(old, torch.Tensor) and old is not new:
                    old.copy_(new)


class Event:
    def record(self, stream):
        self.stream = stream

    def synchronize(self):
        assert self.stream
        assert not capturing(), "a wait is not permitted while the stream is capturing"


class DeviceModule:
    Event = Event

    def Stream(self, device):
        assert device < self.device_count()
        torch.Tensor.pin_memory = torch.Tensor.clone  # a CPU build of torch cannot pin
        return object()

    def device_count(self):
        return 1

    def mem_get_info(self, device):
        assert device < self.device_count()
        return 1 << 30, 2 << 30  # free and total

    def current_device(self):
        return 0

    def get_device_name(self, device):
        return "stand-in"

    def empty_cache(self):
        assert not capturing()

    def graph_pool_handle(self):
        return 1, 0

    def current_stream(self):
        return getattr(_state, "stream", None)

    @contextmanager
    def device(self, index):
        assert index < self.device_count()
        yield

    @contextmanager
    def stream(self, stream):
        before = self.current_stream()
        _state.stream = stream
        try:
            yield
        finally:
            _state.stream = before

    @contextmanager
    def graph(self, graph, pool=None, stream=None, capture_error_mode="global"):
        assert capture_error_mode in ("global", "thread_local", "relaxed")
        _state.graph = graph
        try:
            with _Recorder():
                yield
        finally:
            _state.graph = None


def demand(condition, rule):
    if not condition:
        raise RuntimeError(f"the vendor's kernel demands that {rule}")
