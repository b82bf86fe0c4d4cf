"""Running trials here or on Ray workers, each stored as it ends."""

from collections import deque
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

from basinscope.batches import nested
from basinscope.batches.frozen import store
from basinscope.jobs.ray_landscapes import rebuilt_landscape
from basinscope.objective.landscape import Landscape
from basinscope.training.trials import PlannedRun, Trainer, TrialEnd
from basinscope.weights.points import Point

Trial = tuple[float, int]  # A rate and a length.
# The start, the weights, their gradient and Adam's two moments, and the state that it starts with.
_COPIES = 7


def trainer_for(landscape: Landscape, point: Point, run: PlannedRun, judging: list[Any]) -> Trainer:
    """Its models are checked on one batch, since a pass over all the data could break the budget.

    Batch norm is judged on each batch's own statistics: the running ones lag in a short run.
    """
    one = store(judging[:1])
    small = landscape.with_data(one if run.examples.data.divisible else one.whole())
    return Trainer(run, partial(small.variant(batchnorm="batch").differentiable, point), judging)


class TrialRunner:
    def __init__(
        self, landscape: Landscape, point: Point, trainer: Trainer, advance: Callable[[], None]
    ) -> None:
        self._landscape, self._point, self._trainer = landscape, point, trainer
        self._advance = advance

    def __call__(self, rates: Sequence[float], length: int) -> list[TrialEnd]:
        job = self._landscape.job
        keys = {(rate, length): f"trial {rate!r} {length}" for rate in rates}
        ends = {trial: job.recall(key) for trial, key in keys.items()}
        for trial, end in self._run([trial for trial, end in ends.items() if end is None]):
            job.record(keys[trial], list(end))
            ends[trial] = end
            self._advance()
        return [TrialEnd(*end) for end in ends.values()]

    def _run(self, trials: list[Trial]) -> Iterator[tuple[Trial, TrialEnd]]:
        pool, trainer = self._landscape.job.pool, self._trainer
        if pool is None or not trials:
            return ((trial, trainer.trial(*trial)) for trial in trials)
        replica = self._landscape.replica
        replica.load(self._point)
        model = replica.module, replica.task, replica.mode.resting
        pool.share("trials", self, (*model, trainer.run, trainer.judging))
        blocks = [block.content for block in trainer.run.examples.data.blocks]
        memory = nested.size_in_bytes([*blocks, *[self._point] * _COPIES])
        return pool.results(_on_worker, _Waiting(trials), memory=memory)


class _Waiting(deque[Trial]):
    def take(self) -> Trial | None:
        return self.popleft() if self else None

    def put_back(self, item: Trial) -> None:
        self.appendleft(item)


def _on_worker(held: dict[str, Any], trial: Trial) -> TrialEnd:
    if "trials" in held:
        module, task, resting, run, judging = held.pop("trials")
        landscape = rebuilt_landscape(module, task, judging[0], run.seed, resting)
        held["trainer"] = trainer_for(landscape, landscape.point(), run, judging)
    return held["trainer"].trial(*trial)
