"""Finding, on real data, how a scorer's values on parts add up to its value on the whole."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from basinscope.batches import nested
from basinscope.objective.classification import CrossEntropyWatcher
from basinscope.objective.per_example import InferredWeights, PerExample
from basinscope.runtime.logs import UNSUPPORTED, attempt

_MOST_DRAWS = 65_521  # Then they repeat. It is a prime, so no two examples get the same.


def close(first: Tensor, second: Tensor) -> bool:
    """Equal to within rounding, on the scale of the larger values."""
    if first.shape != second.shape:
        return False
    first, second = (
        # A thin sample of a language model's logits says as much as all of them.
        _real(tensor.detach().reshape(-1)[:: tensor.numel() // 2**20 + 1]).nan_to_num(0, 0, 0)
        for tensor in (first, second)
    )
    return first.numel() == 0 or bool((first - second).abs().max() <= 1e-4 * first.abs().max())


def _real(tensor: Tensor) -> Tensor:
    tensor = tensor.cpu().resolve_conj()
    return (torch.view_as_real(tensor) if tensor.is_complex() else tensor).double()


def weighted_sum(weights: Tensor, values: Tensor) -> Tensor:
    """An ignored example has no weight, and its mean over nothing (NaN) must not spread."""
    return torch.where(weights != 0, weights * values, 0).sum()


class ExampleWeighting:
    """Watches batches go by, and keeps the rules that explain the scorer on all of them.

    A rule gives each example a weight that depends on its target alone. The candidates: what a
    cross-entropy counts, the number of target elements, a plain sum, and weights inferred
    from the scorer's own values.
    """

    def __init__(self, each: PerExample, *, infer: bool = False) -> None:
        self.each = each
        self._inferred = InferredWeights(each)
        rules = ("inferred",) if infer else ("counted", "elements", "sum")
        self._weights: dict[str, list[Tensor]] = {rule: [] for rule in rules}
        self._output = self._varied = None  # One output may stand for many batches.

    def see(self, output: Any, target: Any, rows: int) -> None:
        if not self._weights:
            return
        with attempt("taking the loss apart by example", *UNSUPPORTED, verdict=True):
            if nested.rows((output, target)) != rows:
                raise ValueError("the output has no row for each example")
            if output is not self._output:
                self._output, self._varied = output, _varied(output)
            return self._check(self._varied, target)
        self._weights.clear()

    def shares(self) -> Tensor | None:
        """Each example's factor in the total, or None if no rule held."""
        for rule, parts in self._weights.items():
            weights = torch.cat(parts)
            return weights if rule == "sum" or not weights.any() else weights / weights.sum()
        return None

    def _check(self, output: Any, target: Any) -> None:
        with CrossEntropyWatcher() as watch:
            whole = self.each.whole(output, target)
        values = self.each.values(output, target)
        elements = sum(tensor[0].numel() for tensor in nested.tensors(target)) or 1
        rules: dict[str, Callable[[], Tensor | None]] = {
            "counted": lambda: (
                None if watch.count() is None or whole.ndim else self.each.counts(output, target)
            ),
            "elements": lambda: torch.full_like(values, elements),
            "sum": lambda: torch.ones_like(values),
            "inferred": lambda: self._inferred((output, target), values),
        }
        for rule in list(self._weights):
            weights = rules[rule]()
            if weights is not None and _explains(whole.mean(), values, weights, rule == "sum"):
                self._weights[rule].append(weights.detach().cpu().double())
            else:
                del self._weights[rule]


def _explains(whole: Tensor, values: Tensor, weights: Tensor, summed: bool) -> bool:
    if not weights.any():
        return not whole.isfinite() or bool(whole == 0)
    whole, values, weights = (tensor.cpu().double() for tensor in (whole, values, weights))
    divisor = 1 if summed else weights.sum()
    scale = weighted_sum(weights, values.abs()) / divisor
    gap = (weighted_sum(weights, values) / divisor - whole).abs()
    return bool((weights >= 0).all() and gap <= 1e-5 * scale)


def _varied(output: Any) -> Any:
    """Outputs that differ between examples, or any rule would pass on an untrained model.

    Mixing with noise in (0, 1) keeps probabilities and positive values in their range.
    """

    def mixed(tensor: Tensor) -> Tensor:
        if not tensor.is_floating_point():
            return tensor
        kept = 0.3 + 0.6 * torch.rand_like(tensor[(slice(None), *[slice(1)] * (tensor.ndim - 1))])
        drawn = torch.rand_like(tensor.reshape(-1)[:_MOST_DRAWS])
        noise = drawn.repeat(tensor.numel() // _MOST_DRAWS + 1)[: tensor.numel()]
        return noise.view(tensor.shape).lerp_(tensor.nan_to_num(0, 1, -1), kept)

    return nested.map_tensors(lambda tensor: mixed(tensor.detach()), output)
