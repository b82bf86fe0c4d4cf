"""Recorded forward passes of an objective's model over its data."""

from collections.abc import Iterator, Sequence
from typing import Any, TypeVar

import numpy as np

from basinscope.graph.structure import Graph, Observer, record
from basinscope.objective.differentiable_loss import DifferentiableLoss
from basinscope.objective.landscape import Landscape

T = TypeVar("T")


def traced(network: DifferentiableLoss, batch: Any, observe: Observer | None = None) -> Graph:
    """The graph of one forward pass. `observe` sees each operation as it runs."""
    with network.running():
        return record(network.module, lambda: network.forward(batch)[0], batch, observe=observe)


def batches_of(landscape: Landscape, most_examples: int) -> list[Any]:
    """All the data, in fair batches of at most that size if the model allows it."""
    batch_shares = landscape.evaluator().batch_shares.mixed
    size = min(batch_shares.batch_size or most_examples, most_examples)
    return [each.batch for each in batch_shares.weighted_batches(size) if each.share]


def at_most(landscape: Landscape, examples: int) -> Landscape:
    """The objective on a subset of `data`. Nothing is fitted on held-out data, so it has none."""
    subset = examples if landscape.examples > examples else None
    return landscape.variant(examples=subset, held_out=False)


def evenly_spaced(items: Sequence[T], count: int) -> list[T]:
    """Up to `count` items, evenly spaced from the first to the last."""
    places = np.linspace(0, len(items) - 1, min(count, len(items))).round().astype(int)
    return [items[place] for place in places]


def endless(batches: Sequence[T], seed: int) -> Iterator[T]:
    """The batches, shuffled anew for each epoch."""
    random = np.random.default_rng(seed)
    while True:
        yield from (batches[index] for index in random.permutation(len(batches)))
