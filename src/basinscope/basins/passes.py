"""Recorded forward passes of an objective's model over its data."""

from collections.abc import Sequence
from typing import Any, TypeVar

import numpy as np

from basinscope.core.graph import Graph, Observer, record
from basinscope.core.local import Local
from basinscope.core.objective import Objective

T = TypeVar("T")


def traced(local: Local, batch: Any, observe: Observer | None = None) -> Graph:
    with local.running():
        return record(local.module, lambda: local.forward(batch)[0], batch, observe=observe)


def batches_of(objective: Objective, most_examples: int) -> list[Any]:
    """All the data, in batches of at most that size if the model allows it."""
    accounts = objective.evaluator().accounts
    size = min(accounts.batch_size or most_examples, most_examples)
    return [piece.batch for piece in accounts.pieces(size) if piece.share]


def at_most(objective: Objective, examples: int) -> Objective:
    """The objective on a subset of `data`. Nothing is fitted on held-out data, so it has none."""
    subset = examples if objective.examples > examples else None
    return objective.variant(examples=subset, held_out=False)


def spread(items: Sequence[T], count: int) -> list[T]:
    """Up to `count` items, evenly spaced from the first to the last."""
    places = np.linspace(0, len(items) - 1, min(count, len(items))).round().astype(int)
    return [items[place] for place in places]
