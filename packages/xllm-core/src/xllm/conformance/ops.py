"""Checks of the model's ops. Each has shapes that fit no tile, and one that real models have."""

from collections.abc import Callable
from itertools import product
from operator import methodcaller
from typing import get_args

import torch
from torch import Tensor

from xllm.backend import Activation, Code, Router, RouterSpec
from xllm.conformance.context import CheckContext

_ROWS = (1, 2, 3, 7, 33, 101)
_ACTIVATIONS: tuple[Activation, ...] = get_args(Activation)


def check_embedding(trial: CheckContext) -> None:
    for vocab, width in [(67, 37), (257, 128)]:
        if ops := trial.make(
            f"{vocab} tokens of width {width}",
            methodcaller("embedding", trial.matrix(vocab, width)),
        ):
            tokens = torch.cat(
                [torch.tensor([0, vocab - 1], dtype=torch.int32), trial.integers(vocab, 31)]
            )
            trial.agree(ops[0].lookup, ops[1].lookup, tokens)
            trial.agree(*ops, trial.random(5, width))
    trial.race(methodcaller("embedding", trial.weight(16384, 1024)), trial.random(4, 1024))


def check_linear(trial: CheckContext) -> None:
    for inputs, outputs, biased in [
        (1, 1, False),
        (37, 83, True),
        (131, 17, False),
        (256, 320, True),
    ]:
        factory = methodcaller(
            "linear", trial.matrix(outputs, inputs), trial.weight(outputs) if biased else None
        )
        if ops := trial.make(f"{inputs} to {outputs}", factory):
            for rows in _ROWS:
                trial.agree(*ops, trial.random(rows, inputs), strided=rows == 3)
    trial.race(methodcaller("linear", trial.weight(4096, 2048)), trial.random(16, 2048))


def check_grouped_matmul(trial: CheckContext) -> None:
    for (inputs, outputs), activation in product([(37, 42), (128, 256)], (None, *_ACTIVATIONS)):
        weight = trial.matrix(5, outputs, inputs)
        case = f"{inputs} to {outputs} with {activation or 'no activation'}"
        if ops := trial.make(case, methodcaller("grouped_matmul", weight, activation)):
            for counts in ([0, 0, 0, 0, 1], [3, 0, 70, 1, 0]):
                trial.agree(
                    *ops, trial.random(sum(counts), inputs), torch.tensor(counts, dtype=torch.int32)
                )
        identity = torch.eye(256, dtype=trial.target.dtype)[None]
        if (
            activation
            and inputs == 128
            and (ops := trial.make(case, methodcaller("grouped_matmul", identity, activation)))
        ):
            _tell_activations_apart(trial, *ops, torch.ones(1, dtype=torch.int32))
    evenly = torch.full((16,), 4, dtype=torch.int32)
    trial.race(
        methodcaller("grouped_matmul", trial.weight(16, 1024, 1024), "silu"),
        trial.random(64, 1024),
        evenly,
    )


def check_quantized(trial: CheckContext) -> None:
    """A last group that is short, one group for a whole row, and inputs out of order."""
    for kind in (kind for kind in get_args(Code) if kind in trial.backend.capabilities.features):
        for inputs, group, ordered in [(75, 32, True), (300, 300, True), (128, 64, False)]:
            weight, case = (
                trial.quantized(kind, group, 41, inputs, ordered=ordered),
                f"{kind} in groups of {group}",
            )
            if ops := trial.make(case, methodcaller("linear", weight, trial.weight(41))):
                for rows in (1, 3, 22):
                    trial.agree(*ops, trial.random(rows, inputs), strided=rows == 3)
        if ops := trial.make(
            f"a table in {kind}", methodcaller("embedding", trial.quantized(kind, 32, 41, 75))
        ):
            trial.agree(ops[0].lookup, ops[1].lookup, trial.integers(41, 9))
        experts = methodcaller("grouped_matmul", trial.quantized(kind, 32, 3, 42, 75), "silu")
        if ops := trial.make(f"experts in {kind}", experts):
            trial.agree(
                *ops, trial.random(9, 75, scale=0.1), torch.tensor([2, 0, 7], dtype=torch.int32)
            )
    if trial.accepted:
        trial.race(
            methodcaller("linear", trial.quantized(weight.kind, 64, 4096, 2048)),
            trial.random(1, 2048),
        )


