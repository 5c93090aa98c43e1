"""A stand-in for `torch.cuda` and its likes, on the CPU.

Its graphs behave as real ones do: a replay runs the recorded launches on the recorded buffers,
host arguments are frozen, and a capture may not talk to the host.

It is asynchronous in all that a host can observe. One stream runs in order, so kernels may compute
at once, but its copies and replays stay queued until a wait, however long that takes. Until then a
download holds garbage, an upload's source must not change, and a graph is `in_flight`.
"""

import copy
import functools
import threading
from collections import Counter, deque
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
_HOST_READS = (torch.Tensor.tolist, torch.Tensor.item, torch.Tensor.numpy)
_downloads = Counter()
"""By the address of pinned memory, the copies into it that are still queued."""


def _queue():
    stream = getattr(_state, "stream", None)
    assert stream, "launched outside the engine's stream"
    return stream


def capturing():
    """The graph that this thread is capturing, if any."""
    return getattr(_state, "graph", None)


def vendor_op(function):
    """One launch, however much torch the function uses."""

    @functools.wraps(function)
    def launch(*args, **kwargs):
        _queue()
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
        self.in_flight = 0
        """Its replays that nobody has waited for."""

    def add(self, function, args, kwargs, result):
        args, kwargs = pytree.tree_map(_frozen, (args, kwargs))
        launch = SimpleNamespace(function=function, args=args, kwargs=kwargs, result=result)
        self.launches.append(launch)

    def replay(self):
        self.in_flight += 1
        _queue().add(self._finish_replay)
        for launch in self.launches:
            recorded = pytree.tree_leaves(launch.result)
            fresh = pytree.tree_leaves(launch.function(*launch.args, **launch.kwargs))
            for old, new in zip(recorded, fresh, strict=True):
                if isinstance(old, torch.Tensor) and old is not new:
                    old.copy_(new)

    def _finish_replay(self):
        self.in_flight -= 1


class Queue:
    """A stream. Work stays in it until the host waits for an event that was recorded after it."""

    def __init__(self):
        self.queued = 0
        self._unfinished = deque()

    def add(self, finish):
        self.queued += 1
        self._unfinished.append(finish)

    def finish(self, count):
        """The first `count` pieces of work that were ever queued."""
        while self.queued - len(self._unfinished) < count:
            self._unfinished.popleft()()


class Event:
    def __init__(self, enable_timing=False):
        self.enable_timing = enable_timing

    def record(self, stream):
        self.stream = stream
        self.queued = stream.queued

    def synchronize(self):
        assert not capturing(), "a wait is not permitted while the stream is capturing"
        self.stream.finish(self.queued)

    def elapsed_time(self, end):
        """Always the same, so that the first right candidate wins."""
        assert self.enable_timing
        assert end.enable_timing
        return 1.0


class Pinned(torch.Tensor):
    """Page-locked host memory, whose non-blocking copies are queued."""

    @classmethod
    def __torch_function__(cls, func, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        with torch._C.DisableTorchFunctionSubclass():
            if func is torch.Tensor.copy_ and kwargs.get("non_blocking"):
                return _queue_copy(*args)

            pinned = {_address(each) for each in args if isinstance(each, Pinned)}
            if func in _HOST_READS and any(_downloads[address] for address in pinned):
                raise RuntimeError("the host has read a copy from the device without a wait")
            result = func(*args, **kwargs)
            is_view = type(result) is torch.Tensor and _address(result) in pinned
            return result.as_subclass(Pinned) if is_view else result


def _pin(tensor):
    """As in torch, what is pinned already is not copied."""
    return tensor if isinstance(tensor, Pinned) else tensor.clone().as_subclass(Pinned)


def _address(tensor):
    return tensor.untyped_storage().data_ptr()


def _bytes_of(tensor):
    return tensor.contiguous().view(-1).view(torch.uint8)


def _queue_copy(destination, source):
    assert not capturing(), "a copy to or from the host is not permitted while capturing"
    target, values = (each.as_subclass(torch.Tensor) for each in (destination, source))
    snapshot = values.clone()

    def finish_download():
        target.copy_(snapshot)
        _downloads[_address(target)] -= 1

    def finish_upload():
        if not torch.equal(_bytes_of(values), _bytes_of(snapshot)):
            raise RuntimeError("the host has reused a buffer before the device had read it")

    if isinstance(destination, Pinned):
        target.fill_(torch.nan if target.is_floating_point() else 111)
        _downloads[_address(target)] += 1
        _queue().add(finish_download)
    else:
        target.copy_(values)
        _queue().add(finish_upload)
    return destination


class DeviceModule:
    Event = Event

    def Stream(self, device):
        assert device < self.device_count()
        torch.Tensor.pin_memory = _pin  # a CPU build of torch cannot pin
        return Queue()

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
