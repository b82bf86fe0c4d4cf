"""Merges of sparsified task vectors: TIES (Yadav et al., 2023) and DARE (Yu et al., 2024).

A task vector is a checkpoint less the base from which it was fine-tuned.
"""

from collections.abc import Iterable
from zlib import crc32

import numpy as np
import torch
from torch import Tensor

from basinscope.basins.merging.ingredients import Ingredients
from basinscope.formats.recipes import Derived
from basinscope.weights.points import Point


def without_data(ingredients: Ingredients, derived: Derived) -> Point:
    """TIES and DARE at a scale of 1. Of the others, which need data, the mean that they amend."""
    point = ingredients.at(ingredients.soup(derived.members))
    if derived.base is None:
        return point
    for name in filter(ingredients.parameters.__contains__, ingredients.moving):
        base = ingredients.tensor(derived.base, name)
        vectors = (ingredients.tensor(member, name) - base for member in derived.members)
        if derived.method == "TIES":
            point[name] = base + ties(vectors, derived.density)
        else:
            point[name] = base + dare(
                vectors, derived.density, [derived.seed, crc32(name.encode())]
            )
    return point


def ties(vectors: Iterable[Tensor], density: float) -> Tensor:
    """Trim each to its largest entries, elect the sign of their sum, and average what agrees."""
    sums, counts = torch.zeros(()), torch.zeros(())
    for vector in vectors:
        vector = vector * largest(vector, density)
        signed = torch.stack([vector.clamp(min=0), vector.clamp(max=0)])
        sums, counts = signed + sums, (signed != 0) + counts
    positive, negative = sums / counts.clamp(min=1)
    return torch.where(sums.sum(0) >= 0, positive, negative)


def largest(vector: Tensor, density: float) -> Tensor:
    """Marks that share of the entries, but at least one, and all that tie with the last."""
    sizes, dropped = vector.abs(), vector.numel() - max(int(density * vector.numel()), 1)
    return sizes >= (sizes.flatten().kthvalue(dropped + 1).values if dropped > 0 else 0)


def dare(vectors: Iterable[Tensor], density: float, seed: list[int]) -> Tensor:
    """Drop entries at random, rescale the rest to keep their expectation, and average."""
    random, total, count = np.random.default_rng(seed), torch.zeros(()), 0
    for vector in vectors:
        kept = torch.as_tensor(random.random(vector.shape, np.float32) < density)
        total, count = vector * kept.to(vector.device) + total, count + 1
    return total / (count * density)
