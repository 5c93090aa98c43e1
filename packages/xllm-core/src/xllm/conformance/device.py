"""The checks of the stream and of the memory hook."""

import copy

import torch

from xllm.conformance.context import CheckContext, require


def check_stream(context: CheckContext) -> None:
    if "stream" in context.backend.served:
        _check_copies(context)
        _check_failure(context)


def _check_copies(context: CheckContext) -> None:
    context.begin("copies in a row, then one wait")
    sent = [context.data.integers(1000, 300) for _ in range(12)]
    results = []
    with context.stream.scope():
        buffer = context.to_device(torch.zeros(300, dtype=torch.int32))
        for values in sent:
            host = values.numpy().copy()
            context.stream.upload(buffer, torch.from_numpy(host))
            results.append(buffer + 1)
            host[:] = -1  # the caller's array is its own again once `upload` returns
        received = context.stream.fetch(*results)

    for before, after in zip(sent, received, strict=True):
        require(torch.equal(before + 1, after.int()), "values changed on the way")


def _check_failure(context: CheckContext) -> None:
    context.begin("a wait that fails")
    failure = RuntimeError("injected")

    def fail(event: object) -> None:
        raise failure

    stream = copy.copy(context.backend.stream)
    vars(stream)["wait"] = fail
    with stream.scope():
        status = stream.synchronize(stream.record())
    require(status.error is failure, "synchronize did not return the error that wait raised")
    require(status.seconds >= 0, "the time waited is negative")


def check_memory(context: CheckContext) -> None:
    if "memory_info" not in context.backend.served:
        return
    context.begin("the figures")
    memory = context.backend.memory_info()
    free, total = memory.free, memory.total

    for count in (free, total):
        require(count is None or isinstance(count, int), f"{memory} is not in whole bytes")
    require(total is None or total > 0, f"the total is {total}; what is unknown must be None")
    require(free is None or 0 <= free <= (total or free), f"{free} bytes are free of {total}")
    require(free != 0 or total, "nothing is free of an unknown total; what is unknown must be None")
