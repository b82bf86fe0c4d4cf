"""Question c: do claims 1 and 2 hold for a regression and for a transformer?"""

import xarray as xr

from basinscope.reporting import style
from basinscope.studies.claims import Check, Claim, above, over_seeds
from basinscope.studies.definition import Experiment, Outcome, Plot
from basinscope.studies.optimizers import drawing
from basinscope.studies.optimizers.comparing import Comparison, barrier_check, if_converged
from basinscope.studies.optimizers.grids import table
from basinscope.studies.optimizers.settings import Rules, Settings
from basinscope.studies.runs import Run, Store


def _comparisons(settings: Settings) -> dict[str, Comparison]:
    return {
        "regression": Comparison(settings.regression, settings),
        "transformer": Comparison(settings.transformer, settings),
    }


def runs(settings: Settings) -> list[Run]:
    return [run for c in _comparisons(settings).values() for run in (*c.lines(), *c.distances())]


def _checks(name: str, found: xr.Dataset, rules: Rules) -> list[Check]:
    closest = over_seeds(found.distance.min("pair", skipna=False))
    return [
        barrier_check(f"{name}: lowest barrier", found, rules),
        above(
            f"{name}: functional distance of the closest pair", closest, rules.functional_distance
        ),
    ]


def _plot(pairs: dict[str, xr.Dataset], ends: dict[str, xr.Dataset]) -> Plot:
    figure, axes = style.new_figure(len(pairs), 2, size=(10, 7.5))
    for (training, paths), name in zip(axes, pairs, strict=True):
        drawing.curves(training, ends[name].loss, "epoch", "optimizer")
        training.set(xlabel="epoch", ylabel=f"{name}: training loss")
        drawing.log_axis(training, "y")
        drawing.curves(paths, pairs[name].loss, "alpha", "pair")
        paths.set(
            xlabel="α, from the first optimizer's end to the second's", ylabel="training loss"
        )
        style.legend(training)
        style.legend(paths)
    reading = "Training, and the loss between each pair of ends; bands span the seeds."
    return Plot("other-tasks", "A regression and a transformer", figure, reading)


def conclude(settings: Settings, store: Store) -> Outcome:
    checks, pairs, ends, numbers = [], {}, {}, {}
    for name, comparison in _comparisons(settings).items():
        pairs[name] = comparison.lines().results(store).merge(comparison.distances().results(store))
        ends[name], passed = comparison.each().results(store), comparison.passed(store)
        checks += if_converged(_checks(name.capitalize(), pairs[name], settings.rules), passed)
        scalars = {**pairs[name][["barrier", "distance"]], "converged": 1 * passed}
        scalars |= {**ends[name][["rate", "train_loss", "test_loss"]]}
        numbers[name] = {str(key): table(values, over_seeds) for key, values in scalars.items()}
    statement = "Optimizers reach different minima in a regression and in a transformer too."
    return Outcome([Claim("c", statement, checks)], [_plot(pairs, ends)], pairs, numbers)


EXPERIMENT = Experiment("other-tasks", runs, conclude)
