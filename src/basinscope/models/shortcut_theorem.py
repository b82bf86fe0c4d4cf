"""Theorem 1 of Li et al. (arXiv 1611.01186): a shortcut network's loss around zero weights."""

from collections.abc import Sequence
from functools import reduce
from typing import cast

import torch
from torch import Tensor, nn

from basinscope.errors import BasinscopeError
from basinscope.models.shortcut_net import ShortcutNet
from basinscope.models.shortcut_parts import Function, Unit, identity


class ZeroExpansion:
    """The loss ‖Y − f(X)‖² / (2m) of a `ShortcutNet` around zero weights, in closed form.

    With M = (X − Y) pre(X)ᵀ / m and c = mid′(0)ⁿ⁻¹ post′(0), the loss along a ray tW is

        L(0) + tⁿ c Σ_units ⟨M, Wₙ ⋯ W₁⟩ + O(tⁿ⁺¹).

    So zero is not stationary for n = 1, a strict saddle whose condition number is M's at any
    depth for n = 2, and a point with no curvature for n ≥ 3 (Li et al., 2016, Theorem 1).
    Only the network's shape is read, not its weights. Results are float64, in the order of
    `network.parameters()`. A network outside the theorem's assumptions is an error that says why.

    Parameters
    ----------
    network
        A `ShortcutNet` for which `objections` finds nothing.
    inputs, targets
        X and Y, both of shape (examples, width). Give class labels as one-hot rows.

    Examples
    --------
    >>> network = bs.models.ShortcutNet(2, units=1, shortcut=2)
    >>> expansion = bs.models.ZeroExpansion(network, torch.eye(2), torch.zeros(2, 2))
    >>> expansion.hessian().shape
    torch.Size([8, 8])
    >>> expansion.eigenvalues().tolist()  # Zero is a strict saddle.
    [0.5, 0.5, 0.5, 0.5, -0.5, -0.5, -0.5, -0.5]
    """

    def __init__(self, network: ShortcutNet, inputs: Tensor, targets: Tensor) -> None:
        if reasons := self.objections(network):
            raise BasinscopeError(
                f"Theorem 1 does not cover this network: {'; '.join(reasons)}."
                " Measure it with basinscope.spectrum instead."
            )
        inputs = torch.as_tensor(inputs).detach().double()
        targets = torch.as_tensor(targets).detach().to(inputs)
        _check_shapes(network.width, inputs, targets)
        unit = cast(Unit, network.units[0])
        self._n, self._units, self._width = network.shortcut, len(network.units), network.width
        self._error = inputs - targets
        self._features, self._feature_slopes, _ = _derivatives(unit.pre, inputs)
        _, mid_slope, _ = _derivatives(unit.mid, inputs.new_zeros(()))
        _, post_slope, self._post_bend = _derivatives(unit.post, inputs.new_zeros(()))
        self._c = mid_slope ** (self._n - 1) * post_slope
        self._m = self._error.T @ self._features / len(inputs)

    @staticmethod
    def objections(network: nn.Module) -> list[str]:
        """List the assumptions of the theorem that a network breaks.

        Parameters
        ----------
        network
            Any model.

        Returns
        -------
        list of str
            One sentence for each; empty when the theorem covers the network.

        Examples
        --------
        >>> bs.models.ZeroExpansion.objections(bs.models.ShortcutNet(2, 1, 2, mid="relu"))
        ['mid=relu is not smooth at 0']
        """
        if not isinstance(network, ShortcutNet):
            return [f"it is a {type(network).__name__}, not a ShortcutNet"]
        unit = cast(Unit, network.units[0])
        reasons = _faults("mid", unit.mid) if network.shortcut > 1 else []
        reasons += _faults("post", unit.post)
        if unit.after is not identity:
            reasons.append("an activation after the sum keeps the unit from being the identity")
        if unit.batchnorm:
            reasons.append("batch norm rescales the branch and has parameters of its own")
        elif len(list(network.parameters())) != len(network.units) * network.shortcut:
            reasons.append("an activation has parameters of its own")
        return reasons

    def gradient(self) -> Tensor:
        """The gradient at zero weights: cM for every matrix when n = 1, and otherwise zero.

        Returns
        -------
        torch.Tensor
            One entry for each weight.

        Examples
        --------
        >>> network = bs.models.ShortcutNet(2, units=1, shortcut=1)
        >>> expansion = bs.models.ZeroExpansion(network, torch.eye(2), torch.zeros(2, 2))
        >>> expansion.gradient().tolist()
        [0.5, 0.0, 0.0, 0.5]
        """
        slope = self._c * self._m if self._n == 1 else torch.zeros_like(self._m)
        return slope.flatten().repeat(self._units * self._n)

    def hessian(self) -> Tensor:
        """The Hessian at zero weights, as a dense matrix.

        It is block Toeplitz for n = 1, has equal blocks [[0, Aᵀ], [A, 0]] for n = 2, and is zero
        for longer shortcuts.

        Returns
        -------
        torch.Tensor
            One row and one column for each weight.
        """
        if self._n == 1:
            return self._toeplitz()
        size = self._units * self._n * self._width**2
        if self._n > 2:
            return self._m.new_zeros(size, size)
        a = self._c * self._as_block("jk,il->ijkl", self._eye(self._width), self._m)
        zero = torch.zeros_like(a)
        block = torch.cat([torch.cat([zero, a.T], dim=1), torch.cat([a, zero], dim=1)])
        return torch.kron(self._eye(self._units), block)

    def eigenvalues(self) -> Tensor:
        """The Hessian's eigenvalues, descending. Only n = 1 has to form the matrix.

        For n = 2 they are ±c times each singular value of M, each `units` × `width` times.

        Returns
        -------
        torch.Tensor
            One eigenvalue for each weight.
        """
        if self._n == 1:
            return torch.linalg.eigvalsh(self._toeplitz()).flip(0)
        if self._n > 2:
            return self._m.new_zeros(self._units * self._n * self._width**2)
        positive = self._c.abs() * torch.linalg.svdvals(self._m)
        return torch.cat([positive, -positive.flip(0)]).repeat_interleave(self._units * self._width)

    def leading_term(self, direction: Sequence[Tensor]) -> float:
        """The coefficient of tⁿ in the loss along the ray from zero in a direction.

        Parameters
        ----------
        direction
            One matrix for each of `network.parameters()`.

        Returns
        -------
        float
            c Σ_units ⟨M, Wₙ ⋯ W₁⟩. Where it is negative, the loss falls along the ray.

        Examples
        --------
        >>> network = bs.models.ShortcutNet(2, units=1, shortcut=3)
        >>> expansion = bs.models.ZeroExpansion(network, torch.eye(2), torch.zeros(2, 2))
        >>> expansion.leading_term([-torch.eye(2)] * 3)
        -1.0
        """
        matrices = [matrix.detach().to(self._m) for matrix in direction]
        wanted = [(self._width, self._width)] * (self._units * self._n)
        if [matrix.shape for matrix in matrices] != wanted:
            raise BasinscopeError(
                f"direction must hold {len(wanted)} matrices of shape {wanted[0]},"
                " like network.parameters()."
            )
        branches = (matrices[start : start + self._n] for start in range(0, len(wanted), self._n))
        total = sum(reduce(torch.matmul, reversed(branch)) for branch in branches)
        return float(self._c * (self._m * total).sum())

    def _toeplitz(self) -> Tensor:
        eye, error, features = self._eye(self._width), self._error, self._features
        mean = 1 / len(error)
        shared = self._c**2 * self._as_block("ik,jl->ijkl", eye, features.T @ features * mean)
        # A unit's own post bends its output; a later unit reads an earlier one through pre.
        bent = torch.einsum("mi,mj,ml->ijl", error, features, features) * mean
        read = torch.einsum("mi,mj,ml->ijl", error, self._feature_slopes, features) * mean
        own = self._post_bend * self._as_block("ik,ijl->ijkl", eye, bent)
        later = self._c**2 * self._as_block("jk,ijl->ijkl", eye, read)
        ones = eye.new_ones(self._units, self._units)
        below = torch.kron(ones.tril(-1), later)
        return torch.kron(ones, shared) + torch.kron(self._eye(self._units), own) + below + below.T

    def _as_block(self, indices: str, *factors: Tensor) -> Tensor:
        """Rows are the entries (i, j) of one matrix, and columns the entries (k, l) of another."""
        return torch.einsum(indices, *factors).reshape(self._width**2, self._width**2).contiguous()

    def _eye(self, size: int) -> Tensor:
        return torch.eye(size, dtype=self._m.dtype, device=self._m.device)


