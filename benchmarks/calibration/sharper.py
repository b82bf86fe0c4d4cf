"""How often `compare` calls one of two equally sharp checkpoints sharper."""

import argparse
import math
from functools import cache
from unittest import mock

import numpy as np
from scipy.optimize import brentq
from torch import Tensor

import basinscope as bs
from basinscope.diagnosis import planning
from benchmarks.calibration.populations import CASES, Case, cnn

State = dict[str, Tensor]


def equally_sharp(whole: bs.Objective, *states: State) -> tuple[State, State]:
    """Two networks, with the last layer of the flatter scaled until they are equally sharp."""

    def sharpness(state: State) -> float:
        return bs.eigenvalues(whole, state, tol=1e-2).eigenvalue.item()

    values = list(map(sharpness, states))
    state, sharper = (states[index] for index in np.argsort(values))
    last = list(state)[-2:]

    def scaled(log_factor: float) -> State:
        return state | {name: state[name] * math.exp(log_factor) for name in last}

    @cache
    def excess(log_factor: float) -> float:
        return math.log(
            (sharpness(scaled(log_factor)) if log_factor else min(values)) / max(values)
        )

    ends = (sign * step for step in (0.25, 0.75, 2) for sign in (1, -1))
    end = next(each for each in ends if excess(each) > 0)
    return sharper, scaled(brentq(excess, 0, end, xtol=2e-3))


def row(name: str, case: Case, draws: int, seed: int) -> np.ndarray:
    """The calls in each draw, for each of two sizes."""
    # `compare` takes each batch's own statistics, and an interval needs four batches of 128.
    mode, sizes = ("batch", (512, 1024)) if case.build is cnn else ("keep", (128, 1024))
    model, other = (case.trained(each, each) for each in (seed, seed + 1))
    pair = equally_sharp(case.population(model, mode), model.state_dict(), other.state_dict())
    called, unknown = np.zeros((2, draws), bool), 0
    for place, draw in np.ndindex(called.shape):
        sample = case.sample(model, sizes[place], draw)
        tree = bs.compare(sample, *pair, budget=1e5, batchnorm="keep", align=False, curve=False)
        called[place, draw] = tree.attrs["sharper"] != "tie"
        unknown += any(tree[f"sharpness_{i}"].population.isnull().item() for i in (1, 2))
    print(f"| {name} | {' | '.join(map(str, called.sum(axis=1)))} | {unknown} |", flush=True)
    return called


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--draws", type=int, default=50, help="at each of two sizes")
    parser.add_argument("--seed", type=int, default=0, help="of the networks")
    parser.add_argument("--models", nargs="+", choices=CASES, default=list(CASES))
    options = parser.parse_args()
    print(f"| Model | Calls on few examples | Calls on 1,024 | No interval |\n{'|---' * 4}|")
    # A fine plane would take most of the time, and has no part in the call.
    with mock.patch.object(planning, "grid_for", return_value={"points": 3}):
        called = [row(name, CASES[name], options.draws, options.seed) for name in options.models]
    print(f"\nOne was called sharper in {np.mean(called):.1%} of {np.size(called)} draws.")


if __name__ == "__main__":
    main()
