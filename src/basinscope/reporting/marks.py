"""Marks that several figures need: names beside points, and notes in empty axes."""

from collections.abc import Sequence

import numpy as np
from matplotlib.axes import Axes
from matplotlib.transforms import Transform
from numpy.typing import ArrayLike

from basinscope.reporting.style import INK, MUTED, finite, literal

_TAG = {"boxstyle": "round,pad=0.25", "facecolor": "white", "edgecolor": "none", "alpha": 0.85}
_LINE = 15  # points between two names that would collide


def mark_points(
    axes: Axes, x: ArrayLike, y: ArrayLike, labels: Sequence[str], *, on_curve: bool = False
) -> None:
    """Mark and name points. Names lean toward the middle, so that they stay inside the axes."""
    points = np.column_stack([finite(x), finite(y)])
    axes.plot(*points.T, "o", color="white", mec=INK, mew=1.4, ms=7, zorder=5, clip_on=False)
    axes.autoscale_view()
    if on_curve:  # room for names under the low points and over the high ones
        top = 1.1 if (_to_shares(axes).transform(points)[:, 1] > 0.85).any() else 1
        axes.set_ylim(*_to_shares(axes).inverted().transform([(0, -0.1), (0, top)])[:, 1])
    shares = _to_shares(axes).transform(points)
    room = (0.03 * max((len(literal(label, 24)) for label in labels), default=0), 0.07)
    placed: list[np.ndarray] = []
    for point, share, label in zip(points, shares, labels, strict=True):
        if not np.isfinite(share).all():
            continue
        neighbours = sum(bool(np.all(abs(share - other) < room)) for other in placed)
        placed.append(share)
        right = 1 if share[0] < 0.6 else -1
        up = 1 if (share[1] > 0.6 if on_curve else share[1] < 0.85) else -1
        axes.annotate(
            literal(label, 24),
            tuple(point),
            xytext=(right * (-4 if on_curve else 7), up * (8 + _LINE * neighbours)),
            textcoords="offset points",
            ha="left" if right > 0 else "right",
            va="bottom" if up > 0 else "top",
            color=INK,
            fontsize=9.5,
            bbox=_TAG,
            zorder=6,
            annotation_clip=False,
            in_layout=False,
        )


def _to_shares(axes: Axes) -> Transform:
    return axes.transData + axes.transAxes.inverted()


def note(axes: Axes, text: str) -> None:
    """Say, in the middle of the axes, why there is nothing to see."""
    axes.text(0.5, 0.5, text, transform=axes.transAxes, ha="center", va="center", color=MUTED)


def edges(centres: np.ndarray) -> np.ndarray:
    """The borders of the cells around sorted positions."""
    if len(centres) == 1:
        return centres[0] + np.array([-0.5, 0.5])
    return np.concatenate([centres[:1], (centres[1:] + centres[:-1]) / 2, centres[-1:]])
