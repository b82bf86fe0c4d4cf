"""The study's data: training, validation and test sets that share no example."""

from dataclasses import dataclass
from functools import lru_cache
from typing import Literal, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

from basinscope import datasets
from basinscope.errors import BasinscopeError
from basinscope.studies.settings import Count

Pair = tuple[Tensor, Tensor]


@dataclass(frozen=True)
class Data:
    """A data set and the number of examples in each split."""

    name: Literal["cifar10", "digits", "ptb", "tinyshakespeare", "digit-rows", "friedman"]
    train: Count
    validation: Count
    test: Count
    size: Count = 32
    """The side to which images are averaged down, or the length of a text window."""
    vocabulary: Count = 10_000
    """Rarer tokens than this many become one."""

    @property
    def kind(self) -> Literal["images", "text", "regression"]:
        if self.name == "friedman":
            return "regression"
        return "images" if self.name in ("cifar10", "digits") else "text"


class Splits(NamedTuple):
    train: Pair
    validation: Pair
    test: Pair


@lru_cache(maxsize=4)
def splits(data: Data) -> Splits:
    """Validation data follows the training data in the official training split."""
    known = _read(data, "train", data.train + data.validation)
    parts = Splits(
        (known[0][: data.train], known[1][: data.train]),
        (known[0][data.train :], known[1][data.train :]),
        _read(data, "test", data.test),
    )
    if data.kind == "text":
        rank = torch.bincount(parts.train[0].flatten(), minlength=10_000)
        rank = rank.argsort(descending=True, stable=True).argsort().clamp(max=data.vocabulary - 1)
        return Splits(*((rank[x], rank[y]) for x, y in parts))
    mean, deviation = parts.train[0].mean(), parts.train[0].std()
    return Splits(*(((x - mean) / deviation, y) for x, y in parts))


def _read(data: Data, split: str, count: int) -> Pair:
    if data.name == "friedman":
        return _friedman(count, seed=int(split == "test"))
    if data.name == "digit-rows":  # pixels as tokens: text that needs no download
        pixels = datasets.load("digits", split, examples=count)[0].flatten(1)
        tokens = (16 * pixels).round().long()[:, : data.size + 1]
        inputs, targets = tokens[:, :-1], tokens[:, 1:]
    elif data.kind == "text":
        inputs, targets = datasets.load(data.name, split, examples=count, window=data.size)
    else:
        inputs, targets = datasets.load(data.name, split, examples=count)
        inputs = F.adaptive_avg_pool2d(inputs, data.size)
    if len(inputs) < count:
        wanted = "test" if split == "test" else "train + validation"
        raise BasinscopeError(
            f"The settings ask for {wanted} = {count:,} examples, and the {split} split of "
            f"{data.name} has {len(inputs):,}. Ask for fewer."
        )
    return inputs, targets


def _friedman(count: int, seed: int) -> Pair:
    """Friedman's (1991) first regression problem, with targets of about unit variance."""
    from sklearn.datasets import make_friedman1

    inputs, targets = make_friedman1(count, noise=1.0, random_state=seed)
    return torch.tensor(inputs).float(), torch.tensor((targets - 14.4) / 5).float()[:, None]
