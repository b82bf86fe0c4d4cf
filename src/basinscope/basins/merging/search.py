"""The candidates that `best_merge` tries, each scored on the examples for choosing."""

import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from math import cos, pi

import numpy as np

from basinscope.basins.merging.aligning import aligned_if_needed
from basinscope.basins.merging.averaging import repaired_mean
from basinscope.basins.merging.ingredients import Ingredients, Mixture
from basinscope.basins.merging.learning import CoefficientLearner
from basinscope.basins.merging.regmean import regmean
from basinscope.basins.merging.task_vectors import without_data
from basinscope.basins.merging.tasks import Metric, Task, with_statistics
from basinscope.errors import BasinscopeError, brief
from basinscope.formats.recipes import Derived, Ingredient
from basinscope.objective.measurement import Array
from basinscope.objective.threshold import constant_loss
from basinscope.runtime import progress
from basinscope.weights.points import Point

SINGLE = "single checkpoint"
_MOST_REPAIRED = 4  # Repair holds its parents in memory.
_STEPS, _RATE = {"checkpoint": 60, "layer": 200}, 0.03
# After each unit of work, a stage yields whether it may be cut short there.
Stage = Callable[[], Iterator[bool]]


@dataclass(frozen=True, eq=False)
class Candidate:
    """A mixture, and its score and loss on each task."""

    name: str
    method: str
    mixture: Mixture
    fresh: bool  # Whether its batch-norm statistics are estimated again.
    scores: Array
    losses: Array
    rank: tuple[float, float]  # Lower is better. The loss breaks ties.
    # If it was learned: what its start scores on all the examples, less on the unfitted ones.
    offsets: Array | None = None


def best_of(candidates: Sequence[Candidate]) -> Candidate:
    return min(candidates, key=lambda candidate: candidate.rank)


def expected_candidates(checkpoints: int, has_base: bool) -> int:
    """About how many are scored, for planning."""
    return 3 * checkpoints + 10 + 35 * has_base


