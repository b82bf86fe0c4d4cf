"""The best merge of some checkpoints: searched on some examples, and tested on others."""

import json
import warnings
from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np
import xarray as xr

from basinscope.basins.merging.checkpoints import Checkpoints
from basinscope.basins.merging.families import FAMILIES, Family
from basinscope.basins.merging.final_test import final_test
from basinscope.basins.merging.ingredients import Ingredients
from basinscope.basins.merging.reading import Reader, listed
from basinscope.basins.merging.recipes import apply_recipe
from basinscope.basins.merging.search import ScoredMerge, Search
from basinscope.basins.merging.tasks import (
    PARTS,
    MergeTask,
    Metric,
    metric_named,
    seconds_per_example,
    task_of,
)
from basinscope.basins.symmetry.alignment import ExplainedStateDict
from basinscope.errors import BasinscopeError, BasinscopeWarning
from basinscope.formats.atomic import PathLike
from basinscope.formats.recipes import Input
from basinscope.jobs.job import run_tasks
from basinscope.jobs.runner import Runner
from basinscope.jobs.stages import Allowance, LeftOut, Stage
from basinscope.objective.landscape import Landscape
from basinscope.objective.named_tasks import Tasks, landscapes_of
from basinscope.objective.provenance import labelled
from basinscope.runtime.checks import positive_number
from basinscope.runtime.progress import track
from basinscope.runtime.timing import Budget
from basinscope.weights.points import Weights

# The shares of the budget for scoring candidates, for their statistics, and for the final test.
_CHOOSING, _STATISTICS, _TESTING = 0.35, 0.2, 0.1
_REFINING = 0.25  # The share for refining alignments that leave a barrier.
_FORGIVEN = RuntimeError, BasinscopeError  # Such as no memory for a gradient.


def best_merge(
    objective: Tasks,
    *checkpoints: Weights,
    base: Weights = None,
    budget: float = 300,
    metric: str = "loss",
    maximize: bool | None = None,
    out: PathLike | None = None,
    overwrite: bool = False,
) -> ExplainedStateDict:
    """Search for the best merge of some checkpoints, and test it against the best of them.

    The candidates are each checkpoint, uniform and greedy model soups, the means of the last
    checkpoints, and coefficients learned for each checkpoint and for each layer. With `base` they
    include RegMean, and task arithmetic, WUDI, TIES and DARE with their scales searched. Without
    it, checkpoints behind a barrier are aligned first. Batch-norm statistics are estimated again,
    and LoRA adapters are merged as their products, into the weights that they adapt.

    Candidates are fitted on some examples and chosen on others. On a third part, the best merge is
    compared with the best single checkpoint, and that checkpoint is returned if it is not beaten.

    Parameters
    ----------
    objective
        The model, its loss and its data, or a dict of them by task, whose mean score counts. In
        that mean, each task's loss is weighted by the inverse of its best constant's loss, or of
        twice its best checkpoint's if that is larger. The data should be examples that the
        checkpoints were not trained on. If there is held-out data, `data` is for fitting, and the
        held-out data is halved to choose and to report.
    *checkpoints
        Two or more paths, state dicts or modules, or one folder of them. Those of a run go in its
        order. None stands for the model's own weights. One is enough with `base`: given an old and
        a new task, the search then undoes catastrophic forgetting.
    base
        The weights from which all the checkpoints were fine-tuned.
    budget
        Seconds to spend at most. Every checkpoint and the uniform soup are scored in any case.
    metric
        What to choose by: "loss", "accuracy", or one of the objective's `metrics`.
    maximize
        Whether more of the metric is better. It is needed for your own metrics only.
    out
        A netCDF file for the `result`. Work is stored as it finishes, and the same call resumes.
    overwrite
        Whether to start afresh, and replace whatever `out` holds.

    Returns
    -------
    dict
        The state dict, in the precision of the checkpoints. Its attribute `result` is a dataset
        with the `score` of every candidate, the name of the one `chosen`, the `gain` over the best
        checkpoint with its 95% interval, and the recipe for `apply_recipe`.

    Examples
    --------
    >>> best = bs.best_merge(objective, initial, first, second)
    >>> model.load_state_dict(best)
    <All keys matched successfully>
    >>> best.result.checkpoint.size
    3
    """
    landscapes = landscapes_of(objective)
    first = next(iter(landscapes.values()))
    seconds = positive_number("budget", budget)
    time = Budget(seconds, first.device, spent=first.seconds_spent + _TESTING * seconds)
    chosen_by, given = metric_named(metric, maximize), listed(checkpoints, but=base)
    count = len(given)
    if base is not None:
        given.append(base)
    if len(given) < 2:
        raise BasinscopeError(
            f"best_merge needs two or more checkpoints and got {count}. Pass them one by one or "
            "as one folder, or pass one fine-tune with its base= (--base on the command line)."
        )
    reader = Reader(first.model, first)
    with Ingredients(reader.names, reader.parameters, reader.input_axes) as ingredients:
        read = Checkpoints(given, count, reader, ingredients, first)
        for name, landscape in landscapes.items():
            landscapes[name] = read.between(landscape)
        read.require_two(read.usable)
        for landscape in landscapes.values():  # What would fail in the job would leave it behind.
            few = task_of(landscape, [0, 0, 0]).choose
            chosen_by.of([few.measure_data(ingredients.point(read.usable[0]))])
        options = {"metric": metric, "maximize": chosen_by.maximize, "budget": budget}
        options["base"] = base is not None
        state: dict[str, Any] | None = None

        def work(tasks: list[Landscape]) -> xr.Dataset:
            nonlocal state
            search, left_out = _searched(read, tasks, chosen_by, time)
            winner, tested = final_test(search, reader)
            point, replay = read.with_recipe(search, winner)
            state = reader.state_dict(point, reader.dtypes)
            found = xr.merge(
                [
                    _scores(search, list(landscapes), left_out),
                    tested,
                    _coefficients(search, winner, read.inputs),
                    replay,
                ]
            )
            found = labelled(found, "best_merge", tasks[0], options=options)
            found.attrs["weights"] = json.dumps(
                {each.name: each.fingerprint for each in read.inputs}
            )
            return found

        identity = options | {"the tasks": list(landscapes), "the finite checkpoints": read.usable}
        result = run_tasks(
            list(landscapes.values()),
            "best_merge",
            read,
            identity,
            work,
            out=out,
            overwrite=overwrite,
        )
    # A search that was complete already is replayed.
    return ExplainedStateDict(state or apply_recipe(result, first.model, *given), lambda: result)


