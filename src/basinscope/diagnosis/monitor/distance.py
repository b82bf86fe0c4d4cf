"""How far the weights that train have moved since a monitor began."""

import math
from collections.abc import Iterable

from basinscope.curvature.parameter_names import named_parameters
from basinscope.linalg.symmetric import norm
from basinscope.objective.landscape import Landscape
from basinscope.weights.points import Point


class DistanceFromStart:
    """A frozen layer may be unfrozen later, so its start is kept too, unless it is a large base."""

    def __init__(self, landscape: Landscape, start: Point) -> None:
        weights = dict(named_parameters(landscape.model))
        self._base = {name: weights[name] for name in landscape.frozen_base}
        self._start = {name: start[name].cpu() for name in weights.keys() - self._base.keys()}
        self._trained: dict[str, None] = {}

    def note_unfrozen(self) -> None:
        """Call it at each step. A part of the base then counts from the end of its first one."""
        for name in [name for name, weight in self._base.items() if weight.requires_grad]:
            self._start[name] = self._base.pop(name).detach().to("cpu", copy=True)

    def __call__(self, point: Point, trainable: Iterable[str]) -> float:
        self.note_unfrozen()
        self._trained |= dict.fromkeys(trainable)
        weights = ((name, point[name].cpu()) for name in self._trained)
        moves = (now - self._start.setdefault(name, now) for name, now in weights)
        return math.hypot(*(norm(move.flatten()) for move in moves))
