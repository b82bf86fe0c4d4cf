"""A function of whole batches, taken apart into a value and a weight for each example."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from basinscope.batches import nested
from basinscope.objective.classification import CrossEntropyWatcher
from basinscope.objective.task import Scorer, as_score
from basinscope.runtime.logs import UNSUPPORTED, attempt
from basinscope.runtime.switches import ignoring_warnings, quiet_vmap


class PerExample:
    """Applies a scorer to each example alone: by `vmap` if it allows that, else in a loop."""

    def __init__(self, scorer: Scorer) -> None:
        self.scorer = scorer
        self._vectorised = True

    def whole(self, output: Any, target: Any) -> Tensor:
        return as_score(self.scorer(output, target))

    def values(self, output: Any, target: Any) -> Tensor:
        if self.scorer is F.cross_entropy and target.ndim == 1:
            return F.cross_entropy(output, target, reduction="none")
        return self._each(lambda *one: self.whole(*one).mean(), _as_groups((output, target)))

    def counts(self, output: Any, target: Any) -> Tensor:
        """What a cross-entropy inside the scorer divides by, for each example."""

        def counted(*one: Any) -> Tensor:
            with CrossEntropyWatcher() as watch:
                value = self.whole(*one).mean()
            count = watch.count()
            return torch.zeros_like(value) if count is None else count + torch.zeros_like(value)

        return self._each(counted, _as_groups((output, target)))

    def beside(self, reference: Any, batch: Any) -> Tensor:
        """The scorer on batches of two: `reference`, and each example of `batch` in turn."""

        def paired(one: Any, many: Any) -> Any:
            return torch.stack([one.expand_as(many), many], 1) if isinstance(many, Tensor) else many

        pairs = nested.map_leaves(paired, reference, batch)
        return self._each(lambda *two: self.whole(*two).mean(), pairs)

    def _each(self, function: Callable[..., Tensor], groups: Any) -> Tensor:
        def of_tensors(*tensors: Tensor) -> Tensor:
            remaining = iter(tensors)
            return function(*nested.map_tensors(lambda _: next(remaining), groups))

        columns = nested.tensors(groups)
        with ignoring_warnings(), quiet_vmap():
            if self._vectorised:
                # Masks, `.item()` and branches on values need the loop.
                with attempt("vectorising the loss over examples", *UNSUPPORTED):
                    return torch.vmap(of_tensors)(*columns)
                self._vectorised = False
            return torch.stack([of_tensors(*row) for row in zip(*columns, strict=True)])


def _as_groups(batch: Any) -> Any:
    return nested.map_tensors(lambda tensor: tensor.unsqueeze(1), batch)


class InferredWeights:
    """Each example's weight in a weighted mean, found without looking inside the scorer.

    If two examples score a and b alone and m together, then w_b / w_a = (a − m) / (m − b).
    Two references far apart keep that quotient well conditioned for every example.
    """

    def __init__(self, each: PerExample) -> None:
        self.each = each
        self._references: list[tuple[Any, Tensor, Tensor]] = []

    def __call__(self, batch: Any, values: Tensor) -> Tensor:
        if not self._references:
            if not values.isfinite().any():
                return torch.zeros_like(values)
            self._add_reference(
                batch, values, values.nan_to_num(-torch.inf).argmax(), values.new_ones(())
            )
            weights = self._against(0, batch, values)
            usable = weights.isfinite() & (weights > 1e-4)
            if usable.any():
                lowest = torch.where(usable, values, torch.inf).argmin()
                self._add_reference(batch, values, lowest, weights[lowest])
        found = torch.stack([self._against(i, batch, values) for i in range(len(self._references))])
        gaps = torch.stack([(values - value).abs() for _, value, _ in self._references])
        weights = found.gather(0, gaps.argmax(0, keepdim=True))[0]
        return torch.where(values.isfinite() & (weights.abs() > 1e-5), weights, 0)

    def _add_reference(self, batch: Any, values: Tensor, row: Tensor, weight: Tensor) -> None:
        self._references.append((nested.take(batch, row[None]), values[row], weight))

    def _against(self, index: int, batch: Any, values: Tensor) -> Tensor:
        example, value, weight = self._references[index]
        together = self.each.beside(example, batch)
        return weight * (value - together) / (together - values)
