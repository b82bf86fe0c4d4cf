"""The bases that bring one transformer's weights closest to another's (Theus et al., 2025).

All of it assumes that both networks have their gains folded away.
"""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from basinscope.basins.symmetry.bases import Basis, HeadOrder, Rows
from basinscope.basins.symmetry.matching import best_inner_orders, best_order
from basinscope.weights.points import Point

# Where the weights leave a direction open, this much of the identity settles it.
_TIE_BREAK = 1e-9
# A head that needs more stretching is nearly dead, and would lose its precision.
_MOST_STRETCH = 30.0


def rotate_stream(basis: Basis, reference: Point, other: Point, rows: Sequence[Rows]) -> None:
    """Rotate the stream of `other`, so that these of its rows come closest to the reference's."""
    products = (_cross(each, reference, other) for each in _matrices(rows, other))
    basis.change(other, _nearest_rotation(basis, sum(products, 0 * basis.identity)))


def map_heads(basis: Basis, reference: Point, other: Point) -> None:
    """Give each head of `other` the invertible map that makes it most like the reference's.

    Both heads are first balanced, which leaves only a rotation between equivalent ones.
    """
    ours, theirs = _balancing(basis, reference), _balancing(basis, other)
    mapped, dual = _crosses(basis, reference, other)
    cross = ours @ mapped @ theirs + ours.inverse() @ dual @ theirs.inverse()
    basis.change(other, ours.inverse() @ _nearest_rotation(basis, cross) @ theirs)


def order_heads(order: HeadOrder, reference: Point, other: Point) -> None:
    """Match heads by their products, query·key and output·value, which no basis changes."""
    likeness = sum(_likeness(basis, reference, other) for basis in order.bases)
    assert isinstance(likeness, Tensor)
    within, gains = best_inner_orders(likeness.numpy())
    heads = best_order(gains)
    copies = within[np.arange(len(heads)), heads]
    order.reorder(other, torch.from_numpy(heads), torch.from_numpy(copies))


def _likeness(basis: Basis, reference: Point, other: Point) -> Tensor:
    """The inner products of the heads' products: (our head, their head, our copy, their copy)."""

    def across_heads(side: list[Rows]) -> Tensor:
        ours, theirs = (
            torch.cat([rows.read(point) for rows in _matrices(side, point)], -1)
            for point in (reference, other)
        )
        return basis.allowed_part(torch.einsum("aifr,bjgr->abijfg", ours, theirs).cpu().double())

    return (across_heads(basis.mapped) * across_heads(basis.dual)).sum((-2, -1))


def _matrices(side: Sequence[Rows], point: Point) -> list[Rows]:
    """Biases are left out: a norm's bias can be moved into them, so they say little."""
    return [rows for rows in side if point[rows.tensor].ndim > 1]


def _cross(rows: Rows, first: Point, second: Point) -> Tensor:
    return (rows.read(first) @ rows.read(second).mT).sum(1).cpu().double()


def _crosses(basis: Basis, first: Point, second: Point) -> tuple[Tensor, Tensor]:
    mapped, dual = (
        sum((_cross(rows, first, second) for rows in _matrices(side, first)), 0 * basis.identity)
        for side in (basis.mapped, basis.dual)
    )
    return basis.allowed_part(mapped), basis.allowed_part(dual)


def _nearest_rotation(basis: Basis, cross: Tensor) -> Tensor:
    """The allowed orthogonal matrix with the largest inner product with `cross`."""
    cross = cross / cross.norm(dim=(-2, -1), keepdim=True).clamp(min=1e-300)
    cross = basis.allowed_part(cross + _TIE_BREAK * basis.identity)
    if basis.keeps_mean:
        cross = cross + 2 / cross.shape[-1]  # or the mean's direction might be reversed
    left, _, right = torch.linalg.svd(cross)
    return left @ right


def _balancing(basis: Basis, point: Point) -> Tensor:
    """The symmetric map after which both sides of a head have the same Gram matrix."""
    mapped, dual = _crosses(basis, point, point)
    root, inverse_root = _power(mapped, 0.5), _power(mapped, -0.5)
    balancing = _power(inverse_root @ _power(root @ dual @ root, 0.5) @ inverse_root, 0.5)
    stretch = torch.linalg.eigvalsh(balancing)
    sound = (stretch[:, 0] > 1 / _MOST_STRETCH) & (stretch[:, -1] < _MOST_STRETCH)
    return torch.where(sound[:, None, None], basis.allowed_part(balancing), basis.identity)


def _power(matrix: Tensor, exponent: float) -> Tensor:
    values, vectors = torch.linalg.eigh(matrix)
    return vectors * values.clamp(min=1e-30).pow(exponent)[:, None] @ vectors.mT
