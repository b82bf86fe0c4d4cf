"""The orders that bring one set of tensors closest to another (Ainsworth et al., 2023).

With all other groups held, the best order of one group is a linear assignment. The search goes
round the groups until none improves. The tensors are weights, or standardised activations.
"""

from collections import defaultdict
from collections.abc import Callable, Collection, Iterable
from dataclasses import dataclass

import numpy as np
import torch
from scipy.optimize import linear_sum_assignment
from torch import Tensor

from basinscope.basins.symmetry.permutations import Block, Group, Orders, Place, identity, moved
from basinscope.runtime.progress import task
from basinscope.weights.points import Point

# A round that shortens the squared distance by less than this share of it is the last.
_WORTHWHILE = 1e-4
_MOST_ROUNDS = 100


@dataclass(frozen=True, eq=False)
class BlockPair:
    """One block in both networks."""

    block: Block
    reference: Tensor
    other: Tensor

    def distance(self, orders: Orders) -> float:
        difference = self.reference - self.block.reorder(self.other, orders)
        return float(difference.square_().sum())

    def rows(self, dims: tuple[int, ...], orders: Orders) -> tuple[Tensor, Tensor]:
        """Both blocks with `dims` in front and the rest flat, the rest in their current order."""
        front = tuple(range(len(dims)))
        sizes = [self.reference.shape[dim] for dim in dims]
        other = self.block.reorder(self.other, orders, but=dims)
        return (
            self.reference.movedim(dims, front).reshape(*sizes, -1),
            other.movedim(dims, front).reshape(*sizes, -1),
        )

    def beside(self, dims: Iterable[int | None]) -> list[Place]:
        return [place for place in self.block.places if place.dim not in dims]


def block_pair(block: Block, reference: Tensor, other: Tensor) -> BlockPair:
    return BlockPair(block, block.view(reference), block.view(other))


def weight_terms(
    blocks: Iterable[Block], reference: Point, other: Point, parameters: Collection[str]
) -> list[BlockPair]:
    return [
        block_pair(block, reference[block.tensor], other[block.tensor])
        for block in blocks
        if block.tensor in parameters and other[block.tensor].is_floating_point()
    ]


Occurrence = tuple[BlockPair, Place]
# Whether a term may be used, given the places in it that the step does not reorder.
Trust = Callable[[list[Place]], bool]


def match(terms: list[BlockPair], *, seed: int) -> dict[Group, Tensor]:
    """The permutations, identities aside, at a local minimum of the squared distance."""
    search = _Search(terms)
    with task("Matching units") as advance:
        search.spread_from_fixed_axes(advance)
        search.descend(np.random.default_rng(seed), advance)
    return {group: order for group, order in search.orders.items() if moved(group, search.orders)}


