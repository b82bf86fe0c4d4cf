"""The Hessian and the Gauss-Newton matrix as linear operators."""

import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from itertools import accumulate
from numbers import Real
from typing import Any, Literal, TypedDict

import numpy as np
import torch
import xarray as xr
from scipy.sparse.linalg import LinearOperator
from torch import Tensor

from basinscope.curvature.distributed import share_among_ranks
from basinscope.curvature.groups import GroupSummaries
from basinscope.curvature.memory import MemoryBudget
from basinscope.curvature.parameter_names import Selection, select
from basinscope.curvature.preconditioners import OptimizerState, Preconditioner
from basinscope.curvature.product_passes import ProductPasses
from basinscope.curvature.products import Block, Description, Products, Scaled, Subset
from basinscope.curvature.second_order.differentiable import twice_differentiable
from basinscope.curvature.stability import UpdateRule
from basinscope.errors import BasinscopeError
from basinscope.linalg.symmetric import blank_rows, multiply, vectors_within
from basinscope.objective.landscape import Landscape, ObjectiveLike, landscape_of
from basinscope.objective.provenance import labelled
from basinscope.runtime.checks import one_of, positive_number, whole_number
from basinscope.runtime.progress import task
from basinscope.runtime.switches import full_precision
from basinscope.weights.points import NamedWeights, ParameterLayout, Point, Weights, weights_name

Scaling = OptimizerState | Literal["weights"]
Matrix = Literal["hessian", "gauss-newton"]
Method = Literal["autograd", "finite-difference"]


class MatrixOptions(TypedDict, total=False):
    """The options of `hessian`, which every measurement of curvature passes on."""

    matrix: Matrix
    parameters: Selection | None
    preconditioner: Scaling | None
    method: Method
    dtype: torch.dtype | None
    memory: float | None
    batch_size: int | None
    distributed: bool | None


def hessian(
    objective: ObjectiveLike,
    weights: Weights = None,
    *,
    matrix: Matrix = "hessian",
    parameters: Selection | None = None,
    preconditioner: Scaling | None = None,
    method: Method = "autograd",
    dtype: torch.dtype | None = None,
    memory: float | None = None,
    batch_size: int | None = None,
    distributed: bool | None = None,
) -> "Curvature":
    """Build the Hessian H = ∇²L as a linear operator, for Hessian-vector products.

    The matrix is never formed. `H @ v` costs a few passes over the data, and v is flat, in the
    order of the model's trainable parameters. The operator works on a private copy of the model.

    Parameters
    ----------
    objective : Objective
        The model, its loss and the data.
    weights : path, state dict, module or None
        Where to measure. None stands for the model's own weights.
    matrix : {"hessian", "gauss-newton"}
        The Gauss-Newton matrix is Jᵀ(∇²ℓ)J, where J is the Jacobian of the model's outputs, plus
        the Hessian of any penalty. It needs an objective with a loss function.
    parameters : str, module, parameter or a list of them, optional
        Keeps the diagonal block of these parameters. A string is the name of a module or a
        parameter, or a pattern such as `"*.bias"`.
    preconditioner : optimizer, state dict, path or "weights", optional
        An Adam, AdamW, RMSprop or SGD optimizer, its state, or a checkpoint that holds it. The
        matrix is then √D·H·√D, with D = 1/(√v̂ + ε) for the adaptive ones. Its largest eigenvalue
        decides whether training is at the edge of stability. "weights" gives |w|·H·|w|, whose
        eigenvalues stay the same when layers are rescaled to the same function (Kwon et al., 2021).
    method : {"autograd", "finite-difference"}
        Finite differences of the gradient serve a model that has no second derivative.
    dtype : torch.float32 or torch.float64, optional
        The precision of the products. By default it is that of the weights, but at least float32,
        and float64 for finite differences.
    memory : float, optional
        The bytes for graphs that are kept between products, and for the vectors of an algorithm.
        By default it is half of what is free, and on a CPU at most 4 GiB or eight vectors.
    batch_size : int, optional
        How many examples one graph holds. By default it follows from the size of the graph.
    distributed : bool, optional
        If every rank of a process group makes the same call, they share the data out. True insists
        on that, and False forbids it.

    Returns
    -------
    Curvature
        The operator, with `@`, `shape`, `loss`, `gradient`, `scipy()` and `dense()`.

    Examples
    --------
    >>> H = bs.hessian(objective)
    >>> H.size == sum(parameter.numel() for parameter in model.parameters())
    True
    >>> (H @ H.gradient).shape == H.gradient.shape
    True
    """
    landscape = landscape_of(objective)
    one_of("matrix", matrix, ("hessian", "gauss-newton"))
    one_of("method", method, ("autograd", "finite-difference"))
    if matrix == "gauss-newton" and landscape.task.loss is None:
        raise BasinscopeError(
            "The Gauss-Newton matrix needs the model's outputs, and loss=None gives only the "
            "loss. Build the objective with a loss function of (output, target)."
        )
    dtype = _precision(landscape, dtype, method)
    names = list(landscape.layout.names)
    if parameters is not None:
        names = select(landscape.model, names, parameters)
    by_weights = isinstance(preconditioner, str) and preconditioner == "weights"
    scaling = None
    if preconditioner is not None and not by_weights:
        scaling = Preconditioner(preconditioner, landscape.model)
    call = matrix, names, method, dtype, memory, batch_size
    landscape, point, share = share_among_ranks(
        landscape, landscape.point(weights), call, distributed
    )
    budget = MemoryBudget.of(
        None if memory is None else int(positive_number("memory", memory)),
        vector=sum(point[name].numel() for name in names) * dtype.itemsize,
        available=share.available(),
        device=landscape.device,
    )
    chosen = None if parameters is None else names
    options: dict[str, Any] = {"matrix": matrix, "parameters": chosen, "method": method}
    if share.ranks:
        options["ranks"] = share.world_size
    context = partial(twice_differentiable, device=landscape.device)
    passes = ProductPasses(
        landscape,
        landscape.differentiable(point, dtype, (names, context)),
        NamedWeights(point, weights_name(weights, "model")),
        Description(tuple(names), options | {"preconditioner": None}),
        share=share,
        budget=budget,
        batch_size=None if batch_size is None else whole_number("batch_size", batch_size),
    )
    operator = Curvature(passes, passes)
    if by_weights:
        return operator.scaled_by_weights()
    return operator.preconditioned(scaling) if scaling else operator


