"""Images reduced to a few whitened principal components, with one-hot targets."""

from dataclasses import dataclass, replace
from functools import lru_cache

import torch
from torch import Tensor
from torch.nn import functional

from basinscope import datasets

WIDTH = 10  # of the dense networks: as many components as classes
CHANNELS, SIDE = 3, 4  # of the convolutional networks' input
POOLED = CHANNELS * (SIDE // 2) ** 2
SILENT_LOSS = 0.5  # of a network whose output is always zero


@dataclass(frozen=True)
class Problem:
    """Training and test examples, one in each row."""

    inputs: Tensor
    targets: Tensor
    test_inputs: Tensor
    test_targets: Tensor

    def to(self, device: str, dtype: torch.dtype) -> "Problem":
        """The same examples on another device, or in another precision."""
        return Problem(*(tensor.to(device, dtype) for tensor in vars(self).values()))

    def least_squares(self) -> Tensor:
        """The best linear map, to be applied on the right of the inputs."""
        return torch.linalg.pinv(self.inputs) @ self.targets

    def optimum(self) -> float:
        """The lowest loss of any linear network."""
        residual = self.inputs @ self.least_squares() - self.targets
        return float(residual.square().sum() / (2 * len(residual)))

    def condensed(self) -> "Problem":
        """As many made-up training examples as features, with the real ones' second moments.

        A linear network's loss on them is its real loss less `optimum()`, at any weights.
        """
        triangle = torch.linalg.qr(self.inputs).R
        inputs = triangle * (len(triangle) / len(self.inputs)) ** 0.5
        return replace(self, inputs=inputs, targets=inputs @ self.least_squares())


@lru_cache(maxsize=4)
def load_problem(name: str, examples: int, test_examples: int, *, maps: bool = False) -> Problem:
    """The first examples of a data set, whitened by the training examples alone, in float64.

    With `maps`, each of 4×4 patches is reduced to three components, which become channels, and
    the targets are padded with zeros to the size of the pooled map.
    """
    images, labels = datasets.load(name, "train", examples=examples)
    test_images, test_labels = datasets.load(name, "test", examples=test_examples)
    rows, test_rows = (_rows(each.double(), maps) for each in (images, test_images))
    mean, projection = _whitening(rows.flatten(0, 1), CHANNELS if maps else WIDTH)
    inputs, test_inputs = (((each - mean) @ projection).mT.flatten(1) for each in (rows, test_rows))
    targets, test_targets = (
        functional.one_hot(each, POOLED if maps else WIDTH).double()
        for each in (labels, test_labels)
    )
    return Problem(inputs, targets, test_inputs, test_targets)


def error_rate(outputs: Tensor, targets: Tensor) -> Tensor:
    """The share of examples whose largest output is not their class."""
    return (outputs[..., :WIDTH].argmax(-1) != targets.argmax(-1)).to(outputs.dtype).mean(-1)


def _rows(images: Tensor, maps: bool) -> Tensor:
    """(examples, patches, pixels), the whole image being one patch unless `maps`."""
    if not maps:
        return images.flatten(1).unsqueeze(1)
    patch = images.shape[-1] // SIDE
    return functional.unfold(images, patch, stride=patch).mT


def _whitening(rows: Tensor, components: int) -> tuple[Tensor, Tensor]:
    variances, axes = torch.linalg.eigh(torch.cov(rows.T, correction=0))
    variances, axes = variances.flip(0)[:components], axes.flip(1)[:, :components]
    # X − Y, and so the condition number, depends on these signs: make each largest entry positive.
    signs = axes.gather(0, axes.abs().argmax(0, keepdim=True)).sign()
    return rows.mean(0), axes * signs / variances.sqrt()
