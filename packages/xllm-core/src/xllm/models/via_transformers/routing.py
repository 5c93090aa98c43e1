"""Finds the routers whose choice goes straight to their experts, and tells what they compute."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from itertools import product
from typing import Any

import torch
from attrs import evolve
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from xllm.backend import RouterSpec, Target
from xllm.models.via_transformers.recognition import agree, is_experts, random_values

CHOICE_BIAS = "e_score_correction_bias"
"""What Transformers' routers call the bias that only sways their choice."""

_ROWS = 64
_LARGEST_SPREAD = 4.0  # of logits; at more, sigmoids round to 1 and tie
_HOST = Target(
    index=0, device=torch.device("cpu"), dtype=torch.float32, activation_dtype=torch.float32
)


class RouteWatcher(TorchFunctionMode):
    """Follows the results of experts' sibling modules through a forward pass."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self._model = model
        self._makers: dict[int, tuple[Tensor, nn.Module]] = {}
        """By its `id`, each result with the module that gave it."""
        self._used_elsewhere: set[nn.Module] = set()
        self._sources: dict[nn.Module, set[nn.Module | None]] = {}
        """For each module of experts, who gave it routes and weights."""
        self._is_in_experts = False

    def routers(self) -> dict[nn.Module, nn.Module]:
        """For modules of experts, the router whose results they alone compute with."""
        found = {}
        for experts, (router, *others) in self._sources.items():
            if router is not None and not others and router not in self._used_elsewhere:
                found[experts] = router
        return found

    @contextmanager
    def watching(self) -> Iterator[None]:
        with ExitStack() as hooks:
            for parent in self._model.modules():
                if sum(map(is_experts, parent.children())) == 1:
                    for child in parent.children():
                        self._hook(child, hooks)
            with self:
                yield

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if not self._is_in_experts:
            for value in (*args, *(kwargs or {}).values()):
                items = value if isinstance(value, list | tuple) else [value]
                self._used_elsewhere.update(filter(None, map(self._maker_of, items)))
        return func(*args, **(kwargs or {}))

    def _hook(self, module: nn.Module, hooks: ExitStack) -> None:
        if is_experts(module):
            enter = module.register_forward_pre_hook(self._enter, with_kwargs=True, prepend=True)
            hooks.enter_context(enter)
        hooks.enter_context(module.register_forward_hook(self._leave))

    def _enter(self, experts: nn.Module, args: Any, kwargs: Any) -> None:
        routes = [*args, *kwargs.values()][1:]
        self._sources.setdefault(experts, set()).update(map(self._maker_of, routes))
        self._is_in_experts = True

    def _leave(self, module: nn.Module, args: Any, output: Any) -> None:
        self._is_in_experts = False
        if len(args) == 1 and type(output) is tuple:
            self._makers |= {id(each): (each, module) for each in output if each is not None}

    def _maker_of(self, value: object) -> nn.Module | None:
        _, maker = self._makers.get(id(value), (None, None))
        return maker


def router_spec_of(module: nn.Module, experts: int, chosen: int) -> tuple[RouterSpec, int] | None:
    """If it is a projection and then a backend's router: that, and how many results it gives."""
    tensors = dict((*module.named_parameters(), *module.named_buffers()))
    weight = tensors.get("weight")
    if weight is None or weight.shape[:-1] != (experts,):
        return None
    if not tensors.keys() <= {"weight", "bias", CHOICE_BIAS}:
        return None

    inputs = weight.shape[1]
    bias, choice_bias = random_values(2, experts) * 0.1
    random = {"weight": random_values(experts, inputs), "bias": bias, CHOICE_BIAS: choice_bias}
    given = {name: random[name].view(tensor.shape) for name, tensor in tensors.items()}
    spreads = torch.linspace(0.5, _LARGEST_SPREAD, _ROWS)[:, None]
    x = random_values(1, _ROWS, inputs)[0] * spreads * inputs**-0.5

    results = torch.func.functional_call(module, given, x)
    got = _as_table(results, experts, chosen)
    logits = nn.functional.linear(x, given["weight"], given.get("bias"))
    choice_bias = choice_bias if CHOICE_BIAS in given else torch.zeros(experts)
    for spec in _candidates(module, experts, chosen):
        if agree(got, _reference_table(spec, logits, choice_bias)):
            return spec, len(results)
    return None


def _candidates(module: nn.Module, experts: int, chosen: int) -> Iterator[RouterSpec]:
    scale = float(getattr(module, "routed_scaling_factor", None) or 1)
    groups = getattr(module, "num_group", None) or getattr(module, "n_group", None) or 1
    chosen_groups = getattr(module, "topk_group", None) or groups
    plain = RouterSpec(experts=experts, chosen=chosen, scale=scale)

    for scoring, normalize in product(("softmax", "sigmoid"), (True, False)):
        spec = evolve(plain, scoring=scoring, normalize=normalize)  # type: ignore[arg-type]
        if chosen_groups == groups or getattr(module, "topk_method", None) == "greedy":
            yield spec
            continue
        for judges in range(1, min(experts // groups, 2) + 1):
            yield evolve(spec, groups=groups, chosen_groups=chosen_groups, group_judges=judges)


def _as_table(results: tuple[Any, ...], experts: int, chosen: int) -> Tensor | None:
    """Each row's weight for each expert. The routes are the integers, beside their weights."""
    fitting = [each for each in results if getattr(each, "shape", None) == (_ROWS, chosen)]
    routes = [each for each in fitting if not each.is_floating_point()]
    weights = [each for each in fitting if each.is_floating_point()]
    if len(routes) != 1 or len(weights) != 1:
        return None
    return torch.zeros(_ROWS, experts).scatter(1, routes[0].long(), weights[0].float())


def _reference_table(spec: RouterSpec, logits: Tensor, choice_bias: Tensor) -> Tensor:
    router = spec.reference(_HOST, choice_bias)
    _, counts, routes = router.dispatch(logits, logits)
    return router.combine(torch.eye(spec.experts).repeat_interleave(counts, dim=0), routes)
