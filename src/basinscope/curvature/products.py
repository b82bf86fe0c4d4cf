"""Products with a curvature matrix, and the wrappers that scale it or take a part of it.

A new way to take products is one class that satisfies `Products`. The wrappers, the stored
products, the sampling errors and every algorithm then work on it.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal, Protocol

from torch import Tensor

from basinscope.curvature.stability import UpdateRule
from basinscope.curvature.terms import Parts


@dataclass(frozen=True)
class Description:
    """Which matrix the products are of."""

    names: tuple[str, ...]
    options: Mapping[str, Any]  # As a result records them.
    stride: int = 1
    scaling: UpdateRule | Literal["weights"] | None = None

    @property
    def key(self) -> list[object]:
        """What tells a job's matrices apart. Stored products are found by exactly this."""
        scaling = self.scaling if self.scaling == "weights" else self.scaling is None
        return [self.names, self.stride, scaling]


class Products(Protocol):
    """Directions and products are stacks, one for each of the parameters that they name."""

    description: Description

    def multiply(self, directions: Parts, totals: Parts, stride: int = 1) -> None:
        """Fill `totals` with the products, added up over every `stride` terms of the loss."""

    def multiply_by_group(
        self, directions: Parts, part: Parts, totals: Parts, summarise: Callable[[], Any]
    ) -> list[Any]:
        """`summarise()` with the products of each group in `part`, and last those of any penalty.

        They are added up in `totals`, unless that is empty.
        """


class _Wrapper:
    def __init__(self, inner: Products, **changes: Any) -> None:
        self._inner, self.description = inner, replace(inner.description, **changes)

    def multiply(self, directions: Parts, totals: Parts, stride: int = 1) -> None:
        self._inner.multiply(directions, totals, stride)

    def multiply_by_group(
        self, directions: Parts, part: Parts, totals: Parts, summarise: Callable[[], Any]
    ) -> list[Any]:
        return self._inner.multiply_by_group(directions, part, totals, summarise)


class Block(_Wrapper):
    """The diagonal block of some parameters, which are all that its directions name."""

    def __init__(self, inner: Products, names: Sequence[str]) -> None:
        options = {**inner.description.options, "parameters": list(names)}
        super().__init__(inner, names=tuple(names), options=options)


class Subset(_Wrapper):
    """The part that every so many batches contribute. Its groups are still all of them."""

    def __init__(self, inner: Products, stride: int) -> None:
        super().__init__(inner, stride=stride)

    def multiply(self, directions: Parts, totals: Parts, stride: int = 1) -> None:
        self._inner.multiply(directions, totals, stride * self.description.stride)


class Scaled(_Wrapper):
    """R·H·R for a diagonal R, whose entries `root` gives for a parameter's name."""

    def __init__(
        self, inner: Products, root: Callable[[str], Tensor], by: UpdateRule | Literal["weights"]
    ) -> None:
        options = dict(inner.description.options, preconditioner=by)
        if isinstance(by, UpdateRule):
            options |= {"preconditioner": by.name, "learning_rate": by.learning_rate}
        super().__init__(inner, scaling=by, options=options)
        self._root = root

    def multiply(self, directions: Parts, totals: Parts, stride: int = 1) -> None:
        self._inner.multiply(self._scaled(directions), totals, stride)
        self._scale(totals)

    def multiply_by_group(
        self, directions: Parts, part: Parts, totals: Parts, summarise: Callable[[], Any]
    ) -> list[Any]:
        def summarise_scaled() -> Any:
            self._scale(part)
            return summarise()

        scaled = self._scaled(directions)
        found = self._inner.multiply_by_group(scaled, part, totals, summarise_scaled)
        self._scale(totals)
        return found

    def _scaled(self, parts: Parts) -> Parts:
        return {name: part * self._root(name) for name, part in parts.items()}

    def _scale(self, parts: Parts) -> None:
        for name, part in parts.items():
            part.mul_(self._root(name))
