"""Everything that a TOML file can override. The thresholds of the verdicts are in `Rules`."""

from dataclasses import dataclass, field
from typing import Annotated, Literal

from basinscope.errors import BasinscopeError
from basinscope.studies.optimizers.regime_problems import Problem
from basinscope.studies.optimizers.tasks import Base, Workload
from basinscope.studies.settings import Bound, Count, Positive

Fraction = Annotated[float, Bound("between 0 and 1", lambda value: 0 < value < 1)]
Points = Annotated[int, Bound("at least 3", lambda value: value >= 3)]
Rates = dict[str, tuple[Positive, ...]]
Bases = tuple[Base, ...]
_SEVERAL = Bound("at least two", lambda names: len(set(names)) > 1)
_DISTINCT = Bound("different names, each once", lambda names: len(set(names)) == len(names))


@dataclass(frozen=True)
class Convergence:
    """A run has converged if it has both fitted its data and stopped improving.

    Fitted: the final training loss is at most `fitted` times the initial one. Stopped: over the
    last `window` of the run before the cool-down, the lowest epoch loss so far falls by no more
    than the larger of `absolute` and `relative` times itself; or the final loss is below
    `absolute`, and so cannot. The cool-down is left out because a vanishing rate stops any run.
    """

    fitted: Positive = 0.1
    window: Fraction = 0.15
    absolute: Positive = 0.02
    relative: Positive = 0.05


@dataclass(frozen=True)
class Family:
    """One task, the optimizers compared on it, and the rates that each may choose from."""

    task: Workload
    optimizers: Annotated[Bases, _DISTINCT, _SEVERAL]
    rates: Rates
    convergence: Convergence = Convergence()
    stored: tuple[Fraction, ...] = ()
    """The shares of training at which a checkpoint is kept, to switch optimizers from."""
    tuning_epochs: Count | None = None
    """The length of the runs that choose the rates, if it is not the task's own."""


@dataclass(frozen=True)
class Measuring:
    """How finely the surface is measured. Counts of examples are upper bounds."""

    line_points: Points = 13
    profile_points: Points = 41
    picture_points: Points = 15
    examples: Count = 2048
    curvature_examples: Count = 2048
    curvature_tolerance: Positive = 0.02
    products: Count = 120


@dataclass(frozen=True)
class Rules:
    """The thresholds of the verdicts. docs/study-optimizers.md gives each rule in words."""

    barrier_absolute: Positive = 0.02
    barrier_relative: Positive = 0.05
    functional_distance: Positive = 0.08
    disagreement_to_error: Positive = 0.36
    accuracy_alike: Positive = 0.03
    trained_loss: Positive = 0.75
    plateau_accuracy: Positive = 0.2
    no_gain: Positive = 0.95
    probe_angle: Positive = 30.0
    generalisation_gap: Positive = 0.02
    advice_loss: Positive = 1.1
    advice_compute: Positive = 0.5
    negative_curvature: Positive = 0.01
    order_share: Positive = 0.5


@dataclass(frozen=True)
class Probes:
    """Question a. `task` is run at each of `batch_sizes`, for that many `epochs` of the base."""

    task: Workload
    batch_sizes: tuple[Count, ...]
    epochs: tuple[Count, ...]
    rates: Rates
    bases: Bases = ("sgd", "momentum", "adam")
    tolerance: Positive = 0.3

    def __post_init__(self) -> None:
        if len(self.epochs) != len(self.batch_sizes) or any(n % 2 for n in self.epochs):
            raise BasinscopeError(
                f"probes.epochs is {list(self.epochs)}; give one even number for each of the "
                f"{len(self.batch_sizes)} batch sizes, since Heun's method runs half as many."
            )
        if "adam" not in self.bases or not set(self.bases) <= set(self.rates):
            raise BasinscopeError(
                f"probes.bases is {list(self.bases)}; it must include adam, "
                f"and may include {', '.join(self.rates)}."
            )


@dataclass(frozen=True)
class Generalisation:
    """Question b. The first optimizer also trains with `large_batch`, and from a bad start."""

    family: Family
    large_batch: Count
    large_batch_epochs: Count
    memorising_epochs: Count
    memorising_rate: Positive = 0.002


@dataclass(frozen=True)
class Advice:
    """Question d. Trials within `budget` advise a rate.

    It is drawn beside `safety` times the stability limit at the initial point, on `examples`.
    """

    task: Workload
    grid: tuple[Positive, ...]
    base: Literal["sgd", "momentum"] = "momentum"
    safety: Positive = 0.5
    examples: Count = 1024
    budget: Positive = 1.0


def _root_two_apart(lowest: float) -> tuple[float, ...]:
    return tuple(float(f"{lowest * 2 ** (power / 2):.4g}") for power in range(9))


@dataclass(frozen=True)
class Regimes:
    """Questions f to i. Every run gets `gradients`, and `near_tuned` is a ratio of final losses."""

    problems: Annotated[
        tuple[Problem, ...], Bound("with full batch", lambda names: "full batch" in names)
    ] = ("full batch", "stiff", "physics")
    bases: tuple[Literal["sgd", "momentum", "adam"], ...] = ("sgd", "momentum", "adam")
    tableaus: tuple[Literal["heun", "rk4"], ...] = ("heun", "rk4")
    rates: Rates = field(
        default_factory=lambda: {
            "sgd": _root_two_apart(0.1),
            "momentum": _root_two_apart(0.1),
            "adam": _root_two_apart(0.004),
        }
    )
    gradients: Annotated[int, Bound("at least 4", lambda value: value >= 4)] = 1000
    seeds: Count = 5
    tolerance: Positive = 0.3
    near_tuned: Positive = 2.0


@dataclass(frozen=True)
class Settings:
    """The study at one scale. Claims 5 to 8 and question e use the family `nin`."""

    nin: Family
    vgg: Family
    lstm: Family
    regression: Family
    transformer: Family
    probes: Probes
    generalisation: Generalisation
    advice: Advice
    seeds: Count = 3
    contrasted: Annotated[Bases, _SEVERAL] = ("sgd", "adam")
    """The optimizers of claim 6, and of the control that changes only the batch order."""
    batchnorm_epochs: Count | None = None
    """The length of the runs of claims 6 and 7, if it is not `nin`'s."""
    epochs_without_batchnorm: Count | None = None
    """For claim 6, if the net needs longer than that to train without batch norm."""
    rates_without_batchnorm: Positive = 1.0
    """The factor on `nin`'s rates at which the search for the net without batch norm starts."""
    tableaus: tuple[Literal["midpoint", "heun", "ralston"], ...] = ("midpoint", "heun", "ralston")
    bad_starts: tuple[tuple[float, Positive], ...] = ((-10.0, 0.01), (-1.0, 1.0))
    """The mean and standard deviation of the initial weights in claim 7."""
    full_width: Positive = 1.0
    """The width of the NIN that retries claim 7."""
    regimes: Regimes = field(default_factory=Regimes)
    measuring: Measuring = field(default_factory=Measuring)
    rules: Rules = field(default_factory=Rules)

    def __post_init__(self) -> None:
        for name in ("nin", "vgg", "lstm"):
            if not {"sgd", "adam"} <= set(given := getattr(self, name).optimizers):
                raise BasinscopeError(
                    f"{name}.optimizers is {list(given)}; "
                    "it must include sgd and adam, which the claims are about."
                )

    @property
    def seed_range(self) -> range:
        """The seeds that are reported. Seed 0 only chooses learning rates."""
        return range(1, self.seeds + 1)
