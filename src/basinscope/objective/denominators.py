"""What a loss that comes as one number was divided by, seen as it is computed.

The batches' losses add up to the loss on all the data only if each is weighted by its own
denominator: its examples, its tokens, or the entries that its mask lets through.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode

from basinscope.batches import nested
from basinscope.objective.classification import counted_targets

_DIVISIONS = {"div", "div_", "true_divide", "divide", "__truediv__", "__itruediv__"}
_LINEAR = {"add", "sub", "rsub", "mul", "neg", "sum", "mean", "stack", "to", "float", "double"}
_LINEAR |= {"radd", "iadd", "isub", "rmul", "imul"}
_LINEAR |= {"clone", "squeeze", "unsqueeze", "view", "reshape", "type_as", "where", "nan_to_num"}


class MeanInLoss(NamedTuple):
    """One mean within a loss. Its denominator is NaN if the loss is not linear in it."""

    value: float
    denominator: float


class Denominators(TorchFunctionMode):
    """Follows the means that are taken inside it to the loss that they end in."""

    def __init__(self) -> None:
        super().__init__()
        self._terms: dict[int, tuple[Tensor, list[MeanInLoss]]] = {}

    def terms_of(self, value: Any) -> list[MeanInLoss]:
        return self._terms.get(id(value), (value, []))[1]

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if not isinstance(result, Tensor) or not result.is_floating_point():
            return result
        inputs = nested.tensors([*args, *(kwargs or {}).values()]) if self._terms else []
        terms = [term for tensor in inputs for term in self.terms_of(tensor)]
        name = getattr(func, "__name__", "")
        if terms and (result.numel() == 1 or name == "stack"):
            scaled = name in _DIVISIONS and not self.terms_of(args[1])
            if not scaled and name.strip("_") not in _LINEAR:
                terms = [term._replace(denominator=np.nan) for term in terms]
            self._terms[id(result)] = result, terms
        elif result.numel() == 1 and (found := _denominator(func, args, kwargs or {})) is not None:
            self._terms[id(result)] = result, [MeanInLoss(float(result.detach()), float(found))]
        return result


def _denominator(func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    name, reduction = getattr(func, "__name__", ""), kwargs.get("reduction")
    if name in _DIVISIONS and len(args) == 2:
        return torch.as_tensor(args[1]).detach()
    if reduction == "mean" and func in (F.cross_entropy, F.nll_loss):
        return counted_targets(func, args, kwargs).detach()
    if reduction == "batchmean" or (reduction == "mean" and "margin" in name):
        return len(args[0])
    return args[0].numel() if reduction == "mean" or (name == "mean" and args[0].ndim) else None


def batch_denominators(
    losses: Sequence[Sequence[MeanInLoss]], sizes: Sequence[int]
) -> list[float] | None:
    """A weight for each batch under which their losses add up, or None if there is none."""
    if len({len(terms) for terms in losses}) > 1 or len(losses[0]) == sizes[0] > 2:
        # A loop over the examples, whose own means are then averaged.
        by_example = all(len(t) % size == 0 for t, size in zip(losses, sizes, strict=True))
        return list(map(float, sizes)) if by_example and all(losses) else None
    values, denominators = np.array(losses, float).reshape(len(losses), len(losses[0]), 2).T
    # A term that is the same in every batch, such as a penalty, adds up under any weights.
    varying = denominators[~(values == values[:, :1]).all(1)] if len(losses) > 1 else denominators
    if not np.isfinite(varying).all():
        return None
    if not len(varying):  # No mean was seen, or none that varies.
        return list(map(float, sizes)) if len(values) else None
    shares = varying / varying.sum(1, keepdims=True).clip(1e-300)
    return varying[0].tolist() if np.allclose(shares, shares[0], rtol=1e-4) else None
