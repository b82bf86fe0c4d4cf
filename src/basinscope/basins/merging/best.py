"""The best merge of some checkpoints: searched on some examples, and tested on others."""

import json
import time
import warnings
from collections.abc import Mapping, Sequence

import numpy as np
import xarray as xr

from basinscope.basins.merging.adapters import folded
from basinscope.basins.merging.final_test import final_test
from basinscope.basins.merging.ingredients import Ingredients
from basinscope.basins.merging.mergekit import for_mergekit
from basinscope.basins.merging.reading import Reader, listed
from basinscope.basins.merging.recipes import beyond_formula, packed
from basinscope.basins.merging.search import SINGLE, Candidate, Search, expected_candidates
from basinscope.basins.merging.tasks import (
    PARTS,
    Task,
    landscapes_of,
    metric_named,
    seconds_per_example,
    task_of,
)
from basinscope.basins.symmetry.alignment import ExplainedStateDict
from basinscope.batches.fingerprints import fingerprint
from basinscope.errors import BasinscopeError, BasinscopeWarning
from basinscope.formats.recipes import Input, Recipe, Term
from basinscope.objective.landscape import Landscape, ObjectiveLike
from basinscope.objective.provenance import labelled
from basinscope.runtime.checks import positive_number
from basinscope.runtime.progress import track
from basinscope.slices.mixtures import require_mixable
from basinscope.weights.points import Point, Weights, distinct_names, is_finite

# The shares of the budget for scoring candidates, for their statistics, and for the final test.
_CHOOSING, _STATISTICS, _TESTING = 0.35, 0.2, 0.1


def best_merge(
    objective: ObjectiveLike | Mapping[str, ObjectiveLike],
    *checkpoints: Weights,
    base: Weights = None,
    budget: float = 300,
    metric: str = "loss",
    maximize: bool | None = None,
) -> ExplainedStateDict:
    """Search for the best merge of some checkpoints, and test it against the best of them.

    The candidates are each checkpoint, uniform and greedy model soups, the means of the last
    checkpoints, and coefficients learned for each checkpoint and for each layer. With `base` they
    include task arithmetic, TIES and DARE with their scales searched, and RegMean. Without it,
    checkpoints behind a barrier are aligned first. Batch-norm statistics are estimated again, and
    LoRA adapters are merged as their products, into the weights that they adapt.

    Candidates are fitted on some examples and chosen on others. On a third part, the best merge is
    compared with the best single checkpoint, and that checkpoint is returned if it is not beaten.

    Parameters
    ----------
    objective
        The model, its loss and its data, or a dict of them by task, whose mean score counts. In
        that mean, each task's loss is weighted by the inverse of its best constant's loss. The
        data should be examples that the checkpoints were not trained on. If there is held-out
        data, `data` is for fitting, and the held-out data is halved to choose and to report.
    *checkpoints
        Two or more paths, state dicts or modules, or one folder of them. Those of a run go in its
        order. None stands for the model's own weights.
    base
        The weights from which all the checkpoints were fine-tuned.
    budget
        Seconds to spend at most. Every checkpoint and the uniform soup are scored in any case.
    metric
        What to choose by: "loss", "accuracy", or one of the objective's `metrics`.
    maximize
        Whether more of the metric is better. It is needed for your own metrics only.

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
    >>> bool(best.result.gain_low <= best.result.gain <= best.result.gain_high)
    True
    """
    landscapes = landscapes_of(objective)
    first = next(iter(landscapes.values()))
    deadline = time.monotonic() + positive_number("budget", budget) - first.seconds_spent
    chosen_by, given = metric_named(metric, maximize), listed(checkpoints, but=base)
    if len(given) < 2:
        raise BasinscopeError(
            f"best_merge needs two or more checkpoints and got {len(given)}. "
            "Pass them one by one, or pass the folder that holds them."
        )
    count, given = len(given), given + [base] * (base is not None)
    names = distinct_names(given, [*(f"checkpoint {n + 1}" for n in range(count)), "base"])
    reader = Reader(first.model, first.device)
    with Ingredients(reader.names, reader.parameters) as ingredients:
        inputs, usable = _read(reader, ingredients, given, names, count)
        readable = {index: names[index] for index in usable}
        for task, landscape in landscapes.items():
            landscape.unsaved |= reader.unsaved
            landscapes[task] = _between(landscape, ingredients, readable, count)
        first = next(iter(landscapes.values()))
        work = expected_candidates(len(given), base is not None)
        tasks = _tasks(list(landscapes.values()), ingredients.point(usable[0]), work, budget)
        search = Search(ingredients, tasks, chosen_by)
        search.base = count if count in usable else None
        fresh = first.has_batchnorm and first.batchnorm != "keep"
        for index in track(usable, "Scoring the checkpoints"):
            first.check(ingredients.point(index))
            search.add_single(index, inputs[index].name, fresh=fresh)
        _require_two(search, inputs, usable)
        search.run(deadline - _TESTING * budget)
        winner, tested = final_test(search, reader)
        point = search.point(winner.mixture, winner.fresh)
        if winner.method == SINGLE and not winner.fresh:
            reader.dtypes.clear()  # It goes back exactly as it came.
            index = next(i for i, single in search.singles.items() if single is winner)
            point = reader.read(given[index], note=True)
        recipe = _recipe(winner, ingredients, inputs, reader)
        tensors = beyond_formula(
            recipe,
            reader,
            given,
            lambda i: ingredients.point(i) if i in search.aligned else None,
            point,
        )
        result = xr.merge(
            [_scores(search, list(landscapes)), tested, _coefficients(search, winner, inputs)]
        ).assign(for_mergekit(recipe, tensors, ingredients, reader, given))
    result = result.assign(
        aligned=("checkpoint", np.isin(range(len(given)), search.aligned)),
        recipe=recipe.model_dump_json(),
        recipe_tensors=("byte", packed(tensors)),
    ).assign_coords(checkpoint=[each.name for each in inputs])
    options = {"metric": metric, "maximize": chosen_by.maximize, "budget": budget}
    result = labelled(result, "best_merge", first, options=options | {"base": base is not None})
    result.attrs["weights"] = json.dumps({each.name: each.fingerprint for each in inputs})
    return ExplainedStateDict(reader.state_dict(point, reader.dtypes), lambda: result)


