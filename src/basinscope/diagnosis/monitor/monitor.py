"""Alarms, and sharpness against the optimizer's stability limit, during training."""

import math
import os
import warnings
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any, Self, TypedDict

import torch
import xarray as xr
from torch import Tensor
from torch.optim import Optimizer

from basinscope.curvature.extremes import population_eigenpairs
from basinscope.curvature.hessians import Method, hessian
from basinscope.curvature.operators import Curvature
from basinscope.curvature.population import NOTE
from basinscope.curvature.preconditioners import Preconditioner
from basinscope.diagnosis.monitor.budget import TimeBudget
from basinscope.diagnosis.monitor.distance import DistanceFromStart
from basinscope.diagnosis.monitor.files import MonitorFiles
from basinscope.diagnosis.monitor.watch import Watch, loss_tensor
from basinscope.errors import BasinscopeError, BasinscopeWarning, brief
from basinscope.findings.alarms import ALARMS, SHARPNESS_NOTE, SIGNALS, Alarm, alarms_of
from basinscope.formats.summaries import to_json
from basinscope.linalg.lanczos import Goal
from basinscope.linalg.symmetric import NotFiniteError, norm
from basinscope.objective.footprint import Footprint
from basinscope.objective.gradient_check import where_gradients_hold
from basinscope.objective.landscape import Landscape, ObjectiveLike, landscape_of
from basinscope.objective.provenance import labelled
from basinscope.runtime.checks import whole_number
from basinscope.runtime.timing import now
from basinscope.weights.points import Point

Record = dict[str, float]

_POPULATION = ("population", "population_low", "population_high")
_MEASURED = ("sharpness", "sharpness_error", *_POPULATION, "loss", "gradient_norm")
_VARIABLES = (*_MEASURED, "stability_limit", "learning_rate", "distance", "converged", "products")
# With graphs of this size a record takes seconds on a CPU, which a short run cannot repay.
_SLOW_BYTES = 32 * 2**20
_NO_TIME = (
    "Some records have no sharpness, since training had not yet run long enough to repay its "
    "cost. Give `every` to measure it at each record, or fewer `examples` to make it cheaper."
)


class MonitorOptions(TypedDict, total=False):
    """The options of `Monitor` that the framework callbacks pass on."""

    every: int | None
    out: str | os.PathLike[str] | None
    examples: int | None
    tol: float | None
    max_products: int
    checkpoints: int
    overwrite: bool
    method: Method
    alarms: bool
    tensorboard: Any


