"""The search of `best_merge`: mixtures of checkpoints, scored on the examples for choosing."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import cache, cached_property, partial
from math import cos, pi

import numpy as np

from basinscope.basins.merging.aligning import aligned_if_needed
from basinscope.basins.merging.ingredients import Ingredients, Mixture
from basinscope.basins.merging.learning import CoefficientLearner
from basinscope.basins.merging.tasks import MergeTask, Metric, with_statistics
from basinscope.batches.fingerprints import fingerprint
from basinscope.formats.recipes import Ingredient
from basinscope.jobs.stages import Allowance, OutOfTime
from basinscope.objective.measurement import Array
from basinscope.objective.threshold import loss_scale
from basinscope.runtime import progress
from basinscope.weights.points import Point

SINGLE = "single checkpoint"
_STEPS, _RATE = {"checkpoint": 60, "layer": 200}, 0.03
_LEAST_SCALE = 2  # Of a task's best loss. It spares a language model the search for a constant.


@dataclass(frozen=True, eq=False)
class ScoredMerge:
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


def best_of(candidates: Sequence[ScoredMerge]) -> ScoredMerge:
    return min(candidates, key=lambda candidate: candidate.rank)


class Search:
    """What is known of the merges so far, and the means by which a family adds its own.

    A job stores every score and all that is fitted on data, so a resumed search reads them back.
    """

    def __init__(
        self, ingredients: Ingredients, tasks: Sequence[MergeTask], metric: Metric
    ) -> None:
        self.ingredients, self.tasks, self.metric = ingredients, tasks, metric
        self.candidates: list[ScoredMerge] = []
        self.singles: dict[int, ScoredMerge] = {}
        self.base: int | None = None
        self.aligned: list[int] = []
        self.soup: list[int] = []  # The members of the greedy soup.
        self.loss_weights = np.ones(len(tasks))  # The factor of each task's loss in their mean.
        self.method = SINGLE  # The family whose turn it is.
        self._job = tasks[0].fit.job
        self._advance: Callable[[], None] = lambda: None

    @contextmanager
    def turn_of(self, method: str, title: str) -> Iterator[None]:
        self.method = method
        with progress.task(f"Trying {title}") as self._advance:
            yield

    def add_single(self, index: int, name: str, *, fresh: bool) -> None:
        """Score an ingredient by itself. One whose loss is not finite enters no merge."""
        candidate = self.score(name, self.ingredients.soup([index]), fresh=fresh)
        if np.isfinite(candidate.rank).all():
            self.singles[index] = candidate

    @property
    def checkpoints(self) -> list[int]:
        return [index for index in self.singles if index != self.base]

    @property
    def is_one_fine_tune(self) -> bool:
        """Then the base is the other parent, and the search is for the way back to it."""
        return len(self.checkpoints) == 1

    @property
    def score_weights(self) -> Array:
        """The factor of each task's score. Only a loss is known to have units of its own."""
        return self.loss_weights if self.metric.name == "loss" else np.ones(len(self.tasks))

    def specialists(self) -> list[int]:
        """The best checkpoint on each task. That is the base, on a task that all forgot."""

        def rank(task: int, index: int) -> tuple[float, float]:
            single = self.singles[index]
            return -self.metric.sign * single.scores[task], single.losses[task]

        return [min(self.singles, key=partial(rank, task)) for task in range(len(self.tasks))]

    def point(self, mixture: Mixture, fresh: bool) -> Point:
        point = self.ingredients.at(mixture)
        return with_statistics(self.tasks, point) if fresh else point

    def weigh_tasks(self) -> None:
        """Count each loss against its best constant's, so that no task's units decide."""
        sizes = []
        for number, task in enumerate(self.tasks):
            loss, index = min((each.losses[number], i) for i, each in self.singles.items())
            point = self.ingredients.point(index)
            sizes.append(loss_scale(task.choose, point, loss, times=_LEAST_SCALE) or 1)
        weights = 1 / np.array(sizes)
        self.loss_weights = weights / weights.mean()
        ranked = {c: replace(c, rank=self._rank(c.scores, c.losses)) for c in self.candidates}
        self.candidates = list(ranked.values())
        self.singles = {index: ranked[single] for index, single in self.singles.items()}

    def _rank(self, scores: Array, losses: Array) -> tuple[float, float]:
        score, loss = (self.score_weights * scores).mean(), (self.loss_weights * losses).mean()
        rank = -self.metric.sign * float(score), float(loss)
        return rank if np.isfinite(rank).all() else (np.inf, np.inf)

    def _scored(self, mixture: Mixture, *, fresh: bool, unfitted: bool) -> Array:
        """The scores and the losses, with a column for each task."""

        def measure() -> list[list[float]]:
            point = self.point(mixture, fresh)
            found = [(t.unfitted if unfitted else t.choose).measure_data(point) for t in self.tasks]
            return [self.metric.of(found).tolist(), [each.loss for each in found]]

        key = self._key(mixture, fresh, unfitted)
        return np.array(self._job.remember(f"score {key}", measure))

    def _key(self, mixture: Mixture, *more: object) -> str:
        shares = [(key, each.tolist()) for key, each in mixture.items()]
        return fingerprint([repr([shares, self.aligned, *more])])

    def score(
        self,
        name: str,
        mixture: Mixture,
        *,
        method: str | None = None,
        fresh: bool = True,
        offsets: Array | None = None,
    ) -> ScoredMerge:
        """Add a candidate, by default to the family whose turn it is."""
        mixture = {key: shares for key, shares in mixture.items() if shares.any()}
        table = self._scored(mixture, fresh=fresh, unfitted=offsets is not None)
        scores, losses = table if offsets is None else table + offsets
        rank = self._rank(scores, losses)
        found = ScoredMerge(
            name=name,
            method=method or self.method,
            mixture=mixture,
            fresh=fresh,
            scores=scores,
            losses=losses,
            rank=rank,
            offsets=offsets,
        )
        self.candidates.append(found)
        self._advance()
        return found

    def fit(self, key: Ingredient, compute: Callable[[], Point | None]) -> bool:
        """Add an ingredient that needs data. Returns whether `compute` gave one."""
        name, once = f"ingredient {key!r}", cache(compute)
        if not self._job.remember(name, lambda: once() is not None):
            return False
        self.ingredients.add(key, self._job.tensors(name, lambda: once() or {}))
        return True

    def ranked(self) -> list[int]:
        return sorted(self.checkpoints, key=lambda index: self.singles[index].rank)

    def members(self) -> list[int]:
        """The fine-tunes that are worth merging: the specialists, or those of the greedy soup."""
        for members in (set(self.specialists()).intersection(self.checkpoints), self.soup):
            if len(members) > 1:
                return sorted(members)
        return self.checkpoints if len(self.tasks) > 1 else sorted(self.ranked()[:2])

    def align(self, allowed: Allowance, refining: float) -> None:
        """To the best checkpoint, wherever that lowers a barrier. `refining` is in seconds."""
        first, *others = self.ranked()

        def aligned(index: int) -> Point | None:
            ends = (self.singles[first].rank[1] + self.singles[index].rank[1]) / 2
            reference, other = map(self.ingredients.point, (first, index))
            seconds = refining / len(others)
            return aligned_if_needed(self.tasks, self.loss_weights, reference, other, ends, seconds)

        for index in allowed.while_time_lasts(progress.track(others, "Aligning")):
            if self.fit(index, partial(aligned, index)):
                self.aligned.append(index)

    def score_scales(
        self,
        allowed: Allowance,
        name: str,
        *,
        vectors: Sequence[Ingredient],
        members: Sequence[int],
        span: tuple[float, float],
    ) -> None:
        """The base plus a multiple of the way to each of `vectors`, which come from `members`.

        The scale is searched on a geometric grid, from its middle out, and then beside the best.
        """
        tried = {}

        def attempt(scale: float) -> None:
            assert self.base is not None
            shares = {self.base: 1 - scale * len(vectors), **dict.fromkeys(vectors, scale)}
            mixture = self.with_owners(self.ingredients.mixture(shares), members)
            tried[scale] = self.score(f"{name}, scale {scale:.3g}", mixture).rank

        grid = np.geomspace(*span, 5)
        for scale in grid[[2, 1, 3, 0, 4]].tolist():
            attempt(scale)
            allowed.require_time()
        best, step = min(tried, key=tried.__getitem__), (grid[1] / grid[0]) ** 0.5
        attempt(best / step)
        attempt(best * step)

    def with_owners(self, mixture: Mixture, members: Sequence[int]) -> Mixture:
        """The layers that one specialist alone has changed, such as its head, stay whole."""
        if self.base is None or len(self.tasks) == 1 or self.is_one_fine_tune:
            return mixture
        for layer, changers in self._changers.items():
            if len(owners := changers.intersection(members)) == 1:
                for shares in mixture.values():
                    shares[layer] = 0
                mixture.setdefault(owners.pop(), np.zeros_like(shares))[layer] = 1
        return mixture

    @cached_property
    def _changers(self) -> dict[int, set[int]]:
        """For each layer, the checkpoints in which it differs from the base."""
        assert self.base is not None
        changers: dict[int, set[int]] = {}
        read = self.ingredients.tensor
        for name in self.ingredients.moving:
            base = read(self.base, name)
            found = {index for index in self.checkpoints if not read(index, name).equal(base)}
            changers.setdefault(self.ingredients.layer_of[name], set()).update(found)
        return changers

    def learn(self, allowed: Allowance, by: str) -> None:
        """From the best so far. It may overfit, so it is scored on the way too."""
        start = best_of(self.candidates)
        unfitted = self._scored(start.mixture, fresh=start.fresh, unfitted=True)
        offsets = np.array([start.scores, start.losses]) - unfitted
        # Tasks pull apart, so they need every direction that was tried, such as RegMean's.
        sources = self.candidates if len(self.tasks) > 1 else [start]
        keys = list(dict.fromkeys([*self.singles, *(k for each in sources for k in each.mixture)]))
        learner = CoefficientLearner(
            self.ingredients, self.tasks, self.loss_weights, start.mixture, keys, by == "layer"
        )
        origin = start.name if start.offsets is None else start.method
        step, done, steps, key = 0, 0.0, _STEPS[by], self._key(start.mixture, keys, by)
        for stop in (0.1, 0.3, 1):
            if done >= stop:
                continue
            while done < stop:
                step += 1
                # The slopes are few, and from them a resumed search repeats the steps exactly.
                slopes = self._job.remember(f"slopes {key} {step}", partial(learner.slopes, step))
                learner.step(slopes, _RATE * min(step / 5, 1) * (1 + cos(pi * done)) / 2)
                done = max(done, step / steps, allowed.time_used())
                self._advance()
            name = f"{self.method} from {origin}, step {step}"
            self.score(name, learner.mixture(), offsets=offsets)
        if step < steps:
            raise OutOfTime(f"{steps - step} of {steps} steps")
