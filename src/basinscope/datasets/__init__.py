"""Standard data sets as pairs of tensors, downloaded once into a cache."""

from basinscope.datasets.loading import load, vocabulary

__all__ = ["load", "vocabulary"]
