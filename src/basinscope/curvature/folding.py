"""The loss with stored batch-norm statistics folded into the layers before them.

It is the same function of the same parameters. But a product no longer differentiates batch norm
twice over every activation, and the graph is half as large, so twice as much of it can be kept.
"""

from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import partial
from typing import Any

import torch
from torch import Tensor

from basinscope.core import nested
from basinscope.core.accounting import Piece
from basinscope.core.local import Local
from basinscope.core.objective import Objective
from basinscope.core.rewriting import fold_batchnorm, reuse_memory
from basinscope.core.tracing import NotTraceableError, batch_form, trace
from basinscope.curvature.convolutions import use_direct_convolutions
from basinscope.curvature.rectifiers import use_flat_rectifiers
from basinscope.curvature.terms import Summand, build_term

# The product that `checked` compares vouches for these.
OWN_NODES = frozenset({"_DirectConvolutionBackward", "_RectifierBackward"})
# For ResNet-20, 128 images. Less work would not repay the traces and the check.
LEAST_BYTES = 8 * 2**20
_MOST_FORMS = 6
_AGREEMENT = 1e-3  # Rounding moves a few activations across the kink of a ReLU.


class FoldedLoss:
    """Stands in for `local.loss`, to which it leaves the batches that it cannot take."""

    def __init__(self, local: Local, device: torch.device) -> None:
        self._local, self._device = local, device
        self._programs: dict[Any, Callable[..., Any] | None] = {}

    @classmethod
    def checked(
        cls, objective: Objective, local: Local, parameters: Mapping[str, Tensor]
    ) -> "FoldedLoss | None":
        """If it applies and pays, and a product on real data is what the model's own code gives."""
        evaluator = objective.evaluator()
        if not objective.has_batchnorm or evaluator.mode == "batch":
            return None
        if evaluator.widest_bytes < LEAST_BYTES:
            return None
        folded, piece = cls(local, objective.device), local.pieces(2)[0]
        generator = torch.Generator().manual_seed(0)
        direction = {
            name: torch.randn(p.shape, generator=generator).to(p) for name, p in parameters.items()
        }

        def product(loss: Callable[[Piece], Tensor]) -> Tensor:
            term = build_term(Summand(partial(loss, piece)), parameters, None)
            parts = term.multiply(direction)
            return torch.cat([parts[name].flatten() for name in parameters if name in parts])

        with suppress(Exception):
            if folded._program(piece.batch) is not None:
                expected = product(local.loss)
                if (product(folded) - expected).norm() <= _AGREEMENT * expected.norm():
                    return folded
        return None

    def __call__(self, piece: Piece) -> Tensor:
        if program := self._program(piece.batch):
            with suppress(NotTraceableError):  # The model would take another branch.
                return program(*nested.tensors(piece.batch))[0] * piece.share
        return self._local.loss(piece)

    def _program(self, batch: Any) -> Callable[..., Any] | None:
        form = batch_form(batch)
        if form not in self._programs and len(self._programs) < _MOST_FORMS:
            self._programs[form] = None
            with suppress(Exception):
                self._programs[form] = self._traced(batch)
        return self._programs.get(form)

    def _traced(self, batch: Any) -> Callable[..., Any] | None:
        # The weights are the program's constants, so it follows them when they are overwritten.
        traced = trace(lambda b: [self._local.loss(Piece(b, 1.0))], batch, {}, self._device)
        from_data = traced.downstream(traced.data)
        if not fold_batchnorm(traced, from_data, from_data):
            return None
        reuse_memory(traced, from_data)
        if self._device.type == "cpu":
            use_direct_convolutions(traced)
            use_flat_rectifiers(traced)
        return traced.function(traced.data, [*traced.outputs, *traced.guards])
