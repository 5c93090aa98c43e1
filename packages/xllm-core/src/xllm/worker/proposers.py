"""The proposers of draft tokens that an engine gets, by its settings and what has been loaded."""

from collections.abc import Sequence
from typing import Any

from xllm.backend.graphs import IMAGE_MASK
from xllm.engine.commands import Executor
from xllm.engine.scheduler import Policy
from xllm.engine.speculation.head import HeadProposer
from xllm.engine.speculation.proposers import Cost, DraftModel, PromptLookup, Proposer
from xllm.models.heads.base import DraftHead
from xllm.worker.loader import LoadedModel
from xllm.worker.worker import Worker

_CHANCE_OF_COPY = 0.95
_CHANCE_OF_OTHERS = 0.75


def choose_proposers(
    worker: Worker, executors: Sequence[Executor], policy: Policy
) -> dict[str, Proposer]:
    """Unasked, only those that a batch-invariant backend lists: there the output cannot tell."""
    config = worker.config
    backend = worker.backend
    is_asked = config.asks_for_speculation
    if config.num_speculative_tokens == 0 or not (is_asked or backend.batch_invariant):
        return {}

    proposers: dict[str, Proposer] = {}
    if draft := worker.models.draft:
        name = _name(worker, draft)
        proposers[name] = _draft_proposer(worker, draft, executors[1], policy)
    may_look_up = is_asked or "lookup" in backend.capabilities.proposers
    if may_look_up and config.speculative_algorithm in ("auto", "lookup"):
        proposers["lookup"] = PromptLookup()
    return proposers


def _name(worker: Worker, draft: LoadedModel) -> str:
    is_head = isinstance(draft.model, DraftHead)
    if worker.config.draft_model:
        return "eagle3" if is_head else "draft_model"
    return "mtp" if is_head else "quantized"


def _draft_proposer(
    worker: Worker, draft: LoadedModel, executor: Executor, policy: Policy
) -> DraftModel:
    main = worker.models.main
    is_copy = draft.model.cache is main.model.cache
    arithmetic = (draft.size.body + draft.size.head) / (main.size.body + main.size.head)
    shared: dict[str, Any] = {
        "executor": executor,
        "policy": policy,
        "vocab_size": draft.model.vocab_size,
        "shares_cache": is_copy,
        "synchronous": not worker.backend.capabilities.asynchronous,
        "chance": _CHANCE_OF_COPY if is_copy else _CHANCE_OF_OTHERS,
    }
    if isinstance(draft.model, DraftHead):
        cost = Cost(arithmetic, arithmetic)  # its bytes leave out the tables that it shares
        takes_images = IMAGE_MASK in draft.model.named_inputs
        return HeadProposer(**shared, cost=cost, takes_images=takes_images)

    cost = Cost(draft.bytes / main.bytes, arithmetic)
    return DraftModel(**shared, cost=cost, is_ready=lambda: not draft.late or draft.late.is_ready)
