"""The loss with stored batch-norm statistics folded into the layers before them.

It is the same function of the same parameters. But a product no longer differentiates batch norm
twice over every activation, and the graph is half as large, so twice as much of it can be kept.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from basinscope.batches import nested
from basinscope.curvature.second_order.fast_ops import use_direct_convolutions, use_flat_rectifiers
from basinscope.curvature.terms import Parts, Summand, build_term, random_direction
from basinscope.graph.rewriting import fold_batchnorm
from basinscope.graph.tracing import REPLAY_ERRORS, NotTraceableError, batch_form, trace
from basinscope.objective.batch_shares import WeightedBatch
from basinscope.objective.differentiable_loss import DifferentiableLoss
from basinscope.objective.landscape import Landscape
from basinscope.runtime.logs import attempt, gave_up

BatchLoss = Callable[[WeightedBatch], Tensor]

# Our own autograd functions, for which the product that `checked` compares vouches.
OWN_NODES = frozenset({"_DirectConvolutionBackward", "_RectifierBackward"})
# For ResNet-20, 128 images. Less work would not repay the traces and the check.
LEAST_BYTES = 8 * 2**20
_MOST_FORMS = 6
_AGREEMENT = 1e-3  # Rounding moves a few activations across the kink of a ReLU.


class FoldedLoss:
    """A batch's loss with batch norm folded, or by the model's own code where that fails."""

    def __init__(self, plain: BatchLoss, device: torch.device) -> None:
        self._plain, self._device = plain, device
        self._programs: dict[Any, Callable[..., Any] | None] = {}

    @classmethod
    def checked(
        cls, landscape: Landscape, model_loss: DifferentiableLoss, parameters: Parts
    ) -> "FoldedLoss | None":
        """The folded loss, if it pays and its Hessian-vector product agrees with the model's."""
        if not (landscape.has_batchnorm and model_loss.is_plain) or landscape.batchnorm == "batch":
            return None
        if landscape.examples * landscape.footprint.bytes_per_example < LEAST_BYTES:
            gave_up("folding batch norm", "the work is too small to repay it")
            return None
        folded = cls(model_loss.loss, landscape.device)
        probe = model_loss.weighted_batches(2)[0]
        direction = random_direction(parameters)

        def product(loss: BatchLoss) -> Tensor:
            term = build_term(Summand(partial(loss, probe)), parameters, None)
            parts = term.multiply(direction)
            return torch.cat([parts[name].flatten() for name in parameters if name in parts])

        with attempt("folding batch norm", *REPLAY_ERRORS):
            if folded._program(probe.batch) is not None:
                expected = product(model_loss.loss)
                if (product(folded) - expected).norm() <= _AGREEMENT * expected.norm():
                    return folded
                raise NotTraceableError("a product differs from the model's")
        return None

    def __call__(self, weighted_batch: WeightedBatch) -> Tensor:
        if program := self._program(weighted_batch.batch):
            with attempt("folding batch norm for a batch", NotTraceableError):
                return program(*nested.tensors(weighted_batch.batch))[0] * weighted_batch.share
        return self._plain(weighted_batch)

    def _program(self, batch: Any) -> Callable[..., Any] | None:
        form = batch_form(batch)
        if form not in self._programs and len(self._programs) < _MOST_FORMS:
            self._programs[form] = None
            with attempt("folding batch norm", *REPLAY_ERRORS):
                self._programs[form] = self._traced(batch)
        return self._programs.get(form)

    def _traced(self, batch: Any) -> Callable[..., Any]:
        # The weights are the program's constants, so it follows them when they are overwritten.
        traced = trace(lambda b: [self._plain(WeightedBatch(b, 1.0))], batch, {}, self._device)
        from_data = traced.downstream(traced.data)
        if not fold_batchnorm(traced, from_data, from_data):
            raise NotTraceableError("none follows a layer directly")
        if self._device.type == "cpu":
            use_direct_convolutions(traced)
            use_flat_rectifiers(traced)
        return traced.function(traced.data, [*traced.outputs, *traced.guards])
