"""Carry out a plan, an experiment at a time, here or on Ray workers."""

import dataclasses
import errno
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from os import PathLike
from pathlib import Path
from typing import Any

from basinscope.errors import BasinscopeError
from basinscope.formats.marks import json_object, maker_of
from basinscope.formats.ownership import require_replaceable
from basinscope.jobs.ranks import alone
from basinscope.jobs.ray_pools import Pool, Waiting
from basinscope.runtime.progress import say, track
from basinscope.studies.definition import Experiment, Outcome, Study
from basinscope.studies.outputs import write_experiment, write_study
from basinscope.studies.planning import Config, Plan, absent_runs, plan_study, record_of
from basinscope.studies.rates import unless_at_an_edge
from basinscope.studies.runs import NotStored, Run, Store

__all__ = ["run_study"]

# Room for the largest data set of a study, in float32, and a copy of it.
_WORKER_BYTES = 2 * 2**30


def run_study(
    study: str | Study,
    *,
    scale: str,
    out: str | PathLike[str],
    config: Config = None,
    experiments: Sequence[str] = (),
    ray: str | None = None,
    overwrite: bool = False,
) -> dict[str, Any]:
    """Do the runs of a study that are missing, judge its claims, and write its report.

    Repeating the call after an interruption resumes.

    Parameters
    ----------
    study, scale, out, config, experiments
        Which study, at what size, in which folder, with what overrides, and which of its
        experiments, as in `plan_study`.
    ray
        "local" or a Ray cluster's address, to do the runs side by side.
    overwrite
        Whether the summaries and the report may replace other work in `out`. Finished runs are
        reused in any case.

    Returns
    -------
    dict
        The content of `summary.json`: `claims`, `settings`, and the `experiments` that have ended
        under these settings, asked for or not, with those still `missing`.

    Examples
    --------
    >>> from basinscope.studies.runner import run_study
    >>> quick = {"depths": [2, 4], "setup": {"epochs": 5}}
    >>> summary = run_study("shortcuts", scale="smoke", out="study", config=quick,
    ...                     experiments=["norms"])
    >>> [claim["id"] for claim in summary["claims"]]
    ['5']
    """
    plan = plan_study(study, scale=scale, out=out, config=config, experiments=experiments)
    if not overwrite:
        _require_own_folder(plan)
    _make_folder(plan)
    say(str(plan))
    outcomes = {}
    to_do, ended = [run for step in plan.steps for run in step.to_do], set()
    with alone(), _resumable(plan), finishing(to_do, plan.store, ray) as keys:
        for step in (step for step in plan.steps if not step.recorded):
            name = step.experiment.name
            for run in track(step.to_do, name):
                while run.key not in ended:
                    ended.add(next(keys))
            outcomes[name] = _concluded(plan, step.experiment, plan.store)
    every = {e.name: outcomes.get(e.name) or _earlier(plan, e) for e in plan.study.experiments}
    return write_study(plan, {name: outcome for name, outcome in every.items() if outcome})


@contextmanager
def _resumable(plan: Plan) -> Iterator[None]:
    kept = f"Finished runs are kept in {plan.out}. Run the same again to resume."
    try:
        yield
    except KeyboardInterrupt as interrupt:
        interrupt.add_note(kept)
        raise
    except OSError as error:
        if error.errno not in (errno.ENOSPC, errno.EDQUOT):
            raise
        raise BasinscopeError(f"The disk is full. {kept}") from error


def _require_own_folder(plan: Plan) -> None:
    for path in plan.out.glob("experiments/*/summary.json"):
        if previous := json_object(path):  # A damaged one is written again.
            _require_same_study(path, previous, plan)
    summary = plan.out / "summary.json"
    if previous := json_object(summary):
        _require_same_study(summary, previous, plan)
    require_replaceable(summary, lambda _: bool(previous), overwrite=False)
    is_begun = bool(previous) or any(plan.out.glob("experiments/*/summary.json"))
    datasets = (f for each in plan.study.experiments for f in plan.out.glob(f"{each.name}-*.nc"))
    for path in (plan.out / "report.html", *datasets):
        require_replaceable(path, lambda file: is_begun and bool(maker_of(file)), overwrite=False)


def _make_folder(plan: Plan) -> None:
    try:
        plan.store.root.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise BasinscopeError(
            f"Cannot write into {plan.out}: {error.strerror}. Choose another folder."
        ) from None


def _require_same_study(path: Path, previous: dict[str, Any], plan: Plan) -> None:
    if previous.get("study") != plan.study.name:
        raise BasinscopeError(
            f"{path} is not from the study {plan.study.name}."
            " Choose another folder, so that it is not overwritten."
        )
    if (scale := previous.get("scale")) != plan.scale:
        raise BasinscopeError(
            f"{plan.out} holds results at the {scale} scale, which the {plan.scale} scale would"
            f" overwrite. Resume with --scale {scale}, or choose another folder."
        )


def _concluded(plan: Plan, experiment: Experiment, store: Store) -> Outcome:
    record = record_of(experiment, plan.settings, plan.out)
    outcome = unless_at_an_edge(experiment.conclude(plan.settings, store), record.runs, store)
    write_experiment(plan, experiment, record, outcome)
    return outcome


def _earlier(plan: Plan, experiment: Experiment) -> Outcome | None:
    """Conclude afresh from the runs, so that no verdict is stale; without them, use the record."""
    if not absent_runs(experiment, plan.settings, plan.store):
        with suppress(NotStored):
            return _concluded(plan, experiment, dataclasses.replace(plan.store, read_only=True))
    return record_of(experiment, plan.settings, plan.out).read()


class ReadyRuns(Waiting[str]):
    """The keys of runs, in their order, leaving out those that still wait for another."""

    def __init__(self, runs: Sequence[Run]) -> None:
        self._needs = {run.key: {each.key for each in run.needs()} for run in runs}
        self._unfinished = set(self._needs)
        super().__init__(self._needs)

    def take(self) -> str | None:
        for key in self:
            if self._unfinished.isdisjoint(self._needs[key]):
                self.remove(key)
                return key
        return None

    def finish(self, key: str) -> str:
        self._unfinished.remove(key)
        return key


@contextmanager
def finishing(runs: Sequence[Run], store: Store, ray: str | None) -> Iterator[Iterator[str]]:
    """The keys of `runs` as they are stored. Each run must come after those that it needs."""
    if ray is None or not runs:
        yield (store.folder(run).name for run in runs)
        return
    root = store.root.resolve()
    with Pool.at(ray) as pool, tempfile.NamedTemporaryFile(dir=root, prefix=".driver-") as sign:
        pool.share("study", 0, (Store(root), {run.key: run for run in runs}, Path(sign.name)))
        queue = ReadyRuns(runs)
        yield (queue.finish(key) for key, _ in pool.results(_compute, queue, memory=_WORKER_BYTES))


def _compute(held: dict[str, Any], key: str) -> None:
    """Runs on a worker."""
    store, runs, sign = held["study"]
    if not sign.exists():
        raise BasinscopeError(
            f"A Ray worker does not see {store.root}. Runs pass checkpoints through that folder, "
            "so choose an output on a file system that every node mounts at the same path."
        )
    store.folder(runs[key])