class Search:
    """Tries one family of merges after another, each within its share of the time that is left."""

    def __init__(self, ingredients: Ingredients, tasks: Sequence[Task], metric: Metric) -> None:
        self.ingredients, self.tasks, self.metric = ingredients, tasks, metric
        self.candidates: list[Candidate] = []
        self.singles: dict[int, Candidate] = {}
        self.base: int | None = None
        self.aligned: list[int] = []
        self.left_out: list[str] = []
        self.loss_weights = np.ones(len(tasks))  # The factor of each task's loss in their mean.
        self._soup: list[int] = []
        self._deadline = np.inf

    def add_single(self, index: int, name: str, *, fresh: bool) -> None:
        """Score an ingredient by itself. One whose loss is not finite enters no merge."""
        candidate = self._try(name, SINGLE, self.ingredients.soup([index]), fresh=fresh)
        if np.isfinite(candidate.rank).all():
            self.singles[index] = candidate

    @property
    def checkpoints(self) -> list[int]:
        return [index for index in self.singles if index != self.base]

    @property
    def score_weights(self) -> Array:
        """The factor of each task's score. Only a loss is known to have units of its own."""
        return self.loss_weights if self.metric.name == "loss" else np.ones(len(self.tasks))

    def specialists(self) -> list[int]:
        """The best checkpoint on each task."""

        def rank(task: int, index: int) -> tuple[float, float]:
            single = self.singles[index]
            return -self.metric.sign * single.scores[task], single.losses[task]

        return [min(self.checkpoints, key=partial(rank, task)) for task in range(len(self.tasks))]

    def point(self, mixture: Mixture, fresh: bool) -> Point:
        point = self.ingredients.at(mixture)
        return with_statistics(self.tasks, point) if fresh else point

    def run(self, deadline: float) -> None:
        """The uniform soup is tried however late it is."""
        if len(self.tasks) > 1:
            self._weigh_tasks()
        stages = self._stages()
        for number, (name, stage, weight) in enumerate(stages):
            now, weights = time.monotonic(), sum(weight for *_, weight in stages[number:])
            if now >= deadline and name != "the uniform soup":
                self.left_out.append(name)
                continue
            self._deadline = now + (deadline - now) * weight / weights
            try:
                self._run_stage(name, stage)
            except (RuntimeError, BasinscopeError) as error:  # Such as no memory for a gradient.
                if name == "the uniform soup":
                    raise
                self.left_out.append(f"{name} ({brief(error)})")

    def _weigh_tasks(self) -> None:
        """Count each loss against its best constant's, so that no task's units decide."""
        sizes = []
        for number, task in enumerate(self.tasks):
            loss, index = min((each.losses[number], i) for i, each in self.singles.items())
            sizes.append(constant_loss(task.choose, self.ingredients.point(index), abs(loss)) or 1)
        weights = 1 / np.array(sizes)
        self.loss_weights = weights / weights.mean()
        ranked = {c: replace(c, rank=self._rank(c.scores, c.losses)) for c in self.candidates}
        self.candidates = list(ranked.values())
        self.singles = {index: ranked[single] for index, single in self.singles.items()}

    def _rank(self, scores: Array, losses: Array) -> tuple[float, float]:
        score, loss = (self.score_weights * scores).mean(), (self.loss_weights * losses).mean()
        rank = -self.metric.sign * float(score), float(loss)
        return rank if np.isfinite(rank).all() else (np.inf, np.inf)

    def _run_stage(self, name: str, stage: Stage) -> None:
        with progress.task(f"Trying {name}") as advance:
            for may_stop in stage():
                advance()
                if may_stop and time.monotonic() > self._deadline:
                    return self.left_out.append(f"the rest of {name}")

    def _stages(self) -> list[tuple[str, Stage, float]]:
        tuned, several = self.base is not None, len(self.tasks) > 1
        normalised = self.tasks[0].fit.has_batchnorm
        stages: list[tuple[bool, str, Stage, float]] = [
            (not tuned, "alignment", self._align, 12),
            (True, "the uniform soup", self._uniform, 0.1),
            (True, "the greedy soup", self._greedy, 4),
            (not several, "the last checkpoints", self._last, 1),
            (tuned, "task arithmetic", self._arithmetic, 2),
            (tuned or several, "RegMean", self._regmean, 1),
            (tuned, "TIES", partial(self._sparse, "TIES", (0.2, 0.5)), 2),
            (tuned, "DARE", partial(self._sparse, "DARE", (0.5,)), 1),
            (True, "learning by checkpoint", partial(self._learn, "checkpoint"), 2),
            (True, "learning by layer", partial(self._learn, "layer"), 6),
            (normalised, "other batch-norm statistics", self._other_statistics, 0.5),
        ]
        return [(name, stage, weight) for wanted, name, stage, weight in stages if wanted]

    def _scored(self, point: Point, *, unfitted: bool) -> Array:
        """The scores and the losses, with a column for each task."""
        found = [(t.unfitted if unfitted else t.choose).measure(point)[""] for t in self.tasks]
        return np.array([self.metric.of(found), [each.loss for each in found]])

    def _try(
        self,
        name: str,
        method: str,
        mixture: Mixture,
        *,
        fresh: bool = True,
        offsets: Array | None = None,
    ) -> Candidate:
        mixture = {key: shares for key, shares in mixture.items() if shares.any()}
        table = self._scored(self.point(mixture, fresh), unfitted=offsets is not None)
        scores, losses = table if offsets is None else table + offsets
        rank = self._rank(scores, losses)
        found = Candidate(name, method, mixture, fresh, scores, losses, rank, offsets)
        self.candidates.append(found)
        return found

    def _ranked(self) -> list[int]:
        return sorted(self.checkpoints, key=lambda index: self.singles[index].rank)

    def _members(self) -> list[int]:
        """The checkpoints that are worth merging: the specialists, or those of the greedy soup."""
        for members in (set(self.specialists()), self._soup):
            if len(members) > 1:
                return sorted(members)
        return self.checkpoints if len(self.tasks) > 1 else sorted(self._ranked()[:2])

    def _align(self) -> Iterator[bool]:
        """To the best checkpoint, wherever that lowers a barrier between the two."""
        first, *others = self._ranked()
        reference = self.ingredients.point(first)
        for index in others:
            ends = (self.singles[first].rank[1] + self.singles[index].rank[1]) / 2
            other = self.ingredients.point(index)
            point = aligned_if_needed(self.tasks, self.loss_weights, reference, other, ends)
            if point is not None:
                self.ingredients.add(index, point)
                self.aligned.append(index)
            yield index != others[-1]

    def _uniform(self) -> Iterator[bool]:
        self._try("uniform soup", "uniform soup", self.ingredients.soup(self.checkpoints))
        yield False

    def _greedy(self) -> Iterator[bool]:
        """From the best down, keep each checkpoint that helps (Wortsman et al., 2022)."""
        first, *others = self._ranked()
        self._soup, best = [first], self.singles[first]
        if self.aligned:
            self._repaired([first, *others][:_MOST_REPAIRED])
        for index in others:
            members = [*self._soup, index]
            name = f"greedy soup of {len(members)}, with {self.singles[index].name}"
            trial = self._try(name, "greedy soup", self.ingredients.soup(members))
            if trial.rank < best.rank:
                self._soup, best = members, trial
            yield index != others[-1]

    def _repaired(self, members: list[int]) -> None:
        point, rescaled = repaired_mean(self.tasks[0].fit, [*map(self.ingredients.point, members)])
        if rescaled:
            derived = Derived(method="REPAIR", members=tuple(members))
            self.ingredients.add(derived, point)
            name = f"repaired soup of the best {len(members)}"
            self._try(name, "repaired soup", self.ingredients.mixture({derived: 1}))

    def _last(self) -> Iterator[bool]:
        run = self.checkpoints
        counts = sorted({round(2 * 1.4**power) for power in range(30)} & set(range(len(run))))
        for count in counts:
            soup = self.ingredients.soup(run[-count:])
            self._try(f"mean of the last {count}", "last of the run", soup)
            yield count != counts[-1]

    def _arithmetic(self) -> Iterator[bool]:
        """The base plus a multiple of the sum of the task vectors (Ilharco et al., 2023)."""
        groups = list(dict.fromkeys(map(tuple, (self._members(), self.checkpoints))))
        for members in groups:
            name, scales = f"task arithmetic of {len(members)}", (0.5 / len(members), 1)
            for more in self._scaled(name, "task arithmetic", members, members, scales):
                yield more or members != groups[-1]

    def _sparse(self, method: str, densities: Sequence[float]) -> Iterator[bool]:
        members, seed = tuple(self._members()), self.tasks[0].fit.seed
        for density in densities:
            fields = {"members": members, "base": self.base, "density": density, "seed": seed}
            derived = Derived.model_validate({"method": method, **fields})
            self.ingredients.add(derived, without_data(self.ingredients, derived))
            scales = (0.5, 2 if method == "TIES" else len(members))
            for more in self._scaled(str(derived), method, [derived], members, scales):
                yield more or density != densities[-1]

    def _scaled(
        self,
        name: str,
        method: str,
        vectors: Sequence[Ingredient],
        members: Sequence[int],
        span: tuple[float, float],
    ) -> Iterator[bool]:
        """Search the scale on a geometric grid, from its middle out, and then beside the best."""
        owners, tried = self._owners(members), {}

        def attempt(scale: float) -> None:
            assert self.base is not None
            shares = {self.base: 1 - scale * len(vectors), **dict.fromkeys(vectors, scale)}
            mixture = _with_owners(self.ingredients.mixture(shares), owners)
            tried[scale] = self._try(f"{name}, scale {scale:.3g}", method, mixture).rank

        grid = np.geomspace(*span, 5)
        for scale in grid[[2, 1, 3, 0, 4]].tolist():
            attempt(scale)
            yield True
        best, step = min(tried, key=tried.__getitem__), (grid[1] / grid[0]) ** 0.5
        attempt(best / step)
        attempt(best * step)
        yield False

    def _owners(self, members: Sequence[int]) -> dict[int, int]:
        """The layers that one specialist alone has changed, such as its head, stay whole."""
        if self.base is None or len(self.tasks) == 1:
            return {}
        changed: dict[int, set[int]] = {}
        read = self.ingredients.tensor
        for name in self.ingredients.moving:
            base = read(self.base, name)
            found = {index for index in members if not read(index, name).equal(base)}
            changed.setdefault(self.ingredients.layer_of[name], set()).update(found)
        return {layer: found.pop() for layer, found in changed.items() if len(found) == 1}

    def _regmean(self) -> Iterator[bool]:
        ingredients, members = self.ingredients, self._members()
        pairs = [(self.tasks[0], index) for index in members]
        if len(self.tasks) > 1:
            pairs = list(zip(self.tasks, self.specialists(), strict=True))
        derived = Derived(method="RegMean", members=tuple(members))
        parents = ((task.unlabelled, ingredients.point(index)) for task, index in pairs)
        mean, names = without_data(ingredients, derived), set(ingredients.moving)
        ingredients.add(derived, regmean(parents, mean, names))
        mixture = _with_owners(ingredients.mixture({derived: 1}), self._owners(members))
        self._try("RegMean", "RegMean", mixture)
        yield False

    def _learn(self, by: str) -> Iterator[bool]:
        """From the best so far. It may overfit, so it is scored on the way too."""
        if not self.ingredients.parameters.intersection(self.ingredients.moving):
            return
        start, began = best_of(self.candidates), time.monotonic()
        unfitted = self._scored(self.point(start.mixture, start.fresh), unfitted=True)
        offsets = np.array([start.scores, start.losses]) - unfitted
        # Tasks pull apart, so they need every direction that was tried, such as RegMean's.
        sources = self.candidates if len(self.tasks) > 1 else [start]
        keys = list(dict.fromkeys([*self.singles, *(k for each in sources for k in each.mixture)]))
        fits = [task.fit for task in self.tasks]
        learner = CoefficientLearner(
            self.ingredients, fits, self.loss_weights, start.mixture, keys, by == "layer"
        )
        method, origin = f"learned by {by}", start.name.partition(" from ")[0]
        seconds = max(self._deadline - began, 1e-9)
        step, done, steps = 0, 0.0, _STEPS[by]
        for stop in (0.1, 0.3, 1):
            if done >= stop:
                continue
            while done < stop:
                step += 1
                learner.step(_RATE * min(step / 5, 1) * (1 + cos(pi * done)) / 2)
                done = max(step / steps, (time.monotonic() - began) / seconds)
                yield False
            name = f"{method} from {origin}, {step} steps"
            self._try(name, method, learner.mixture(), offsets=offsets)
        if step < steps:
            self.left_out.append(f"{steps - step} of {steps} steps of learning by {by}")

    def _other_statistics(self) -> Iterator[bool]:
        """Fresh ones alone may be the whole gain, and those of few examples may do harm."""
        single = best_of(list(self.singles.values()))
        merged = best_of([each for each in self.candidates if each.method != SINGLE])
        if not single.fresh:
            self._try(f"{single.name}, with fresh statistics", "fresh statistics", single.mixture)
            name = f"{merged.name}, with averaged statistics"
            self._try(name, merged.method, merged.mixture, fresh=False, offsets=merged.offsets)
        yield False


def _with_owners(mixture: Mixture, owners: dict[int, int]) -> Mixture:
    for layer, owner in owners.items():
        for shares in mixture.values():
            shares[layer] = 0
        mixture.setdefault(owner, np.zeros_like(shares))[layer] = 1
    return mixture