def _precision(landscape: Landscape, dtype: torch.dtype | None, method: Method) -> torch.dtype:
    has_double = landscape.device.type != "mps"
    if dtype is None:
        wide = method == "finite-difference" and has_double
        return torch.float64 if wide else landscape.layout.dtype
    if dtype not in (torch.float32, torch.float64):
        raise BasinscopeError(f"dtype is {dtype!r}; use torch.float32 or torch.float64.")
    if dtype == torch.float64 and not has_double:
        raise BasinscopeError("This device has no float64. Build the objective with device='cpu'.")
    return dtype


class Curvature:
    """The Hessian or the Gauss-Newton matrix as a linear operator. `hessian` builds it.

    Attributes
    ----------
    names : tuple of str
        The parameters that the matrix covers, in the order of a flat vector.
    size : int
        How many weights they hold.
    shape : tuple of int
        `(size, size)`.
    dtype : torch.dtype
        The precision of the products.
    device : torch.device
        Where they are computed.

    Examples
    --------
    >>> H = bs.hessian(objective, parameters="*.bias")
    >>> all(name.endswith("bias") for name in H.names)
    True
    """

    def __init__(self, passes: ProductPasses, products: Products) -> None:
        """`passes` holds the model and its graphs, which all matrices made from this one share."""
        self._passes, self._products = passes, products
        self.objective, self.dtype = passes.landscape, passes.dtype
        self.device, self.names = passes.landscape.device, products.description.names
        shapes = tuple(passes.parameters[name].shape for name in self.names)
        self.layout = ParameterLayout(self.names, shapes, self.dtype)
        self.size = self.layout.size
        self.shape = (self.size, self.size)
        self._advance: Callable[[int], None] = lambda count: None

    def __repr__(self) -> str:
        matrix = self._products.description.options["matrix"]
        return f"<{matrix} of {self.size:,} parameters, {self.dtype}>"

    def __matmul__(self, vectors: Any) -> Any:
        """Compute Hessian-vector products.

        Parameters
        ----------
        vectors : torch.Tensor or numpy.ndarray
            One vector of `size` entries, or a matrix that has such vectors as its columns.

        Returns
        -------
        torch.Tensor or numpy.ndarray
            The products, of the same kind and shape and on the same device.

        Examples
        --------
        >>> H = bs.hessian(objective, parameters="*.bias")
        >>> (H @ torch.ones(H.size, 3)).shape == (H.size, 3)
        True
        """
        is_tensor = isinstance(vectors, Tensor)
        given = vectors.detach() if is_tensor else torch.from_numpy(np.array(vectors))
        if given.ndim not in (1, 2) or len(given) != self.size or given.is_complex():
            raise BasinscopeError(
                f"The matrix has {self.size} columns, one for each trainable weight, and takes "
                f"real vectors. It was given {given.dtype} of shape {tuple(given.shape)}."
            )
        rows = given.to(self.device, self.dtype).reshape(self.size, -1).T.contiguous()
        products = self.apply(rows).T.reshape(given.shape).to(given.device)
        products = products.to(given.dtype if given.is_floating_point() else self.dtype)
        return products if is_tensor else products.numpy()

    def scipy(self) -> LinearOperator:
        """View the matrix as an operator for the solvers of `scipy.sparse.linalg`.

        Returns
        -------
        scipy.sparse.linalg.LinearOperator
            It computes each product when it is asked for one.

        Examples
        --------
        >>> from scipy.sparse.linalg import eigsh
        >>> H = bs.hessian(objective, parameters="*.bias")
        >>> values, vectors = eigsh(H.scipy(), k=1, tol=1e-3)
        >>> bool(values[0] > 0)
        True
        """
        product, dtype = self.__matmul__, np.dtype(f"f{self.dtype.itemsize}")
        return LinearOperator(
            self.shape, matvec=product, rmatvec=product, matmat=product, dtype=dtype
        )

    def dense(self) -> Tensor:
        """Form the whole matrix, with one product for each column.

        A matrix too large for the `memory` of `hessian`, or by default for 4 GiB, is refused.

        Returns
        -------
        torch.Tensor
            Of shape `(size, size)`.

        Examples
        --------
        >>> matrix = bs.hessian(objective, parameters="*.bias").dense()
        >>> torch.allclose(matrix, matrix.T, atol=1e-5)
        True
        """
        self.require_room_for_dense()
        matrix = torch.zeros(self.shape, dtype=self.dtype, device=self.device)
        matrix.fill_diagonal_(1)
        with self.working_on("Dense matrix", self.size):
            for rows in matrix.split(max(1, vectors_within(self, 64 * 2**20))):
                rows.copy_(multiply(self, rows))
        return matrix

    def require_room_for_dense(self) -> None:
        """Raise an error if the dense matrix would not fit in the memory allowed."""
        self._passes.budget.require_room_for_dense(self.size, self.dtype)

    @property
    def loss(self) -> float:
        """The objective's loss at the weights where the matrix is taken.

        Examples
        --------
        >>> bs.hessian(objective).loss < bs.hessian(objective, initial).loss
        True
        """
        return self._passes.first_order()[0]

    @property
    def gradient(self) -> Tensor:
        """The gradient ∇L at those weights as a flat vector. It is never preconditioned.

        Examples
        --------
        >>> H = bs.hessian(objective)
        >>> H.gradient.shape == (H.size,)
        True
        """
        return self.layout.flatten(self._passes.first_order()[1])

    def apply(self, rows: Tensor, /) -> Tensor:
        """The products with the rows of a block: the form that `linalg` calls."""
        return self._stored(rows, lambda: self._multiply(rows))

    def _stored(self, rows: Tensor, compute: Callable[[], Tensor], *what: str) -> Tensor:
        """What a job has kept of these products, or else `compute()`."""
        matrix = [self.objective.data.fingerprint, *self._products.description.key]
        products = self.objective.job.products([*matrix, rows, *what], compute)
        self._advance(len(rows))
        return products.to(self.device)

    def _multiply(self, rows: Tensor) -> Tensor:
        with torch.inference_mode(False):
            products = blank_rows(self, len(rows))
            if len(rows):
                self._products.multiply(self._parts(rows), self._parts(products))
            return products

    def why_no_groups(self) -> str:
        """Why the examples cannot show a sampling error; empty if they can."""
        with torch.inference_mode(False):
            return self._passes.groups.why_too_few

    def groups_are_batches(self) -> bool:
        """Whether a product can be taken group by group at no further cost."""
        return not (self.why_no_groups() or self._passes.groups.are_cut_anew)

    def by_group(
        self, rows: Tensor, summarise: Callable[[Tensor], Tensor], *, products: bool = False
    ) -> GroupSummaries:
        """`summarise` of each group's part of the products, which gives a few numbers a row."""
        width, whole = (self.size, len(rows)) if products else (0, 0)

        def compute() -> Tensor:
            part, totals = blank_rows(self, len(rows)), blank_rows(self, whole)
            found = self._products.multiply_by_group(
                self._parts(rows),
                self._parts(part),
                self._parts(totals) if products else {},
                lambda: summarise(part).tolist(),
            )
            table = totals.new_tensor(found).transpose(0, 1).flatten(1)
            return torch.cat([totals, table], dim=1) if products else table

        with torch.inference_mode(False):
            both = self._stored(rows, compute, "by group")
            weights = self._passes.groups.weights
        terms = len(weights) if self.objective.task.penalty is None else len(weights) + 1
        table = both[:, width:].reshape(len(rows), terms, -1).transpose(0, 1).cpu().double().numpy()
        return GroupSummaries(
            table[: len(weights)], table[len(weights) :], weights, both[:, :width]
        )

    def _parts(self, rows: Tensor) -> dict[str, Tensor]:
        places = zip(self.names, self.spans(self.names), self.layout.shapes, strict=True)
        return {name: rows[:, span].view(len(rows), *shape) for name, span, shape in places}

    def spans(self, names: Sequence[str]) -> list[slice]:
        """Where these parameters lie in a flat vector."""
        sizes = [shape.numel() for shape in self.layout.shapes]
        ends = zip(self.names, sizes, accumulate(sizes), strict=True)
        spans = {name: slice(end - size, end) for name, size, end in ends}
        return [spans[name] for name in names]

    def block(self, names: Sequence[str]) -> "Curvature":
        """A diagonal block, on the same kept graphs."""
        return Curvature(self._passes, Block(self._products, names))

    @property
    def batches(self) -> int:
        """How many terms a product adds up: one for each batch, and one for any penalty."""
        return len(self._passes.graph_sizes)

    @property
    def graph_bytes(self) -> int:
        """The bytes of all batches' graphs, kept or not: a product's cost, without timing it."""
        return sum(self._passes.graph_sizes)

    def on_every(self, stride: int) -> "Curvature":
        """The part that every so many batches contribute, on the same kept graphs."""
        self._passes.first_order()
        return Curvature(self._passes, Subset(self._products, stride))

    def preconditioned(self, source: Preconditioner | OptimizerState) -> "Curvature":
        """√D·H·√D, on the same kept graphs. Its results hold the optimizer's stability limit."""
        if not isinstance(source, Preconditioner):
            source = Preconditioner(source, self.objective.model)
        if not source.is_known:
            raise BasinscopeError(
                f"The optimizer {source.rule.name} is not one whose steps we can model. "
                "preconditioner takes Adam, AdamW, RMSprop or SGD."
            )
        known = source.roots()
        roots = {
            name: torch.as_tensor(known.get(name, 0.0), dtype=self.dtype, device=self.device)
            for name in self.names
        }
        return Curvature(self._passes, Scaled(self._products, roots.__getitem__, source.rule))

    def scaled_by_weights(self) -> "Curvature":
        """|w|·H·|w|, on the same kept graphs."""
        weights = self._passes.parameters
        scaled = Scaled(self._products, lambda name: weights[name].detach().abs(), "weights")
        return Curvature(self._passes, scaled)

    @property
    def point(self) -> Point:
        """The weights at which the matrix is taken."""
        return self._passes.point

    def move_to(self, point: Point) -> None:
        """Reuse the private copy at other weights. Matrices made from this one move with it."""
        self._passes.move_to(point)

    def release(self) -> None:
        """Free the kept graphs. The next product builds them again."""
        self._passes.release()

    def deadline(self, seconds: float | None) -> float | None:
        """The reading of `time.monotonic` at which an algorithm given `seconds` must stop."""
        if seconds is None:
            return None
        if self._passes.share.ranks:
            raise BasinscopeError(
                "seconds cannot bound work that ranks share, since each has its own clock. "
                "Bound the number of products instead."
            )
        if not isinstance(seconds, Real) or not seconds >= 0:
            raise BasinscopeError(f"seconds is {seconds!r}; it must be 0 or more.")
        return time.monotonic() + seconds

    def workspace(self, least: int = 0) -> int:
        """The bytes that an algorithm may use for its vectors, given the `least` it needs."""
        return self._passes.budget.for_vectors(least * self.size * self.dtype.itemsize)

    @contextmanager
    def working_on(self, description: str, total: int | None = None) -> Iterator[None]:
        """Wrap an algorithm in this: it shows products as progress, and keeps autocast off."""
        before = self._advance
        with task(description, total) as self._advance, full_precision(self.device):
            try:
                yield
            finally:
                self._advance = before

    def labelled(self, result: xr.Dataset, kind: str, options: Mapping[str, Any]) -> xr.Dataset:
        """`result` with the provenance of this matrix."""
        description, weights = self._products.description, {self._passes.label: self.point}
        if isinstance(rule := description.scaling, UpdateRule) and kind != "layers":
            result = result.assign(stability_limit=rule.limit, stability_threshold=rule.threshold)
        return labelled(result, kind, self.objective, weights, {**options, **description.options})
