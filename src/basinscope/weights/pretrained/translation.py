"""One model's function as weights of another: adapters folded, rows renumbered, outputs checked."""

import warnings
from typing import Any

import torch
from torch import Tensor, nn

from basinscope.errors import BasinscopeError, BasinscopeWarning
from basinscope.weights.pretrained import probes
from basinscope.weights.pretrained.adapters import unloaded, with_empty_adapter, without_adapter
from basinscope.weights.pretrained.numbering import (
    Numbering,
    axes_of,
    class_numbering,
    token_count,
    token_numbering,
    tokenizer_place,
)
from basinscope.weights.pretrained.parts import has_adapter, network_in, pretrained_in, twin
from basinscope.weights.pretrained.settings import (
    TIED,
    Differences,
    described,
    have_same_adapters,
    model_differences,
    untested,
)

_TOLERANCE, _ROUNDED = 1e-4, 0.02  # Of the largest output.
_NOTICEABLE = 1e-3  # A change in the loss of a language model.


class Translated(dict[str, Any]):
    """A state dict in float32, with the precision in which it was saved if that is known."""

    dtype: torch.dtype | None = None


def means_the_same(theirs: nn.Module, model: nn.Module, label: str) -> bool:
    """Whether the tensors of `theirs` can be taken as they are."""
    if not have_same_adapters(theirs, model) or model_differences(theirs, model).keys() - {TIED}:
        return False
    if has_adapter(theirs) and _merged_layers(theirs) != _merged_layers(model):
        return False
    return all(numbering.is_same for numbering in _numberings(theirs, model, label))


def translated(theirs: nn.Module, model: nn.Module, label: str) -> Translated:
    """The weights with which `model` computes what `theirs` does, or else an error.

    A weight that `model` ties may come out with two values.
    """
    prefix = network_in(model)[0]
    if means_the_same(theirs, model, label):
        state = network_in(theirs)[1].state_dict()
    else:
        plain = unloaded(theirs, label) if has_adapter(theirs) else twin(network_in(theirs)[1])
        ours = _as_model(plain, model, label)
        state = with_empty_adapter(ours, model, label) if has_adapter(model) else ours.state_dict()
    weights = Translated({prefix + name: tensor for name, tensor in state.items()})
    if not has_adapter(model):
        weights.dtype = getattr(network_in(theirs)[1], "saved_dtype", None)
    return weights


def _merged_layers(model: nn.Module) -> int:
    """After `merge_adapter`, the base holds the adapter's change as well."""
    return sum(bool(getattr(layer, "merged_adapters", None)) for layer in model.modules())


def _numberings(theirs: nn.Module, model: nn.Module, label: str) -> list[Numbering]:
    (_, one), (_, other) = pretrained_in(theirs), pretrained_in(model)
    if one is None or other is None:
        return []
    tokens = token_numbering(tokenizer_place(one), token_count(one.config), other, label)
    return [tokens, class_numbering(one.config, other, label)]


def _as_model(theirs: nn.Module, model: nn.Module, label: str) -> nn.Module:
    """A copy of the network in `model`, without any adapter, that computes what `theirs` does."""
    ours = without_adapter(model)
    state, own = theirs.state_dict(), ours.state_dict()
    prefix, pretrained = pretrained_in(ours)
    numberings = _numberings(theirs, ours, label)
    for numbering in (each for each in numberings if not each.is_same):
        for name, axis in axes_of(pretrained, numbering.setting).items():
            name = prefix + name
            if name in state and _fits_but_for(axis, state[name], own[name]):
                state[name] = numbering.applied(state[name], axis, own[name])
    differences = model_differences(theirs, ours)
    _require_shapes(state, own, differences, label)
    result = twin(ours, state)
    if numberings and (differences or not numberings[0].is_same):
        pair = pretrained_in(theirs)[1], pretrained_in(result)[1]
        # A model that was cast to half precision has had its tables of positions rounded too.
        is_rounded = any(b.is_floating_point() and b.element_size() < 4 for b in model.buffers())
        tolerance = _ROUNDED if is_rounded else _TOLERANCE
        _require_same_outputs(*pair, numberings, differences, label, tolerance)
    return result


def _fits_but_for(axis: int, first: Tensor, second: Tensor) -> bool:
    return first.select(axis, 0).shape == second.select(axis, 0).shape


def _require_shapes(
    state: dict[str, Tensor], own: dict[str, Tensor], differences: Differences, label: str
) -> None:
    for name in sorted(state.keys() | own.keys()):
        theirs, ours = (
            tuple(getattr(each[name], "shape", ())) if name in each else "absent"
            for each in (state, own)
        )
        if theirs != ours:
            cause = f"\nIt has {described(differences)}." if differences else ""
            raise BasinscopeError(
                f"{label} does not fit the model: {name} is {theirs} in the checkpoint and {ours} "
                f"in the model.{cause} Give it an objective of its own."
            )


def _require_same_outputs(
    theirs: Any,
    ours: Any,
    numberings: list[Numbering],
    differences: Differences,
    label: str,
    tolerance: float,
) -> None:
    tokens, classes = numberings
    expected = found = None
    if len(tokens.shared):
        text = tokens.shared[probes.probe_tokens(ours, tokens.shared)]
        expected = probes.text_output(theirs, tokens.theirs[text])
        found = probes.text_output(ours, text)
    unseen = untested(differences, theirs.config, ours.config, has_run=found is not None)
    if expected is not None and found is not None:
        if ours.get_output_embeddings() is not None and expected.shape[-1] == tokens.count:
            _warn_of_other_tokens(expected, found, tokens, label)
            expected, found = expected[..., tokens.theirs[tokens.shared]], found[..., tokens.shared]
        elif not classes.is_same:
            expected = expected[..., classes.theirs]
        if not probes.agree(expected, found, tolerance):
            unseen = differences
    if unseen:
        raise BasinscopeError(
            f"{label} has {described(unseen)}, so its weights may compute something else in the "
            "model than they do on their own. Build the objective on a model with its settings."
        )


def _warn_of_other_tokens(theirs: Tensor, ours: Tensor, tokens: Numbering, label: str) -> None:
    """The logits of shared tokens are the checkpoint's own, but the softmax is over all."""
    shift = float((theirs.logsumexp(-1) - ours.logsumexp(-1)).mean().abs())
    if shift > _NOTICEABLE and not len(tokens.shared) == len(tokens.theirs) == tokens.count:
        warnings.warn(
            f"{label} has {tokens.count:,} tokens and the model {len(tokens.theirs):,}. Its loss "
            f"is taken over the model's tokens, which moves it by about {shift:.2g}. "
            "For its own loss, build the objective on it.",
            BasinscopeWarning,
            stacklevel=2,
        )
