"""What is left of a study, and what it will cost."""

from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass
from importlib import import_module
from os import PathLike
from pathlib import Path
from typing import Any

from basinscope.errors import BasinscopeError
from basinscope.studies.definition import Experiment, Study
from basinscope.studies.rates import RateSearch
from basinscope.studies.records import Record
from basinscope.studies.runs import Run, Store, in_order
from basinscope.studies.settings import override, read_overrides, suggestion

__all__ = ["plan_study"]

STUDIES = ("optimizers", "shortcuts", "replications")

Config = str | PathLike[str] | Mapping[str, Any] | None


@dataclass(frozen=True)
class Step:
    """An experiment, and those of its runs that neither the store nor an earlier step supplies.

    It is `recorded` when its runs are absent, and its record is used in their place.
    """

    experiment: Experiment
    record: Record
    to_do: Sequence[Run]
    recorded: bool

    @property
    def seconds(self) -> float:
        """The estimated time left, on one CPU core."""
        return sum(run.seconds() for run in self.to_do)


@dataclass(frozen=True)
class Plan:
    """A study with its settings fixed, and the work that remains. Printing it gives a table."""

    study: Study
    scale: str
    settings: Any
    out: Path
    store: Store
    steps: Sequence[Step]

    @property
    def seconds(self) -> float:
        """The estimated time left, on one CPU core."""
        return sum(step.seconds for step in self.steps)

    def summary(self) -> dict[str, Any]:
        """The plan as plain values."""
        return {
            "study": self.study.name,
            "scale": self.scale,
            "seconds": self.seconds,
            "experiments": [
                {
                    "name": step.experiment.name,
                    "runs": len(step.record.runs),
                    "to_do": len(step.to_do),
                    "seconds": step.seconds,
                }
                for step in self.steps
            ],
            "settings": asdict(self.settings),
        }

    def __str__(self) -> str:
        width = max(len(step.experiment.name) for step in self.steps)
        rows = [
            f"  {step.experiment.name:<{width}}  {len(step.to_do):>4} of"
            f" {len(step.record.runs):>4} runs to do  {duration(step.seconds):>8}"
            for step in self.steps
        ]
        left = any(step.to_do for step in self.steps)
        total = f"About {duration(self.seconds)} on one CPU core." if left else "Nothing to run."
        return "\n".join([f"{self.study.name}, {self.scale} scale, in {self.out}", *rows, total])


def plan_study(
    study: str | Study,
    *,
    scale: str,
    out: str | PathLike[str],
    config: Config = None,
    experiments: Sequence[str] = (),
) -> Plan:
    """Check a study's settings and list the work that remains, without writing anything.

    Parameters
    ----------
    study
        "optimizers", "shortcuts", "replications", or a `Study` of your own.
    scale
        One of its scales. Those that ship have "smoke", "cpu" and "paper", and some have "long".
    out
        The folder of the runs, the summaries and the report.
    config
        A TOML file or a nested mapping that overrides settings.
    experiments
        The names of some experiments. By default all, but those of which `out` holds the summary
        without the runs.

    Returns
    -------
    Plan
        Printed, a table of the runs to do. `seconds` estimates their time on one CPU core, and
        `settings` has the overrides applied.

    Examples
    --------
    >>> from basinscope.studies.planning import plan_study
    >>> plan = plan_study("shortcuts", scale="smoke", out="study", experiments=["norms"])
    >>> len(plan.steps[0].to_do)
    4
    """
    study = find_study(study) if isinstance(study, str) else study
    if scale not in study.scales:
        raise BasinscopeError(f"There is no scale {scale!r}. {suggestion(scale, study.scales)}")
    settings = _configured(study.scales[scale], config)
    out = Path(out).expanduser()
    store = Store(out / "runs")
    steps: list[Step] = []
    for experiment in _chosen(study, experiments):
        record = record_of(experiment, settings, out)
        absent = absent_runs(experiment, settings, store)
        recorded = bool(absent) and not experiments and record.summary() is not None
        planned = {run.key for step in steps for run in step.to_do}
        to_do = [] if recorded else [run for run in absent if run.key not in planned]
        steps.append(Step(experiment, record, to_do, recorded))
    return Plan(study, scale, settings, out, store, steps)


def record_of(experiment: Experiment, settings: Any, out: Path) -> Record:
    """Where an experiment's summary and plots lie, and the runs that they must be of."""
    return Record(out / "experiments" / experiment.name, in_order(experiment.runs(settings)))


def absent_runs(experiment: Experiment, settings: Any, store: Store) -> list[Run]:
    """What is still to compute. A stored search for a rate stands in for the runs that it tried."""
    needed = in_order(
        experiment.runs(settings), skip=lambda run: isinstance(run, RateSearch) and store.has(run)
    )
    return [run for run in needed if not store.has(run)]


def find_study(name: str) -> Study:
    """A study that ships with basinscope."""
    if name not in STUDIES:
        raise BasinscopeError(f"There is no study {name!r}. {suggestion(name, STUDIES)}")
    return import_module(f"basinscope.studies.{name}.study").STUDY


def duration(seconds: float) -> str:
    """A time in the unit that suits it."""
    for unit, length in (("days", 86400), ("h", 3600), ("min", 60)):
        if seconds >= 2 * length:
            return f"{seconds / length:.1f} {unit}"
    return f"{seconds:.0f} s"


def _configured(settings: Any, config: Config) -> Any:
    if config is None or isinstance(config, Mapping):
        return override(settings, config or {})
    overrides = read_overrides(Path(config))
    try:
        return override(settings, overrides)
    except BasinscopeError as error:
        raise BasinscopeError(f"{config}: {error}") from None


def _chosen(study: Study, names: Sequence[str]) -> list[Experiment]:
    known = {experiment.name: experiment for experiment in study.experiments}
    names = [names] if isinstance(names, str) else names
    for name in names:
        if name not in known:
            raise BasinscopeError(
                f"The study {study.name} has no experiment {name!r}. {suggestion(name, known)}"
            )
    return [known[name] for name in dict.fromkeys(names or known)]
