"""Checks of the stream and the memory hook."""

import copy

import torch

from xllm.conformance.context import CheckContext, require


def check_stream(trial: CheckContext) -> None:
    trial.case, trial.accepted = "copies in a row, then one wait", 1
    sent = [trial.integers(1000, 300) for _ in range(12)]
    with trial.stream.scope():
        buffer, results = trial.place(torch.zeros(300, dtype=torch.int32)), []
        for values in sent:
            host = values.numpy().copy()
            results.append(trial.stream.upload(buffer, host) + 1)
            host[:] = -1  # the caller's array is its own again once `upload` returns
        received = trial.stream.fetch(*results)
    require(
        all(torch.equal(a + 1, b.int()) for a, b in zip(sent, received, strict=True)),
        "values changed on the way",
    )

    trial.case = "a wait that fails"
    stream, failure = copy.copy(trial.backend.stream), RuntimeError("injected")

    def fail(event: object) -> None:
        raise failure

    vars(stream)["wait"] = fail
    with stream.scope():
        status = stream.synchronize(stream.record())
    require(status.error is failure, "synchronize did not return the error that wait raised")
    require(status.seconds >= 0, "the time waited is negative")


def check_memory(trial: CheckContext) -> None:
    trial.case, trial.accepted = "the figures", 1
    free, total = (memory := trial.backend.memory_info()).free, memory.total
    require(
        all(count is None or isinstance(count, int) for count in (free, total)),
        f"{memory} is not in whole bytes",
    )
    require(total is None or total > 0, f"the total is {total}; what is unknown must be None")
    require(free is None or 0 <= free <= (total or free), f"{free} bytes are free of {total}")
    require(free != 0 or total, "nothing is free of an unknown total; what is unknown must be None")