def _searched(
    read: Checkpoints, landscapes: list[Landscape], metric: Metric, budget: Budget
) -> tuple[Search, list[LeftOut]]:
    """Score each checkpoint, and then each family of merges within its share of the time."""
    first, ingredients = landscapes[0], read.ingredients
    search = Search(ingredients, _tasks(read, landscapes, budget.seconds), metric)
    search.base = read.base
    fresh = first.has_batchnorm and first.batchnorm != "keep"
    for index in track(read.usable, "Scoring the checkpoints"):
        first.check(ingredients.point(index))
        search.add_single(index, read.inputs[index].name, fresh=fresh)
    if broken := read.require_two(search.singles):
        message = f"Left out {broken}: the weights or the score are not finite."
        warnings.warn(message, BasinscopeWarning, stacklevel=2)
    if len(landscapes) > 1:
        search.weigh_tasks()
    with Runner(first, budget) as runner:
        if search.base is None:
            align = partial(search.align, refining=_REFINING * budget.left)
            runner.add(Stage("alignment", align, share=12, forgives=_FORGIVEN))
        runner.add(*(_stage(family, search) for family in FAMILIES))
        runner.run()
    return search, runner.left_out


def _stage(family: Family, search: Search) -> Stage:
    title = family.title or family.name

    def run(allowed: Allowance) -> None:
        with search.turn_of(family.name, title):
            family.candidates(search, allowed)

    return Stage(
        title,
        run,
        share=family.share,
        optional=family.optional,
        when=lambda: family.applies(search),
        forgives=_FORGIVEN if family.optional else (),
    )


def _tasks(read: Checkpoints, landscapes: Sequence[Landscape], budget: float) -> list[MergeTask]:
    """With as many examples as the budget can score the expected candidates on."""
    has_task_vectors = read.base is not None and len(read.usable) > 2
    candidates = 3 * len(read.inputs) + (50 if has_task_vectors else 10)
    tasks, point = [], read.ingredients.point(read.usable[0])
    for number, landscape in enumerate(landscapes):
        timing = partial(seconds_per_example, landscape, point)
        seconds = landscape.job.remember(f"seconds per example {number}", timing)
        fit = _STATISTICS / candidates if landscape.has_batchnorm else 0.1
        shares = (fit, _CHOOSING / candidates, _TESTING / 6)
        tasks.append(task_of(landscape, [budget / len(landscapes) / seconds * s for s in shares]))
    return tasks


def _scores(search: Search, names: list[str], left_out: list[LeftOut]) -> xr.Dataset:
    scores = np.array([each.scores for each in search.candidates])
    examples = [[getattr(task, part).examples for part in PARTS] for task in search.tasks]
    return xr.Dataset(
        {
            "task_score": (("candidate", "task"), scores),
            "score": ("candidate", (search.score_weights * scores).mean(1)),
            "method": ("candidate", [each.method for each in search.candidates]),
            "examples": (("task", "part"), examples),
            "left_out": "; ".join(map(str, left_out)),
            "reason": ("untried", np.array([each.reason for each in left_out], str)),
        },
        {
            "candidate": [each.name for each in search.candidates],
            "task": names,
            "part": [*PARTS],
            "untried": np.array([each.name for each in left_out], str),
        },
    )


def _coefficients(search: Search, winner: ScoredMerge, inputs: list[Input]) -> xr.Dataset:
    """Those of the layers in which the checkpoints' parameters differ."""
    ingredients = search.ingredients
    moving = ingredients.parameters.intersection(ingredients.moving)
    layers = sorted({ingredients.layer_of[name] for name in moving})
    keys = sorted(winner.mixture, key=lambda key: key if isinstance(key, int) else len(inputs))
    return xr.Dataset(
        {"coefficient": (("ingredient", "layer"), [winner.mixture[key][layers] for key in keys])},
        {
            "ingredient": [inputs[key].name if isinstance(key, int) else str(key) for key in keys],
            "layer": np.array([ingredients.layers[layer] for layer in layers], str),
        },
    )
