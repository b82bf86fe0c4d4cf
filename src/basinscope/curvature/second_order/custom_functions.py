"""Catching a custom `autograd.Function` whose backward hides its own derivative.

A backward that is `once_differentiable`, leaves PyTorch, or reuses a value stored by the forward
pass raises no error when differentiated: its curvature just counts as zero. A backward that is
rightly constant, such as a ReLU's, looks the same in the graph. So the test is numerical.
"""

from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import BackwardCFunction

from basinscope.curvature.second_order.differentiable import (
    NoSecondDerivativeError,
    gradient_of,
    pull_back,
    shifted,
)

_TOLERANCE = 0.01


@dataclass
class _Call:
    """What one backward was given, and what it returned."""

    name: str
    cotangents: list[Tensor] = field(default_factory=list)
    results: list[Tensor] = field(default_factory=list)


def custom_nodes(*roots: Tensor) -> list[Any]:
    """The nodes under `roots` whose backward is written in Python, in a repeatable order."""
    pending: list[Any] = [root.grad_fn for root in roots]
    seen, found = set(), []
    while pending:
        node = pending.pop()
        if node is not None and node not in seen:
            seen.add(node)
            pending += [child for child, _ in node.next_functions]
            if isinstance(node, BackwardCFunction):
                found.append(node)
    return found


def check_custom_functions(loss: Callable[[], Tensor], parameters: Sequence[Tensor]) -> None:
    """Raise unless autograd sees how each custom backward varies with all that it reads."""
    generator = torch.Generator().manual_seed(0)
    direction = [_random_like(p, generator) * _typical_size(p) for p in parameters]
    step = 1e-5 if parameters[0].dtype == torch.float64 else 1e-3
    with shifted(parameters, direction, step):
        ahead = _record(loss, parameters, create_graph=False)
    with shifted(parameters, direction, -step):
        behind = _record(loss, parameters, create_graph=False)
    calls = _record(loss, parameters, create_graph=True)
    for call in calls:
        if not all(_follows_cotangents(result, call.cotangents) for result in call.results):
            raise NoSecondDerivativeError(
                call.name, "its backward is once_differentiable, or leaves the autograd graph"
            )
    # Weights that route examples may change the graph, and then there is nothing to compare.
    for call, after, before in zip(calls, ahead, behind, strict=False):
        if not _signature(call) == _signature(after) == _signature(before):
            return
        for result, high, low in zip(call.results, after.results, before.results, strict=True):
            weights = _smooth_change_weights(result.detach(), high, low)
            if weights is None:
                continue
            seen = _dot(pull_back([result], [weights], parameters), direction) * 2 * step
            if abs(seen - 1) > _TOLERANCE:
                raise NoSecondDerivativeError(
                    call.name,
                    "its backward uses values that are cut off from the autograd graph "
                    "(compute them from the tensors given to ctx.save_for_backward)",
                )


def _record(
    loss: Callable[[], Tensor], parameters: Sequence[Tensor], *, create_graph: bool
) -> list[_Call]:
    """Run a backward pass in which each custom node is fed fixed random cotangents."""
    value = loss()
    calls = []
    with ExitStack() as hooks:
        for seed, node in enumerate(custom_nodes(value)):
            call = _Call(node.name().removesuffix("Backward"))
            hooks.enter_context(node.register_prehook(partial(_feed, call, seed)))
            hooks.enter_context(node.register_hook(partial(_note, call)))
            calls.append(call)
        gradient_of(value, parameters, create_graph=create_graph)
    return calls


def _feed(call: _Call, seed: int, given: Sequence[Tensor | None]) -> tuple[Tensor | None, ...]:
    generator = torch.Generator().manual_seed(seed)
    fed = [None if g is None else _random_like(g, generator).requires_grad_() for g in given]
    call.cotangents = [cotangent for cotangent in fed if cotangent is not None]
    return tuple(fed)


def _note(call: _Call, results: Sequence[Tensor | None], _given: object) -> None:
    call.results = [result for result in results if result is not None]


def _signature(call: _Call) -> tuple[str, list[torch.Size]]:
    return call.name, [tensor.shape for tensor in call.cotangents + call.results]


def _follows_cotangents(result: Tensor, cotangents: list[Tensor]) -> bool:
    """A backward is linear in its cotangents, so its derivative along them is itself."""
    weights = result.detach()
    expected = _dot([weights], [weights])
    seen = _dot(pull_back([result], [weights], cotangents), cotangents)
    return not abs(seen - expected) > 0.01 * expected


def _smooth_change_weights(middle: Tensor, high: Tensor, low: Tensor) -> Tensor | None:
    """Weights w with w·(high − low) = 1, on the entries that change smoothly and not by jumps."""
    if not middle.numel():
        return None
    change = high - low
    moved = change.abs() > 300 * torch.finfo(middle.dtype).eps * middle.abs().max()
    smooth = moved & ((high + low - 2 * middle).abs() < 0.05 * change.abs())
    if smooth.sum() <= moved.sum() / 2:
        return None
    clear = smooth & (change.abs() >= change[smooth].abs().median())
    return torch.where(clear, 1 / change, 0) / clear.sum()


def _dot(left: Sequence[Tensor | None], right: Sequence[Tensor]) -> float:
    pairs = zip(left, right, strict=True)
    return sum(float((a * b).detach().sum()) for a, b in pairs if a is not None)


def _random_like(tensor: Tensor, generator: torch.Generator) -> Tensor:
    return torch.randn(tensor.shape, generator=generator).to(tensor)


def _typical_size(parameter: Tensor) -> float:
    return max(float(parameter.detach().abs().mean()), 0.01)
