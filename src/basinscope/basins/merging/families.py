"""The families of merges that `best_merge` tries. A new one is one more record in `FAMILIES`."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from zlib import crc32

from basinscope.basins.merging import task_vectors
from basinscope.basins.merging.averaging import repaired_mean
from basinscope.basins.merging.ingredients import Ingredients
from basinscope.basins.merging.regmean import regmean
from basinscope.basins.merging.search import SINGLE, Search, best_of
from basinscope.basins.merging.task_vectors import Formula, MergekitForm
from basinscope.formats.recipes import Derived
from basinscope.jobs.stages import Allowance
from basinscope.weights.points import Point

_MOST_REPAIRED = 4  # Repair holds its parents in memory.
_WORTSMAN = "Wortsman et al. (2022), arXiv:2203.05482"


@dataclass(frozen=True, kw_only=True)
class Family:
    """One way to merge: when it applies, the candidates that it scores, and how they replay."""

    name: str  # The `method` of its candidates.
    words: str
    reference: str = ""
    title: str = ""  # In a sentence, if the name would not do.
    share: float  # Of the time, against the others' shares.
    optional: bool = True
    applies: Callable[[Search], object] = lambda _: True
    candidates: Callable[[Search, Allowance], object]
    # The rest is for a family whose merge is no weighted sum of the checkpoints.
    derives: str = ""  # The `method` of that ingredient in recipes.
    formula: Formula | None = None  # Without one, a recipe stores the tensors.
    mergekit: MergekitForm | None = None


def family_of(derived: Derived) -> Family:
    for family in FAMILIES:
        if family.derives == derived.method:
            return family
    raise ValueError(f"{derived.method} is no known merge")


def without_data(ingredients: Ingredients, derived: Derived) -> Point:
    """Its family's formula at a scale of 1, or else the mean that data has amended."""
    point = ingredients.at(ingredients.soup(derived.members))
    if (formula := family_of(derived).formula) and derived.base is not None:
        for name in filter(ingredients.parameters.__contains__, ingredients.moving):
            base = ingredients.tensor(derived.base, name)
            vectors = (ingredients.tensor(member, name) - base for member in derived.members)
            point[name] = base + formula(vectors, derived, name, ingredients.input_axes.get(name))
    return point


def _uniform_soup(search: Search, _: Allowance) -> None:
    members = search.singles if search.is_one_fine_tune else search.checkpoints
    search.score("uniform soup", search.ingredients.soup(members))


def _repaired_soup(search: Search, _: Allowance) -> None:
    members = search.ranked()[:_MOST_REPAIRED]

    def repaired() -> Point | None:
        parents = [search.ingredients.point(index) for index in members]
        point, rescaled = repaired_mean(search.tasks[0].fit, parents)
        return point if rescaled else None

    if search.fit(derived := Derived(method="REPAIR", members=tuple(members)), repaired):
        mixture = search.ingredients.mixture({derived: 1})
        search.score(f"repaired soup of the best {len(members)}", mixture)


def _greedy_soup(search: Search, allowed: Allowance) -> None:
    first, *others = search.ranked()
    search.soup, best = [first], search.singles[first]
    for index in allowed.while_time_lasts(others):
        members = [*search.soup, index]
        name = f"greedy soup of {len(members)}, with {search.singles[index].name}"
        if (trial := search.score(name, search.ingredients.soup(members))).rank < best.rank:
            search.soup, best = members, trial


def _last_of_the_run(search: Search, allowed: Allowance) -> None:
    run = search.checkpoints
    counts = sorted({round(2 * 1.4**power) for power in range(30)} & set(range(len(run))))
    for count in allowed.while_time_lasts(counts):
        search.score(f"mean of the last {count}", search.ingredients.soup(run[-count:]))


def _task_arithmetic(search: Search, allowed: Allowance) -> None:
    groups = dict.fromkeys(map(tuple, (search.members(), search.checkpoints)))
    for members in allowed.while_time_lasts(groups):
        name, span = f"task arithmetic of {len(members)}", (0.5 / max(len(members), 2), 1)
        search.score_scales(allowed, name, vectors=members, members=members, span=span)


def _by_formula(
    search: Search, allowed: Allowance, densities: Sequence[float] = (1,), most: float | None = None
) -> None:
    """At scales from a half to `most`, or else to the number of members."""
    members, seed = tuple(search.members()), search.tasks[0].fit.seed
    for density in allowed.while_time_lasts(densities):
        derived = Derived(
            method=search.method, members=members, base=search.base, density=density, seed=seed
        )
        search.ingredients.add(derived, without_data(search.ingredients, derived))
        span = (0.5, most or len(members))
        search.score_scales(allowed, str(derived), vectors=[derived], members=members, span=span)


def _regmean(search: Search, _: Allowance) -> None:
    ingredients = search.ingredients
    members = list(search.singles) if search.is_one_fine_tune else search.members()
    pairs = [(search.tasks[0], index) for index in members]
    if len(search.tasks) > 1:
        pairs = list(zip(search.tasks, search.specialists(), strict=True))
    derived = Derived(method="RegMean", members=tuple(members))
    parents = ((task.unlabelled, ingredients.point(index)) for task, index in pairs)
    search.fit(
        derived,
        lambda: regmean(parents, without_data(ingredients, derived), set(ingredients.moving)),
    )
    search.score("RegMean", search.with_owners(ingredients.mixture({derived: 1}), members))


