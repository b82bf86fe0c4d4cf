"""Adapters of `peft` merged as their changes to the weights: mean(BA) is not mean(B)·mean(A)."""

import torch
from torch import nn

from basinscope.errors import BasinscopeError
from basinscope.objective.copies import unwrapped
from basinscope.runtime.logs import attempt
from basinscope.weights.points import Point
from basinscope.weights.pretrained.adapters import (
    NotFoldableError,
    factor_names,
    unloaded,
    with_empty_adapter,
)
from basinscope.weights.pretrained.parts import differ, has_adapter, network_in, tied_names, twin


def folded(point: Point, model: nn.Module) -> Point:
    """The same function with the adapter's change in the base's weights, and the adapter empty.

    An adapter that changes no weights, such as a prompt, stays as it is.
    """
    model = unwrapped(model)
    if not has_adapter(model):
        return point
    with attempt("merging adapters as their changes to the weights", NotFoldableError):
        adapted, prefix = twin(model, point), network_in(model)[0]
        found = with_empty_adapter(unloaded(adapted), adapted, "The merge")
        state = {prefix + name: tensor for name, tensor in found.items()}
        if names := next((names for names in tied_names(model) if differ(state, names)), None):
            raise BasinscopeError(
                f"{names[0]} and {names[1]} are tied, and the adapters change only one of them, "
                "so the model cannot hold their merge. Give each a parameter of its own, as "
                "hub_objective(..., checkpoints=[...]) does, or use merge, which keeps an adapter."
            )
        return {name: state.get(name, tensor).to(tensor) for name, tensor in point.items()}
    return point


def sharing_factors(points: list[Point]) -> list[Point]:
    """The adapters with one A, so that their mean is the truncated SVD of the mean product."""
    points = [dict(point) for point in points]
    for down, up in list(factor_names(points[0])):
        downs, ups = ([point[name].flatten(1) for point in points] for name in (down, up))
        rank = len(downs[0])
        if all(each.equal(downs[0]) for each in downs) or rank > min(len(ups[0]), len(downs[0].T)):
            continue
        basis, triangle = torch.linalg.qr(torch.cat(downs).T)
        right = torch.linalg.svd(torch.cat(ups, 1) @ triangle.T, full_matrices=False).Vh
        shared = right[:rank] @ basis.T
        for point, own_down, own_up in zip(points, downs, ups, strict=True):
            point[up] = (own_up @ (own_down @ shared.T)).reshape(point[up].shape)
            point[down] = shared.reshape(point[down].shape)
    return points
