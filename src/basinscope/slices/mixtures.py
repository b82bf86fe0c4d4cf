"""What must be known of some checkpoints before their weights are mixed.

Codes, masks and index tables have no average, and a batch norm that was frozen in training must
keep its statistics. Both are observed in the checkpoints, and neither is read from a name.
"""

from collections.abc import Callable, Collection, Iterable, Mapping
from itertools import permutations

import torch
from torch import Tensor

from basinscope.errors import BasinscopeError
from basinscope.objective.copies import stored_tensors, unwrapped
from basinscope.objective.landscape import Landscape
from basinscope.objective.observations import Observation, first_difference, observe, thin
from basinscope.runtime.logs import UNSUPPORTED
from basinscope.weights.points import Point, equal

_FLOAT8 = (torch.float8_e4m3fn, torch.float8_e5m2, torch.float8_e4m3fnuz, torch.float8_e5m2fnuz)


def between(landscape: Landscape, named: Mapping[str, Point]) -> Landscape:
    """The landscape on which to measure mixtures of these checkpoints, if they have any."""
    first, *others = named.items()
    for other in others:
        require_mixable(landscape, dict([first, other]))
    return landscape.with_frozen_norms(named.values())


def require_mixable(landscape: Landscape, pair: Mapping[str, Point]) -> None:
    """Refuse two checkpoints that differ in a tensor that has no average, if that matters."""
    if len(pair) < 2:
        return
    for point, other in permutations(pair.values()):
        if name := _discrete(landscape, point, other):
            kind = str(point[name].dtype).removeprefix("torch.")
            cause = f"holds {kind} values, such as quantised codes, a mask or indices"
        elif found := _scaled_codes(landscape, point, other):
            name, cause = found[0], f"holds codes or a mask, and its factor {found[1]} differs too"
        else:
            continue
        raise BasinscopeError(
            f"{name} differs between {' and '.join(pair)} and changes the outputs. It {cause}, so "
            "the checkpoints have no average. Turn them into plain floating-point weights first "
            "(dequantise them, or apply the mask), or give them all the same."
        )


def _discrete(landscape: Landscape, point: Point, other: Point) -> str | None:
    """A tensor of integers or booleans whose value in `other` would change the outputs."""
    names = [
        name
        for name, tensor in point.items()
        if not (tensor.is_floating_point() or tensor.is_complex() or equal(tensor, other[name]))
    ]
    if not names:
        return None
    changes = _comparison(landscape, point, names)
    if not changes({name: other[name] for name in names}):
        return None
    return next((name for name in names if changes({name: other[name]})), names[0])


def _scaled_codes(landscape: Landscape, point: Point, other: Point) -> tuple[str, str] | None:
    """Codes that are kept as floats, and their scale. The mean of a product is not that of means.

    A scale is a tensor of the same layer that undoes a doubling of the codes.
    """
    moving = [n for n, t in point.items() if t.is_floating_point() and not equal(t, other[n])]
    for name in _codes(landscape, point, moving):
        layer = name[: name.rfind(".") + 1]
        scales = [each for each in moving if each != name and each.startswith(layer)]
        doubled = {name: 2 * point[name]}
        if not scales or not (changes := _comparison(landscape, point, [name]))(doubled):
            continue
        for scale in scales:
            if not all(changes(doubled | {scale: factor * point[scale]}) for factor in (0.5, 2)):
                return name, scale
    return None


def _codes(landscape: Landscape, point: Point, names: Iterable[str]) -> list[str]:
    """Those that the model keeps in float8, or that are untrained and take as few values."""
    own, trained = stored_tensors(unwrapped(landscape.model))[0], set(landscape.layout.names)
    return [
        name
        for name in names
        if (name in own and own[name].dtype in _FLOAT8)
        or (name not in trained and _is_coarse(point[name]))
    ]


def _is_coarse(tensor: Tensor) -> bool:
    values = thin(tensor).float()
    if values.unique().numel() < 2:
        return False
    return any(map(values.equal, (values.round(), *(values.to(kind).float() for kind in _FLOAT8))))


def _comparison(
    landscape: Landscape, point: Point, names: Collection[str]
) -> Callable[[Point], bool]:
    """Tells whether other values of some tensors change the outputs at `point`."""
    landscape.check(point)
    replica, batches = landscape.replica, [landscape.sample]
    if any(point[name].numel() > 1 for name in names):  # A row may matter to one example alone.
        replica.load(point)
        weights = landscape.variant(batchnorm="keep").evaluator().batch_shares
        batches = [each.batch for each in weights.weighted_batches(weights.batch_size)]

    @torch.no_grad()
    def outputs(values: Point) -> list[Observation] | None:
        replica.load(point | values)
        try:
            return [observe(replica, batch) for batch in batches]
        except UNSUPPORTED:  # As with another's indices, or at a diverged point.
            return None

    before = outputs({})

    def changes(values: Point) -> bool:
        if before is None:
            return False
        after = outputs(values)
        return after is None or any(map(first_difference, before, after))

    return changes