def _toward_regmean(search: Search, allowed: Allowance) -> None:
    """RegMean weighs its parents by the size of their inputs, and not by what each has to lose."""
    for fitted in [each for each in search.candidates if each.method == "RegMean"]:
        vectors, name = list(fitted.mixture), "base to RegMean"
        search.score_scales(allowed, name, vectors=vectors, members=[], span=(0.45, 1.1))


def _other_statistics(search: Search, _: Allowance) -> None:
    """Fresh ones alone may be the whole gain, and those of few examples may do harm."""
    single = best_of(list(search.singles.values()))
    merged = best_of([each for each in search.candidates if each.method != SINGLE])
    if not single.fresh:
        search.score(f"{single.name}, with fresh statistics", single.mixture)
        name = f"{merged.name}, with averaged statistics"
        search.score(
            name, merged.mixture, method=merged.method, fresh=False, offsets=merged.offsets
        )


def _has_base(search: Search) -> bool:
    return search.base is not None


def _has_task_vectors(search: Search) -> bool:
    """Several, which may interfere."""
    return _has_base(search) and not search.is_one_fine_tune


def _can_learn(search: Search) -> bool:
    return bool(search.ingredients.parameters.intersection(search.ingredients.moving))


# In the order in which they are tried.
FAMILIES = [
    Family(
        name="uniform soup",
        words="the mean of all the checkpoints",
        reference=_WORTSMAN,
        title="the uniform soup",
        share=0.1,
        optional=False,
        candidates=_uniform_soup,
    ),
    Family(
        name="repaired soup",
        words="after alignment, the mean of the best four with repaired activations",
        reference="Jordan et al. (2023), arXiv:2211.08403",
        title="the repaired soup",
        share=0.5,
        applies=lambda search: search.aligned,
        candidates=_repaired_soup,
        derives="REPAIR",
    ),
    Family(
        name="greedy soup",
        words="from the best checkpoint down, each is kept if it improves the mean",
        reference=_WORTSMAN,
        title="the greedy soup",
        share=4,
        applies=lambda search: not search.is_one_fine_tune,
        candidates=_greedy_soup,
    ),
    Family(
        name="last of the run",
        words="the mean of the last few, in the order given",
        reference="Izmailov et al. (2018), arXiv:1803.05407",
        title="the last checkpoints",
        share=1,
        applies=lambda search: len(search.tasks) == 1,
        candidates=_last_of_the_run,
    ),
    Family(
        name="RegMean",
        words="each linear or convolutional layer is the least-squares fit to its parents' layers",
        reference="Jin et al. (2023), arXiv:2212.09849",
        share=1,
        applies=lambda search: _has_base(search) or len(search.tasks) > 1,
        candidates=_regmean,
        derives="RegMean",
    ),
    Family(
        name="base to RegMean",
        words="for one fine-tune, the line from the base to RegMean's merge",
        title="the line to RegMean",
        share=3,
        applies=lambda search: search.is_one_fine_tune,
        candidates=_toward_regmean,
    ),
    Family(
        name="task arithmetic",
        words="the base plus a multiple of the sum of the task vectors",
        reference="Ilharco et al. (2023), arXiv:2212.04089",
        share=2,
        applies=_has_base,
        candidates=_task_arithmetic,
    ),
    Family(
        name="WUDI",
        words="in each linear layer, the change that interferes least with each task vector",
        reference="Cheng et al. (2025), arXiv:2503.08099",
        share=1,
        applies=_has_task_vectors,
        candidates=partial(_by_formula, most=2),
        derives="WUDI",
        formula=lambda vectors, _derived, _name, axis: task_vectors.wudi(vectors, axis),
    ),
    Family(
        name="TIES",
        words="of each task vector's largest 20% or 50%, the entries that agree in sign, averaged",
        reference="Yadav et al. (2023), arXiv:2306.01708",
        share=2,
        applies=_has_task_vectors,
        candidates=partial(_by_formula, densities=(0.2, 0.5), most=2),
        derives="TIES",
        formula=lambda vectors, derived, *_: task_vectors.ties(vectors, derived.density),
        mergekit=task_vectors.ties_for_mergekit,
    ),
    Family(
        name="DARE",
        words="half of each task vector is dropped at random, and the rest is doubled",
        reference="Yu et al. (2024), arXiv:2311.03099",
        share=1,
        applies=_has_task_vectors,
        candidates=partial(_by_formula, densities=(0.5,)),
        derives="DARE",
        # It has no form for mergekit, which would drop other entries.
        formula=lambda vectors, derived, name, _: task_vectors.dare(
            vectors, derived.density, [derived.seed, crc32(name.encode())]
        ),
    ),
    Family(
        name="learned by checkpoint",
        words="from the best so far, gradient descent on a coefficient for each checkpoint",
        reference=_WORTSMAN,
        title="learning by checkpoint",
        share=2,
        applies=_can_learn,
        candidates=partial(Search.learn, by="checkpoint"),
    ),
    Family(
        name="learned by layer",
        words="the same for each checkpoint and layer",
        reference="Yang et al. (2024), arXiv:2310.02575",
        title="learning by layer",
        share=6,
        applies=_can_learn,
        candidates=partial(Search.learn, by="layer"),
    ),
    Family(
        name="fresh statistics",
        words="the best checkpoint with its batch-norm statistics estimated again",
        title="other batch-norm statistics",
        share=0.5,
        applies=lambda search: search.tasks[0].fit.has_batchnorm,
        candidates=_other_statistics,
    ),
]