def check_head_linear(trial: CheckContext) -> None:
    for heads, outputs, inputs in [(3, 21, 37), (2, 128, 64)]:
        if ops := trial.make(
            f"{inputs} to {outputs}",
            methodcaller("head_linear", trial.matrix(heads, outputs, inputs)),
        ):
            for rows in (1, 7):
                trial.agree(*ops, trial.random(rows, heads, inputs))
    trial.race(methodcaller("head_linear", trial.weight(16, 512, 128)), trial.random(16, 16, 128))


def check_router(trial: CheckContext) -> None:
    cases = {
        "softmax": RouterSpec(experts=7, chosen=3),
        "groups, scaled": RouterSpec(
            experts=12, chosen=3, normalize=False, scale=2.5, groups=4, chosen_groups=2
        ),
        "sigmoid": RouterSpec(
            experts=12, chosen=4, scoring="sigmoid", groups=3, chosen_groups=2, group_judges=2
        ),
    }
    if "expert_parallel" in trial.backend.capabilities.features:
        cases["some experts"] = RouterSpec(experts=7, chosen=3, held=range(2, 6))
    for case, spec in cases.items():
        if ops := trial.make(
            case, methodcaller("router", spec, trial.random(spec.experts, scale=0.1))
        ):
            for rows in (1, 33):
                trial.agree(
                    *map(_through_experts, ops),
                    trial.random(rows, 37),
                    trial.random(rows, spec.experts),
                )


def _through_experts(router: Router) -> Callable[[Tensor, Tensor], Tensor]:
    """Expert `i` multiplies by `i + 1`."""

    def route(x: Tensor, logits: Tensor) -> Tensor:
        rows, counts, routes = router.dispatch(x, logits)
        factors = (torch.arange(len(rows), device=x.device)[:, None] >= counts.cumsum(0)).sum(
            1, keepdim=True
        ) + 1
        return router.combine(rows * factors.to(rows.dtype), routes)

    return route


def check_norm(trial: CheckContext) -> None:
    for width in (1, 37, 960):
        if ops := trial.make(
            f"width {width}",
            methodcaller("norm", trial.random(width).to(trial.target.activation_dtype), 1e-5),
        ):
            for rows, scale in zip(
                _ROWS, (1, 1e-3, 300, 1, 1, 1), strict=True
            ):  # eps matters; float16 squares overflow
                x, residual = (
                    trial.random(rows, width, scale=scale),
                    trial.random(rows, width, scale=scale),
                )
                trial.agree(*ops, x, None)
                trial.agree(*ops, x, residual, strided=rows == 3)
    trial.race(
        methodcaller("norm", trial.weight(2048), 1e-5),
        trial.random(256, 2048),
        trial.random(256, 2048),
    )


def check_rope(trial: CheckContext) -> None:
    for size in (6, 80, 128):
        angles = trial.random(500, size // 2, scale=3)
        factory = methodcaller("rope", torch.cat([angles.cos(), angles.sin()], dim=1))
        if ops := trial.make(f"heads of {size}", factory):
            for rows in (1, 7, 33):
                q, k = trial.random(rows, 3 * size), trial.random(rows, size)
                trial.agree(*ops, q, k, trial.integers(500, rows), strided=True)
    trial.race(factory, trial.random(256, 2048), trial.random(256, 512), trial.integers(500, 256))


def check_gated_activation(trial: CheckContext) -> None:
    for activation in _ACTIVATIONS:
        if ops := trial.make(activation, methodcaller("gated_activation", activation)):
            for rows, width, scale in [(1, 1, 1), (7, 37, 3), (3, 2560, 30)]:
                trial.agree(*ops, trial.random(rows, 2 * width, scale=scale), strided=rows == 7)
            _tell_activations_apart(trial, *ops)
    trial.race(methodcaller("gated_activation", "silu"), trial.random(256, 8192))


def _tell_activations_apart(
    trial: CheckContext, op: Callable[..., Tensor], judge: Callable[..., Tensor], *rest: Tensor
) -> None:
    """Around -3 the two GELUs differ by a tenth, which even bfloat16 shows if small values count in full."""
    x = torch.cat([torch.linspace(-3.5, -2, 128).bfloat16().float(), torch.ones(128)])[None]
    trial.compare(
        trial.run(op, x, *rest)[0], judge(x, *rest), tolerance=max(trial.tolerance, 1e-3), floor=0
    )
