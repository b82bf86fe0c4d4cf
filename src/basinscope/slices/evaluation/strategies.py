"""Deciding, by checks and timings on real data, which fast paths measure a slice."""

from dataclasses import dataclass
from functools import partial
from math import ceil

import numpy as np
import torch

from basinscope.graph.tracing import REPLAY_ERRORS, NotTraceableError
from basinscope.objective.landscape import Landscape
from basinscope.objective.measurement import Array, Measurement, named_scalars
from basinscope.runtime.logs import attempt
from basinscope.runtime.switches import ignoring_warnings
from basinscope.runtime.timing import timed
from basinscope.slices.evaluation.replays import Replay, evaluators_of
from basinscope.slices.subspaces import Subspace

# Tracing and checking cost about four runs of a batch and some hundredths of a second.
LEAST_POINTS, LEAST_RUNS, LEAST_SECONDS = 8, 24, 1.0
GAIN = 0.97
# A batch that takes longer than this gains nothing from losing Python's overhead.
_SMALL_BATCH_SECONDS = 0.01
_ACTIVATION_BYTES = 2**20
_GROUP_BYTES = 8 * 2**20
_GROUP_SIZES = (64, 32, 16)
_GROUPS_TO_REPAY = 8
_MOST_CUTS = 4


@dataclass(frozen=True)
class Strategy:
    """The fast paths in use. Batches grow by `growth`, and `together` points run at once."""

    traced: bool = False
    growth: float = 1
    together: int = 1

    def names(self, replay: Replay) -> list[str]:
        together = [f"{self.together} points at once"] if self.together > 1 else []
        return ["traced", *sorted(replay.fast_paths), *together]


def is_too_short(landscape: Landscape, expected: int) -> bool:
    return expected * _batches(landscape) < LEAST_RUNS


def choose(
    landscape: Landscape, subspace: Subspace, expected: int
) -> tuple[Strategy, Replay | None]:
    """The fastest way that agrees with the model. It moves the replica from `subspace.base`."""
    evaluator, time_of = landscape.evaluator(), partial(timed, landscape.device)
    with torch.no_grad(), landscape.replica.running(evaluator.mode, evaluator.resting):
        run = partial(evaluator.outputs, evaluator.weighted_batches[0].batch)
        batch_seconds = time_of(run)
        if batch_seconds < 10 * _SMALL_BATCH_SECONDS:
            batch_seconds = min(time_of(run), time_of(run))
    seconds = batch_seconds * _batches(landscape) * expected
    with attempt("tracing the model", *REPLAY_ERRORS), ignoring_warnings():
        if seconds < LEAST_SECONDS:
            raise NotTraceableError("the work is too short to repay it")
        # 0·NaN would spread from one anchor to another, which the plain path avoids.
        if not all(term.isfinite().all() for terms in subspace.terms.values() for term in terms):
            raise NotTraceableError("some weights are not finite")
        if batch_seconds < _SMALL_BATCH_SECONDS:
            return _for_small_batches(landscape, subspace, expected)
        if not (replay := Replay(landscape, subspace)).fast_paths:
            raise NotTraceableError("there is nothing to gain")
        _checked(replay, subspace).fill_cache()
        return Strategy(traced=True), replay
    return Strategy(), None


def _for_small_batches(
    landscape: Landscape, subspace: Subspace, expected: int
) -> tuple[Strategy, Replay]:
    """Python's overhead counts here, so batches and points are joined."""
    replay = Replay(landscape, subspace)
    if (growth := _growth(landscape, replay)) > 1:
        replay = Replay(landscape, subspace, growth)
    _checked(replay, subspace).fill_cache()
    with attempt("measuring several points at once", *REPLAY_ERRORS):
        return _grouped(landscape, subspace, replay, growth, expected)
    return Strategy(traced=True, growth=growth), replay


def _checked(replay: Replay, subspace: Subspace) -> Replay:
    if not replay.agrees(_probes(subspace)[0].tolist()):
        raise NotTraceableError("the replay differs from the model")
    return replay


def rebuild(landscape: Landscape, subspace: Subspace, strategy: Strategy) -> Replay | None:
    """The replay that an earlier process chose, or None if it does not work on this machine."""
    with (
        attempt("repeating the stored choice of fast paths", *REPLAY_ERRORS),
        ignoring_warnings(),
    ):
        replay = Replay(landscape, subspace, strategy.growth)
        replay.fill_cache()
        return _checked(replay, subspace)
    return None


def _batches(landscape: Landscape) -> int:
    return sum(len(evaluator.weighted_batches) for evaluator in evaluators_of(landscape).values())


def _probes(subspace: Subspace) -> Array:
    """Points near the base with some of every term, whichever rows will be asked for."""
    terms = max(map(len, subspace.terms.values()))
    probes = np.random.default_rng(0).uniform(0.05, 0.25, (64, terms))
    probes[:, 0] = 0.85
    return probes


def _growth(landscape: Landscape, replay: Replay) -> int:
    """Small batches are joined until their activations would leave the processor's cache."""
    evaluator = landscape.evaluator()
    if not evaluator.batch_shares.any_cut:
        return 1
    return max(min(_ACTIVATION_BYTES // replay.widest_made, len(evaluator.weighted_batches)), 1)


def _grouped(
    landscape: Landscape, subspace: Subspace, single: Replay, growth: float, expected: int
) -> tuple[Strategy, Replay]:
    """A group must be faster, agree with single points, and not care about their order."""
    sizes = [size for size in _GROUP_SIZES if size * _GROUPS_TO_REPAY <= expected]
    if not sizes or single.recomputes:
        raise NotTraceableError("there are few points, or each needs its own batch-norm statistics")
    size = next((size for size in sizes if size * single.widest <= _GROUP_BYTES), sizes[-1])
    replay, excess = single, ceil(size * single.widest / _GROUP_BYTES)
    if excess > 1:  # Smaller batches make room for the group.
        if excess > _MOST_CUTS or not landscape.evaluator().batch_shares.any_cut:
            raise NotTraceableError("the batches are too large")
        growth /= excess
        replay = _checked(Replay(landscape, subspace, growth), subspace)
        replay.fill_cache()
    rows, time_of = _probes(subspace)[:size], partial(timed, landscape.device)
    group, alone = _table(replay.measure(rows, size)), _table(replay.measure(rows[-1:]))
    turned = _table(replay.measure(np.roll(rows, 1, axis=0), size))
    rounding = 1e-6 * np.abs(np.nan_to_num(group, posinf=0, neginf=0)).max(axis=0)
    agrees = np.isclose(group[-1:], alone, rtol=1e-4, atol=rounding, equal_nan=True).all()
    if not (agrees and np.array_equal(np.roll(group, 1, axis=0), turned, equal_nan=True)):
        raise NotTraceableError("a group's values differ from those of single points")
    seconds = min(time_of(lambda: replay.measure(rows, size)) for _ in range(2)) / size
    if seconds >= GAIN * min(time_of(lambda: single.measure(rows[:1])) for _ in range(3)):
        raise NotTraceableError("it is no faster")
    return Strategy(traced=True, growth=growth, together=size), replay


def _table(points: list[dict[str, Measurement]]) -> Array:
    return np.array([list(named_scalars(point).values()) for point in points])
