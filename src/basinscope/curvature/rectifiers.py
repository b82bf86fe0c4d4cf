"""A ReLU whose second derivative is left out, where PyTorch's own fills tensors with zeros."""

from typing import Any

from torch import Tensor
from torch.autograd import Function

from basinscope.core.rewriting import aten
from basinscope.core.tracing import Trace


def use_flat_rectifiers(trace: Trace) -> None:
    for node in trace.graph.nodes:
        if node.target in (aten.relu.default, aten.relu_.default):
            node.target, node.args = _rectified, (*node.args, node.target is aten.relu_.default)


def _rectified(x: Tensor, in_place: bool) -> Any:
    return _Rectifier.apply(x, in_place)


class _Rectifier(Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, in_place: bool) -> Tensor:
        if in_place:
            ctx.mark_dirty(x)
        output = x.relu_() if in_place else x.relu()
        ctx.save_for_backward(output)
        return output

    @staticmethod
    def backward(ctx: Any, slope: Tensor) -> Any:
        return aten.threshold_backward(slope, ctx.saved_tensors[0].detach(), 0), None