class Monitor:
    """Warn of failing training, and track sharpness against the optimizer's stability limit.

    Call `step(loss)` after each step of the optimizer. It reads the size of each layer's gradient
    and update, and warns of a coming loss spike or divergence, of dead units, of a layer that has
    stopped learning, and of values that are not finite. Each alarm brings a record at once.

    Sharpness is the largest eigenvalue of the Hessian on a fixed subset of the examples,
    preconditioned for Adam and RMSprop. Where it meets the limit, training is at the edge of
    stability (Cohen et al., 2021 and 2022). The loss, the gradient norm and the distance from the
    start are recorded with it: at the start, `every` so many steps, and at `close()`. All is
    measured on a copy, so training is bit-identical.

    `population`, from `population_low` to `population_high` at 95%, is the sharpness on the
    distribution that the subset came from, as in `eigenvalues`.

    Parameters
    ----------
    objective
        The model that is being trained, with its loss and data.
    optimizer
        The optimizer that trains `objective.model`.
    every
        Steps between records. By default they come as often as 5% of the time allows, and a large
        model's have no sharpness until training has run long enough to repay its cost.
    out
        A folder for `monitor.nc` and `checkpoints/`; or `NAME.nc`, with `NAME-checkpoints/` beside
        it. By default nothing is written.
    examples
        The size of the subset. By default from 64 to 4,096, fewer for a larger model.
    tol
        The relative precision of the sharpness on the subset. By default it is 0.01.
    max_products
        The most Hessian-vector products for one record.
    checkpoints
        The most checkpoints kept in `out`, spread over the run, for `trajectory`. 0 writes none.
    start_step
        The step at which a resumed run begins. It continues the record in `out`, and drops what
        that held from this step on.
    overwrite
        Whether a new run may replace the files of an earlier one in `out`.
    method
        How products are taken: "autograd", or "finite-difference" for a model that cannot be
        differentiated twice.
    alarms
        False reads nothing between the records, and gives no alarm.
    tensorboard
        A folder or a `SummaryWriter` that also gets each record, and the text of each alarm.
    log
        A function `log(scalars, step)`, for any other logger. An alarm is a scalar of 1, with a
        name such as `basinscope/alarm/dead_units`.

    Examples
    --------
    >>> optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    >>> with bs.Monitor(objective, optimizer, every=2) as monitor:
    ...     for _ in range(4):
    ...         optimizer.zero_grad()
    ...         loss = F.cross_entropy(model(data[0]), data[1])
    ...         loss.backward()
    ...         optimizer.step()
    ...         record = monitor.step(loss)
    >>> monitor.result.stability_limit.values  # 2 over the learning rate, at steps 0, 2 and 4
    array([20., 20., 20.])
    """

    def __init__(
        self,
        objective: ObjectiveLike,
        optimizer: Optimizer,
        *,
        every: int | None = None,
        out: str | os.PathLike[str] | None = None,
        examples: int | None = None,
        tol: float | None = None,
        max_products: int = 30,
        checkpoints: int = 40,
        start_step: int = 0,
        overwrite: bool = False,
        method: Method = "autograd",
        alarms: bool = True,
        tensorboard: Any = None,
        log: Callable[[Record, int], object] | None = None,
    ) -> None:
        self._budget = TimeBudget()
        landscape = landscape_of(objective)
        whole_number("every", 1 if every is None else every)
        whole_number("max_products", max_products)
        whole_number("checkpoints", checkpoints, least=0)
        whole_number("start_step", start_step, least=0)
        if not isinstance(optimizer, Optimizer):
            raise BasinscopeError(
                f"optimizer is a {type(optimizer).__name__}; give the torch.optim.Optimizer "
                "that trains the objective's model."
            )
        examples = _affordable_examples(landscape.footprint) if examples is None else examples
        self._given, self._method = objective, method
        self._as_trained = partial(
            Landscape.variant, batchnorm="batch", examples=examples, held_out=False
        )
        self.objective = self._as_trained(landscape)
        self.optimizer, self.every, self.steps = optimizer, every, start_step
        self._goal, self._max_products = Goal(tol=1e-2 if tol is None else tol), max_products
        self._files = None if out is None else MonitorFiles(Path(out).expanduser(), checkpoints)
        self._loggers = [log] if log else []
        self._vector: Tensor | None = None
        self._records: dict[int, Record] = {}
        self._alarms: list[Alarm] = []

        rule = Preconditioner(optimizer, landscape.model).rule
        self._watch = Watch(landscape.model, optimizer) if alarms else None
        if self._files and (earlier := self._files.earlier(start_step, overwrite=overwrite)):
            self._resume(earlier, self._files)
        first = next(iter(self.checkpoints), None) if self._records else None
        start = self.objective.point(first)
        self._distance = DistanceFromStart(self.objective, start)
        options = {
            "optimizer": rule.name,
            "preconditioner": rule.name if rule.adaptive else None,
            "every": every,
            "tol": self._goal.tol,
            "method": method,
        }
        self._empty = labelled(
            xr.Dataset(), "monitor", self.objective, weights={"start": start}, options=options
        )
        self._operator = self._new_operator()
        self._writer = _summary_writer(tensorboard)
        self._owns_writer = self._writer is not tensorboard
        self._record(first=True)

    @property
    def result(self) -> xr.Dataset:
        """The records so far.

        Returns
        -------
        xarray.Dataset
            Along `step`: `sharpness` with `sharpness_error`, `stability_limit`, `learning_rate`,
            `loss`, `gradient_norm`, `distance`, and Lanczos's `converged` and `products`.
            `summary` reads its alarms, and its `signals`: the training loss and the update ratios.

        Examples
        --------
        >>> optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        >>> bs.Monitor(objective, optimizer).result.sharpness.dims
        ('step',)
        """
        rows = self._records.values()
        columns = {name: ("step", [row.get(name, math.nan) for row in rows]) for name in _VARIABLES}
        result = self._empty.assign(columns).assign_coords(step=list(self._records))
        # These are attributes, so that the result stays a table with a row for each record.
        found: dict[str, Any] = {ALARMS: self._alarms}
        if self._watch:
            found[SIGNALS] = self._watch.history.table().to_dict()
        return result.assign_attrs({name: to_json(found[name], indent=None) for name in found})

    @property
    def alarms(self) -> list[Alarm]:
        """The alarms so far, one for each episode.

        Returns
        -------
        list of Alarm
            Its `kind` is "instability", "dead units", "no gradient", "stalled layer" or
            "not finite".

        Examples
        --------
        >>> import warnings
        >>> monitor = bs.Monitor(objective, torch.optim.SGD(model.parameters(), lr=0.1))
        >>> _ = nn.init.constant_(next(model.parameters()), float("nan"))
        >>> with warnings.catch_warnings(action="ignore"):
        ...     record = monitor.step()
        >>> [(alarm.step, alarm.kind) for alarm in monitor.alarms]
        [(1, 'not finite')]
        """
        return list(self._alarms)

    @property
    def checkpoints(self) -> list[Path]:
        """The checkpoints kept for `trajectory`.

        Returns
        -------
        list of pathlib.Path
            The files in the order of training; none without `out`.

        Examples
        --------
        >>> optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        >>> [file.name for file in bs.Monitor(objective, optimizer, out="run").checkpoints]
        ['step-000000000.safetensors']
        """
        return list(self._files.kept.values()) if self._files else []

    def step(self, loss: Tensor | float | None = None, *, steps: int = 1) -> Record | None:
        """Count a step of the optimizer, look for alarms, and measure if a record is due.

        It may come before or after `zero_grad`. An alarm is a `BasinscopeWarning`.

        Parameters
        ----------
        loss
            The loss of the batch, for the report's curve. Alarms do not need it. A tensor causes
            no wait for its device.
        steps
            How many steps were taken since the last call.

        Returns
        -------
        dict or None
            The new record, with the variables of `result`; or None if none was due.

        Examples
        --------
        >>> optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        >>> monitor = bs.Monitor(objective, optimizer, every=2)
        >>> monitor.step() is None
        True
        >>> monitor.step()["learning_rate"]
        0.1
        """
        loss = loss_tensor(loss)
        self._distance.note_unfrozen()
        before, self.steps = self.steps, self.steps + steps
        alarms = self._watch.step(self.steps, steps, loss) if self._watch and steps > 0 else []
        if self.every is None:
            due = steps > 0 and self._budget.is_due
        else:
            due = self.steps // self.every > before // self.every
        return self._record(alarms) if due or alarms else None

    def close(self) -> xr.Dataset:
        """Record the last step, and stop watching. Leaving a `with` block calls this.

        Returns
        -------
        xarray.Dataset
            The `result`.

        Examples
        --------
        >>> optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        >>> monitor = bs.Monitor(objective, optimizer, every=100)
        >>> monitor.step(steps=7)
        >>> monitor.close().step.values.tolist()
        [0, 7]
        """
        alarms = self._watch.close() if self._watch else []
        if alarms or self.steps not in self._records:
            self._record(alarms)
        if self._owns_writer:
            self._writer.close()
        return self.result

    def __enter__(self) -> Self:
        return self

    def __exit__(self, failure: type[BaseException] | None, *_: object) -> None:
        if failure is None:
            self.close()
            return
        if self._watch:
            self._alarms += self._watch.close()
        if self._owns_writer:
            self._writer.close()

    def _resume(self, earlier: xr.Dataset, files: MonitorFiles) -> None:
        rows = earlier.to_dataframe().to_dict("index")
        self._records = {int(step): row for step, row in rows.items() if step < self.steps}
        self._alarms = [alarm for alarm in alarms_of(earlier) if alarm.step <= self.steps]
        for alarm in self._alarms:
            files.spare(min((s for s in files.kept if s >= alarm.step), default=self.steps))
        if self._watch:
            self._watch.resume(earlier, self.steps)

    def _new_operator(self) -> Curvature:
        def operator_of(kept: list[str] | None) -> Curvature:
            return hessian(self.objective, parameters=kept, method=self._method, distributed=False)

        operator, mismatch = where_gradients_hold(operator_of, self.objective.layout.names)
        if mismatch is not None:
            message = f"The sharpness leaves out {mismatch.modules}. {mismatch}"
            warnings.warn(message, BasinscopeWarning, stacklevel=3)
        return operator

    def _follow_the_model(self) -> None:
        """Training may freeze a layer or change a setting."""
        if not self._operator.objective.has_model_of(landscape := landscape_of(self._given)):
            self.objective = self._as_trained(landscape)
            self._operator, self._vector = self._new_operator(), None

    def _record(self, alarms: Sequence[Alarm] = (), *, first: bool = False) -> Record:
        """Problems are errors before training starts, and only warnings once it has."""
        record: Record = {**dict.fromkeys(_VARIABLES, math.nan), "converged": False, "products": 0}
        self._records[self.steps] = record
        self._alarms += alarms
        if alarms and self._files:
            self._files.spare(self.steps)
        started = now(self.objective.device)
        try:
            self._follow_the_model()
            point = self.objective.point(None)
            self._measure(point, record, first)
            if self._files:
                self._files.write(self.result, self.steps, self.objective.state_dict(point))
        except (BasinscopeError, torch.OutOfMemoryError) as error:
            if first:
                raise
            message = f"Monitor could not record step {self.steps}. {brief(error)}"
            warnings.warn(message, BasinscopeWarning, stacklevel=3)
        finally:
            self._operator.release()
        self._log(record, alarms)
        ended = now(self.objective.device)
        self._budget.spent += ended - (self._budget.began if first else started)
        if record["products"] or not self._is_slow:
            self._budget.expected = ended - started
        for alarm in alarms:
            warnings.warn(_in_words(alarm), BasinscopeWarning, stacklevel=3)
        return record

    def _measure(self, point: Point, record: Record, first: bool) -> None:
        preconditioner = Preconditioner(self.optimizer, self.objective.model)
        record["learning_rate"] = preconditioner.rule.learning_rate
        record["distance"] = self._distance(point, self.objective.layout.names)
        operator = self._operator
        operator.move_to(point)
        if preconditioner.is_known and preconditioner.ready:
            record["stability_limit"] = preconditioner.rule.limit
        has_time = self.every is not None or self._budget.has_room
        try:
            if first:
                self._try_product(operator)
            if self._is_slow and (not has_time or (first and self.every is None)):
                self._empty.attrs[SHARPNESS_NOTE] = _NO_TIME
            elif not preconditioner.is_known:
                self._measure_sharpness(operator, record)
            elif preconditioner.ready:  # Adam is not, before its first step.
                self._measure_sharpness(operator.preconditioned(preconditioner), record)
            record["loss"], record["gradient_norm"] = operator.loss, norm(operator.gradient)
        except NotFiniteError:
            if first:
                raise

    def _try_product(self, operator: Curvature) -> None:
        """Find out whether Hessian-vector products can be taken at all, and what they cost."""
        self._budget.expected = self._max_products * operator.time_product()
        self._is_slow = operator.graph_bytes >= _SLOW_BYTES

    def _measure_sharpness(self, operator: Curvature, record: Record) -> None:
        seed = self.objective.seed + self.steps
        pairs = population_eigenpairs(
            operator, self._goal, start=self._vector, max_products=self._max_products, seed=seed
        )
        self._vector = pairs.vectors.cpu()
        record["sharpness"], record["sharpness_error"] = pairs.values[0], pairs.errors[0]
        record["converged"], record["products"] = pairs.converged, pairs.products
        found = pairs.population
        assert found is not None
        record |= zip(_POPULATION, (found.value[0], found.low[0], found.high[0]), strict=True)
        if found.note:
            self._empty.attrs[NOTE] = found.note

    def _log(self, record: Record, alarms: Sequence[Alarm]) -> None:
        finite = {f"basinscope/{k}": float(v) for k, v in record.items() if math.isfinite(v)}
        finite |= {f"basinscope/alarm/{alarm.kind.replace(' ', '_')}": 1.0 for alarm in alarms}
        for log in self._loggers:
            log(finite, self.steps)
        if self._writer is not None:
            for name, value in finite.items():
                self._writer.add_scalar(name, value, self.steps)
            if alarms and hasattr(self._writer, "add_text"):
                text = "\n\n".join(map(_in_words, alarms))
                self._writer.add_text("basinscope/alarms", text, self.steps)
            self._writer.flush()


def _in_words(alarm: Alarm) -> str:
    return f"Step {alarm.step}, {alarm.kind}: {alarm.evidence} {alarm.fix}"


def _affordable_examples(footprint: Footprint) -> int:
    """A power of two that falls as the weights or the activations grow: 64 for ResNet-20."""
    affordable = min(1e8 / footprint.trainable, footprint.examples_within(6_000_000))
    return 2 ** min(max(int(math.log2(affordable)), 6), 12)


def _summary_writer(target: Any) -> Any:
    if target is None or hasattr(target, "add_scalar"):
        return target
    if not isinstance(target, str | os.PathLike):
        raise BasinscopeError(f"tensorboard is {target!r}; give a folder or a SummaryWriter.")
    try:
        from torch.utils.tensorboard import SummaryWriter
    except ImportError as error:
        raise BasinscopeError(
            "Logging to TensorBoard needs its package: pip install tensorboard."
        ) from error
    return SummaryWriter(os.fspath(target))