def _read(
    reader: Reader, ingredients: Ingredients, given: list[Weights], names: list[str], count: int
) -> tuple[list[Input], list[int]]:
    """Each checkpoint's record, and which are finite. The first `count` set the precision."""
    inputs, usable = [], []
    for index in track(range(len(given)), "Reading"):
        point = reader.read(given[index], note=index < count)
        inputs.append(Input(name=names[index], fingerprint=fingerprint(point.values())))
        if all(is_finite(point[name]) for name in reader.parameters):
            ingredients.add(index, folded(point, reader.model))
            usable.append(index)
    if not usable:
        raise BasinscopeError(
            "Every checkpoint holds NaN or infinity. Use some from before training diverged."
        )
    return inputs, usable


def _between(
    landscape: Landscape, ingredients: Ingredients, names: dict[int, str], base: int
) -> Landscape:
    """As `between`, but a checkpoint at a time. Only the fine-tunes show what was frozen."""
    first, *others = names
    for other in others:
        require_mixable(landscape, {names[i]: ingredients.point(i) for i in (first, other)})
    tuned = [index for index in names if index != base] or [base]
    return landscape.with_frozen_norms(map(ingredients.point, tuned))


def _require_two(search: Search, inputs: list[Input], usable: list[int]) -> None:
    broken = ", ".join(each.name for i, each in enumerate(inputs) if i not in search.singles)
    if len(search.checkpoints) < 2:
        raise BasinscopeError(
            f"The weights or the score of {broken} are not finite, which leaves nothing to merge. "
            "Use checkpoints from before training diverged, and check the data for NaN."
        )
    if broken:
        message = f"Left out {broken}: the weights or the score are not finite."
        warnings.warn(message, BasinscopeWarning, stacklevel=3)


def _tasks(landscapes: Sequence[Landscape], point: Point, work: int, budget: float) -> list[Task]:
    """With as many examples as the budget can score `work` candidates on."""
    tasks = []
    for landscape in landscapes:
        examples = budget / len(landscapes) / seconds_per_example(landscape, point)
        fit = _STATISTICS / work if landscape.has_batchnorm else 0.1
        most = [examples * share for share in (fit, _CHOOSING / work, _TESTING / 6)]
        tasks.append(task_of(landscape, most))
    return tasks


def _recipe(
    winner: Candidate, ingredients: Ingredients, inputs: list[Input], reader: Reader
) -> Recipe:
    return Recipe(
        inputs=inputs,
        layers=ingredients.layers,
        terms=[Term(ingredient=k, coefficients=c.tolist()) for k, c in winner.mixture.items()],
        dtypes={name: str(dtype).removeprefix("torch.") for name, dtype in reader.dtypes.items()},
        as_given=winner.method == SINGLE,
    )


def _scores(search: Search, names: list[str]) -> xr.Dataset:
    scores = np.array([each.scores for each in search.candidates])
    examples = [[getattr(task, part).examples for part in PARTS] for task in search.tasks]
    return xr.Dataset(
        {
            "task_score": (("candidate", "task"), scores),
            "score": ("candidate", (search.score_weights * scores).mean(1)),
            "method": ("candidate", [each.method for each in search.candidates]),
            "examples": (("task", "part"), examples),
            "left_out": "; ".join(search.left_out),
        },
        {"candidate": [each.name for each in search.candidates], "task": names, "part": [*PARTS]},
    )


def _coefficients(search: Search, winner: Candidate, inputs: list[Input]) -> xr.Dataset:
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