def _derivatives(function: Function, points: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """An elementwise function's values, slopes and second derivatives."""
    slope = torch.func.grad(lambda x: function(x.clone()).sum())
    bend = torch.func.grad(lambda x: slope(x).sum())
    return function(points.clone()).detach(), slope(points).detach(), bend(points).detach()


def _faults(position: str, function: Function) -> list[str]:
    if isinstance(function, nn.Module) and list(function.parameters()):
        return []  # reported once, for the whole network
    name = f"{position}={getattr(function, '__name__', function)}"
    around = torch.tensor([-1e-12, 0.0, 1e-12], dtype=torch.float64)
    values, slopes, bends = _derivatives(function, around)
    faults = []
    if abs(values[1]) > 1e-15:
        faults.append(f"{name} is {float(values[1]):.3g} at 0, where it must be 0")
    if not (abs(slopes[2] - slopes[0]) < 1e-6 and abs(bends[2] - bends[0]) < 1e-6):
        faults.append(f"{name} is not smooth at 0")
    return faults


def _check_shapes(width: int, inputs: Tensor, targets: Tensor) -> None:
    if inputs.shape[1:] != (width,) or targets.shape != inputs.shape or not len(inputs):
        raise BasinscopeError(
            f"inputs are {tuple(inputs.shape)} and targets {tuple(targets.shape)}, but both must"
            f" be (examples, {width}). Give class labels as one-hot rows."
        )
