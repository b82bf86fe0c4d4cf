"""Claim 1: the condition number at the start, against depth."""

import xarray as xr

from basinscope.models.shortcut_net import ShortcutNet
from basinscope.models.shortcut_theorem import ZeroExpansion
from basinscope.reporting.style import MUTED, legend, new_figure
from basinscope.studies.claims import Claim, above, ratio_over_seeds, within
from basinscope.studies.definition import Experiment, Outcome
from basinscope.studies.runs import Store
from basinscope.studies.shortcuts import drawing
from basinscope.studies.shortcuts.data import WIDTH
from basinscope.studies.shortcuts.networks import PLAIN, family
from basinscope.studies.shortcuts.settings import Settings
from basinscope.studies.shortcuts.spectra import Start, capped_condition
from basinscope.studies.shortcuts.sweeps import joined

FAMILIES = ("2-shortcut", *PLAIN)


def starts(settings: Settings, name: str) -> list[Start]:
    """One family's spectra, for each depth and seed."""
    return [
        Start(settings.setup, family(name, depth, settings.scale), seed)
        for depth in settings.depths
        for seed in range(settings.setup.seeds)
    ]


def at_start(store: Store, spectra: list[Start]) -> xr.Dataset:
    """The spectra's summaries on (depth, seed)."""
    by_depth: dict[int, dict] = {}
    for run in spectra:
        by_depth.setdefault(run.net.depth, {})[run.seed] = store.result(run).drop_vars("eigenvalue")
    return joined("depth", {depth: joined("seed", seeds) for depth, seeds in by_depth.items()})


def runs(settings: Settings) -> list[Start]:
    return [run for name in FAMILIES for run in starts(settings, name)]


def judge(condition: xr.DataArray) -> Claim:
    growth = condition.isel(depth=-1) / condition.isel(depth=0)
    shortcut, orthogonal, xavier = (growth.sel(family=name) for name in FAMILIES)
    span = f"from {int(condition.depth[0])} to {int(condition.depth[-1])} layers"
    return Claim(
        "1",
        "The initial condition number is constant in depth with 2-shortcuts; it grows with"
        " orthogonal weights, and faster with Xavier's.",
        [
            within(f"Growth factor {span}, 2-shortcuts", ratio_over_seeds(shortcut), 0.8, 1.25),
            above("Growth factor, orthogonal", ratio_over_seeds(orthogonal), 2),
            above("Xavier's growth over orthogonal's", ratio_over_seeds(xavier / orthogonal), 1),
        ],
    )


def conclude(settings: Settings, store: Store) -> Outcome:
    result = joined("family", {name: at_start(store, starts(settings, name)) for name in FAMILIES})
    problem = settings.setup.problem()
    expansion = ZeroExpansion(ShortcutNet(WIDTH, 1, 2), problem.inputs, problem.targets)
    predicted = capped_condition(expansion.eigenvalues().numpy())

    figure, axes = new_figure()
    drawing.family_curves(axes, result.condition)
    axes.axhline(predicted, color=MUTED, linestyle="--", linewidth=1, label="Theorem 1")
    axes.set(yscale="log", ylabel="condition number at the start")
    drawing.depth_axis(axes, result.depth)
    legend(axes, ncols=2)
    reading = "A flat curve means that depth does no harm; a value of 10¹² means at least that."
    return Outcome(
        [judge(result.condition)],
        [drawing.finished("condition", "Condition number at the start", figure, reading)],
        {"condition": result},
        drawing.tables(result, "condition", "largest") | {"theorem": predicted},
    )


EXPERIMENT = Experiment("conditioning", runs, conclude)
