"""Problems in how a network is put together: a gradient that is cut, and a second softmax."""

from collections.abc import Iterator, Sequence
from functools import cached_property

import torch
from torch import Tensor

from basinscope.diagnosis.problems.observed_pass import (
    ObservedPass,
    observed_pass,
    owner,
    owners,
)
from basinscope.findings.problems import Problem, layers_in_words
from basinscope.graph.layers import layer_at, readers
from basinscope.objective.batch_weights import WeightedBatch
from basinscope.objective.differentiable_loss import DifferentiableLoss
from basinscope.weights.points import Point

_NUDGE = 1e-3


def wiring_problems(
    network: DifferentiableLoss, point: Point, weighted: WeightedBatch, *, is_blocked: bool
) -> Iterator[Problem]:
    """`is_blocked` says that another problem, such as dead units, explains a gradient of zero."""
    done = observed_pass(network, weighted)
    upstream, probe = done.upstream(), _Probe(network, point, weighted)
    ran = {name: done.graph.weights[name] for name in network.parameters if name in done.graph.used}
    unreached = [name for name in ran if name not in done.gradients]
    # The graph spares a trial for each module. It misses a value that left PyTorch and came back.
    reached = set(owners(done.gradients))
    seen = [name for name in unreached if ran[name] in upstream and owner(name) not in reached]
    cut = set(seen if probe.matters(seen) else ())
    cut.update(probe.those_that_matter([name for name in unreached if name not in seen]))
    if where := owners(name for name in ran if name in cut):
        yield Problem(
            "no gradient",
            where,
            f"The loss depends on {layers_in_words(where)}, but no gradient gets there.",
            f"Remove the detach(), no_grad() or step through NumPy after layer {_last(done, cut)}. "
            "If that is meant, freeze the weights with requires_grad_(False).",
        )
    elif not is_blocked and done.loss != 0:
        zero = probe.those_that_matter(probe.staying_at_zero(done.gradients))
        if where := owners(zero):
            yield Problem(
                "no gradient",
                where,
                f"The gradient of {layers_in_words(where)} is exactly zero, although the loss "
                "depends on them. It stays zero when the other weights take a step.",
                "Look after them for a step function (round, sign, a comparison), or for layers "
                "that all start at zero.",
            )
    yield from _softmax_twice(done)


def _last(done: ObservedPass, names: set[str]) -> str:
    return owner(max(names, key=lambda name: done.graph.weights[name].users[-1].index))


class _Probe:
    """Moves some weights to see what follows, and then puts them back."""

    def __init__(self, network: DifferentiableLoss, point: Point, weighted: WeightedBatch) -> None:
        self._network, self._point, self._weighted = network, point, weighted

    def staying_at_zero(self, gradients: dict[str, Tensor]) -> list[str]:
        """The parameters of modules whose gradient is zero, and is so after some steps.

        One layer that starts at zero, as in LoRA, hides those before it for one step only.
        """
        zero, moved = _without_gradient(gradients), self._point
        while zero:
            moved = moved | {n: moved[n] - _NUDGE * each.sgn() for n, each in gradients.items()}
            self._network.load(moved)
            with self._network.running(), torch.enable_grad():
                gradients = self._network.gradients(self._network.loss(self._weighted))
            before, zero = zero, [name for name in _without_gradient(gradients) if name in zero]
            if zero == before:
                break
        return zero

    def matters(self, names: Sequence[str]) -> bool:
        """Whether the loss depends on these parameters."""
        return bool(names) and self._loss_with_noise_in(names) != self._loss

    @cached_property
    def _loss(self) -> float:
        return self._loss_with_noise_in([])

    def those_that_matter(self, names: Sequence[str]) -> list[str]:
        """Found by halving."""
        if not self.matters(names):
            return []
        modules = owners(names)
        if len(modules) == 1:
            return list(names)
        early = [name for name in names if owner(name) in modules[: len(modules) // 2]]
        late = [name for name in names if name not in early]
        # Layers in a row that are all zero matter only together.
        return self.those_that_matter(early) + self.those_that_matter(late) or list(names)

    @torch.no_grad()
    def _loss_with_noise_in(self, names: Sequence[str]) -> float:
        generator, point = torch.Generator().manual_seed(0), self._point
        noise = {n: torch.randn(point[n].shape, generator=generator).to(point[n]) for n in names}
        self._network.load(point | {name: point[name] + noise[name] for name in names})
        with self._network.running():
            return float(self._network.loss(self._weighted))


def _without_gradient(gradients: dict[str, Tensor]) -> list[str]:
    moving = {owner(name) for name, each in gradients.items() if each.any()}
    return [name for name in gradients if owner(name) not in moving]


def _softmax_twice(done: ObservedPass) -> Iterator[Problem]:
    upstream, last_layer = done.upstream(), ""
    for node in done.graph.nodes:
        if layer := layer_at(node):
            last_layer = owner(layer.sources[0])
        if node.op == "_softmax" and any(
            each.op == "_log_softmax" and each.outputs[0] in upstream
            for each in readers(node.outputs[0])
        ):
            where = list(filter(None, [done.modules[node.index] or last_layer]))
            yield Problem(
                "softmax twice",
                where,
                f"The probabilities from {layers_in_words(where)} go into a cross-entropy that "
                "expects logits. The loss cannot get near zero, and confident mistakes get "
                "almost no gradient.",
                "Remove the softmax from the model, and give the loss the logits.",
            )
            return