class _Search:
    def __init__(self, terms: list[BlockPair]) -> None:
        self.terms = terms
        self.orders: dict[Group, Tensor] = {}
        self.occurrences: dict[Group, list[Occurrence]] = defaultdict(list)
        for term in terms:
            for place in term.block.places:
                self.occurrences[place.group].append((term, place))
        self.groups = list(self.occurrences)
        self.children = {
            group: [child for child in self.groups if child.parent is group]
            for group in self.groups
        }
        self.distances = {term: term.distance({}) for term in terms}

    def spread_from_fixed_axes(self, advance: Callable[[], None]) -> None:
        """Start from the inputs and outputs, and use only terms whose other axes are settled.

        Unmatched neighbours then add no noise, so a permuted copy is recovered exactly.
        """
        waiting = dict.fromkeys(self.groups)

        def settled(places: list[Place]) -> bool:
            return not any(place.group in waiting for place in places)

        while ready := [group for group in waiting if group.parent not in waiting]:
            group = max(ready, key=lambda group: self._evidence(group, settled))
            proposal = self._propose(group, settled)
            self.orders |= {g: order for g, order in proposal.items() if moved(g, proposal)}
            for done in [group, *proposal]:
                waiting.pop(done, None)
            advance()
        distances = {term: term.distance(self.orders) for term in self.terms}
        if sum(distances.values()) < sum(self.distances.values()):
            self.distances = distances
        else:
            self.orders = {}

    def descend(self, random: np.random.Generator, advance: Callable[[], None]) -> None:
        stale = set(self.groups)
        for _ in range(_MOST_ROUNDS):
            before = sum(self.distances.values())
            for index in random.permutation(len(self.groups)):
                if (group := self.groups[index]) in stale and before > 0:
                    stale.remove(group)
                    stale |= self._accept(self._propose(group, lambda _: True))
                    advance()
            if before - sum(self.distances.values()) <= _WORTHWHILE * before:
                return

    def _accept(self, proposal: dict[Group, Tensor]) -> set[Group]:
        """Take the proposal if it helps, and give the groups whose best order may have changed.

        It need not help where a group lies along two axes of one tensor: that is no longer a
        linear assignment.
        """
        changed = [
            group
            for group, order in proposal.items()
            if not torch.equal(order, self.orders.get(group, identity(group)))
        ]
        orders = self.orders | {group: proposal[group] for group in changed}
        touched = dict.fromkeys(term for group in changed for term, _ in self.occurrences[group])
        distances = {term: term.distance(orders) for term in touched}
        if sum(distances.values()) >= sum(self.distances[term] for term in touched):
            return set()
        self.orders = orders
        self.distances |= distances
        return {place.group for term in touched for place in term.block.places}

    def _usable(self, group: Group, trust: Trust, *, jointly: bool = False) -> list[Occurrence]:
        """Where the group can be matched. `jointly` with its parent, it must have no sibling."""
        usable = []
        for term, place in self.occurrences[group]:
            rest = term.beside([place.dim, place.parent_dim])
            shared = place.parent_dim if jointly else place.dim
            if trust(rest) and all(other.parent_dim != shared for other in rest):
                usable.append((term, place))
        return usable

    def _evidence(self, group: Group, trust: Trust) -> tuple[int, int]:
        """Numbers known about each unit, from matrices and then from vectors, which often tie."""
        usable = self._usable(group, trust)
        for child in self.children[group]:
            usable += self._usable(child, trust, jointly=True)
        counts = [term.reference.numel() // identity(place.group).numel() for term, place in usable]
        return sum(count for count in counts if count > 1), len(counts)

    def _propose(self, group: Group, trust: Trust) -> dict[Group, Tensor]:
        if group.parent is not None:
            return self._within_parent(group, group.parent, self._usable(group, trust))
        gain = np.zeros((group.size, group.size))
        for term, place in self._usable(group, trust):
            ours, theirs = term.rows((place.dim,), self.orders)
            gain += (ours @ theirs.T).cpu().numpy()
        # Two heads are as alike as the best order of their features makes them.
        inner = {}
        for child in self.children[group]:
            if usable := self._usable(child, trust, jointly=True):
                inner[child], best = self._for_each_pair(child, group, usable)
                gain += best
        order = best_order(gain)
        proposal = {group: torch.from_numpy(order)}
        for child, orders in inner.items():
            proposal[child] = torch.from_numpy(orders[np.argsort(order), np.arange(group.size)])
        return proposal

    def _for_each_pair(
        self, child: Group, parent: Group, usable: list[Occurrence]
    ) -> tuple[np.ndarray, np.ndarray]:
        """The child's best order, and its gain, for each pairing of the parent's units."""
        outer, inner = parent.size, child.size
        gain = np.zeros((outer * inner, outer * inner))
        for ours, theirs in self._nested_rows(usable):
            gain += (ours.flatten(0, 1) @ theirs.flatten(0, 1).T).cpu().numpy()
        return best_inner_orders(gain.reshape(outer, inner, outer, inner).swapaxes(1, 2))

    def _within_parent(
        self, child: Group, parent: Group, usable: list[Occurrence]
    ) -> dict[Group, Tensor]:
        targets = self.orders.get(parent, identity(parent)).argsort()
        gain = np.zeros((parent.size, child.size, child.size))
        for ours, theirs in self._nested_rows(usable):
            gain += (ours[targets.to(ours.device)] @ theirs.mT).cpu().numpy()
        return {child: torch.from_numpy(np.array([best_order(one) for one in gain]))}

    def _nested_rows(self, usable: list[Occurrence]) -> Iterable[tuple[Tensor, Tensor]]:
        for term, place in usable:
            assert place.parent_dim is not None
            yield term.rows((place.parent_dim, place.dim), self.orders)


def best_order(gain: np.ndarray) -> np.ndarray:
    return linear_sum_assignment(gain, maximize=True)[1]


def best_inner_orders(pairs: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """For each pairing of outer units, on the first two axes, the best inner order and its gain."""
    orders = np.array([[best_order(pair) for pair in row] for row in pairs])
    return orders, np.take_along_axis(pairs, orders[..., None], axis=3).sum(axis=(2, 3))
