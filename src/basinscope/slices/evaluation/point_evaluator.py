"""Measuring the objective at points of a subspace, on this machine."""

from collections.abc import Iterator
from dataclasses import asdict, replace
from functools import cached_property
from typing import Any

from basinscope.batches.fingerprints import fingerprint
from basinscope.graph.tracing import REPLAY_ERRORS
from basinscope.objective.landscape import Landscape
from basinscope.objective.measurement import Array, Measurement
from basinscope.runtime.logs import attempt, gave_up
from basinscope.runtime.precision import FULL
from basinscope.slices.evaluation import strategies
from basinscope.slices.evaluation.replays import ROUNDINGS, Replay
from basinscope.slices.evaluation.strategies import Strategy
from basinscope.slices.subspaces import Subspace

# Near overflow, the order of the arithmetic decides between a number, infinity and NaN.
_LARGEST_TRUSTED = 1e15

Measurements = dict[str, Measurement]


class PointEvaluator:
    """Measures the points of one slice. `expected` is about how many there will be in all."""

    def __init__(self, landscape: Landscape, subspace: Subspace, expected: int) -> None:
        self._landscape, self._subspace, self._expected = landscape, subspace, expected
        self._strategy: Strategy | None = None
        self._replay: Replay | None = None

    def measure(self, rows: Array, precision: str = FULL) -> Iterator[tuple[int, Measurements]]:
        """Each row's index and its measurements, as they finish."""
        self._landscape.replica.load(self._subspace.base)
        together = self.prepare().together
        replay = self._finer_replay if precision == "bfloat16" else self._replay
        for start in range(0, len(rows), together):
            group = rows[start : start + together]
            with self._landscape.replica.computing_in(precision):
                replayed = self._replayed(replay, group, together)
            for index, found in enumerate(replayed, start):
                yield index, found or self._plain(rows[index], precision)

    def prepare(self) -> Strategy:
        """Choose the fast paths, or repeat an earlier choice, and note them for the result."""
        landscape = self._landscape
        if self._strategy is None:
            strategy = self._remembered()
            self._strategy = strategy if self._replay else Strategy()
        names = self._strategy.names(self._replay) if self._replay else []
        # Results store the fast paths under this name.
        key = f"shortcuts:{landscape.evaluator().name}"
        if landscape.choices.made.get(key, []) != names:
            landscape.choices.revise(key, names)
        return self._strategy

    def _remembered(self) -> Strategy:
        landscape, subspace = self._landscape, self._subspace
        if not subspace.terms or self._expected < strategies.LEAST_POINTS:
            return Strategy()
        landscape.settle(subspace.base)
        if not landscape.replica.is_plain or subspace.normalised:
            gave_up("tracing the model", "its forward pass depends on more than its tensors")
            return Strategy()
        if strategies.is_too_short(landscape, self._expected):
            return Strategy()

        def choose() -> dict[str, int]:
            strategy, self._replay = strategies.choose(landscape, subspace, self._expected)
            return asdict(strategy)

        held_out = landscape.held_out and landscape.held_out.fingerprint
        terms = {name: len(each) for name, each in subspace.terms.items()}
        job = fingerprint([landscape.evaluator().name, held_out, self._expected, str(terms)])
        stored: dict[str, Any] = landscape.choices.remember(f"strategy:{job}", choose)
        # The first release's jobs also name fast paths that are gone.
        strategy = Strategy(**{name: stored[name] for name in asdict(Strategy())})
        if strategy.traced and self._replay is None:
            self._replay = strategies.rebuild(landscape, subspace, strategy)
        return strategy

    @cached_property
    def _finer_replay(self) -> Replay | None:
        """With batches enough for the roundings to cancel. An accelerator needs them large."""
        landscape, strategy = self._landscape, self.prepare()
        growth = len(landscape.evaluator().weighted_batches) / ROUNDINGS
        if self._replay is None or growth >= strategy.growth or landscape.device.type != "cpu":
            return self._replay
        finer = strategies.rebuild(landscape, self._subspace, replace(strategy, growth=growth))
        landscape.replica.load(self._subspace.base)
        return finer or self._replay

    def _replayed(
        self, replay: Replay | None, rows: Array, together: int
    ) -> list[Measurements | None]:
        """None for a point that diverges or fails, which the plain path then judges."""
        if replay is not None:
            with attempt("replaying the trace at a point", *REPLAY_ERRORS):
                return [
                    found if all(abs(m.loss) < _LARGEST_TRUSTED for m in found.values()) else None
                    for found in replay.measure(rows, together)
                ]
            if len(rows) > 1:  # One point must not take the others of its group along.
                return [self._replayed(replay, row[None], together)[0] for row in rows]
        return [None] * len(rows)

    def _plain(self, row: Array, precision: str) -> Measurements:
        self._subspace.write(self._landscape.replica.tensors, row.tolist())
        with self._landscape.replica.computing_in(precision):
            return self._landscape.measure()
