"""The check of collectives, between two ranks."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from datetime import timedelta
from typing import Any

import torch
from torch import Tensor, distributed

from xllm.backend.collectives import CollectivesSpec
from xllm.config import dtype_name
from xllm.conformance.context import CheckContext, require
from xllm.conformance.model import compare_with_reference

_TIMEOUT = timedelta(seconds=30)
_WIDTHS = [5, 38]
_VOCABULARY = [range(11), range(11, 30)]


def check_collectives(context: CheckContext) -> None:
    """On the host, two threads are the ranks. Elsewhere a model runs on two real devices."""
    capabilities = context.backend.capabilities
    if not capabilities.on_host:
        if len(context.plugin.detection.devices) > context.target.index + 1:
            context.begin("a model on two devices")
            compare_with_reference(context, tp_size=2)
        return
    if capabilities.collective == "gloo" and {"collectives", "op"} & set(context.backend.served):
        _check_on_threads(context)


def _check_on_threads(context: CheckContext) -> None:
    context.case = "two ranks"
    data = context.data
    terms = data.random(2, 7, 37)
    table = data.integers(100, _VOCABULARY[-1].stop, 37).to(context.target.dtype)  # exact if packed
    tokens = torch.tensor([0, 10, 11, 29, 3], dtype=torch.int32)
    whole = data.random(3, sum(_WIDTHS))
    store = distributed.HashStore()

    def run_rank(rank: int) -> list[Tensor] | None:
        dtype = dtype_name(context.target.dtype)
        with closing(CheckContext(context.plugin, context.target.index, dtype, False)) as own:
            op = own.backend.make(CollectivesSpec(), group=_loopback_group(store, rank))
            if own.backend.declined:
                return None
            held = _VOCABULARY[rank]
            part = own.backend.embedding(table[held.start : held.stop])
            columns = whole.split_with_sizes(_WIDTHS, dim=1)[rank].contiguous()
            return [
                *own.run(op.sum, terms[rank]),
                *own.run(op.look_up, part, tokens, held),
                *own.run(op.gather, columns, _WIDTHS),
            ]

    with ThreadPoolExecutor(2) as threads:
        first, second = threads.map(run_rank, range(2))
    if first is None or second is None:
        return

    expected = {"sum": terms.sum(0), "look_up": table[tokens].float(), "gather": whole}
    for (name, right), on_first, on_second in zip(expected.items(), first, second, strict=True):
        context.begin(name)
        context.compare(on_first, right)
        require(torch.equal(on_first, on_second), "the ranks' results differ")


def _loopback_group(store: Any, rank: int) -> Any:
    gloo: Any = distributed.ProcessGroupGloo
    options = gloo._Options()
    options._devices = [gloo.create_device(hostname="127.0.0.1")]
    options._timeout = _TIMEOUT
    return gloo(store, rank, 2, options)
