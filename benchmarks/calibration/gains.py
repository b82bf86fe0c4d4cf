"""How often the intervals hold that decide "minimum", "better" and the advised rate.

The product searches on a sample, and the weights that it compares are noted. Its own code then
judges them again on fresh samples. A plain forward pass over the population gives the true gain.
"""

import argparse
import warnings
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import cache
from itertools import chain, islice
from unittest import mock

import numpy as np
import torch
import torch.nn.functional as F
from torch import nn
from torch.func import functional_call

import basinscope as bs
from basinscope.basins.merging import search
from basinscope.diagnosis.learning_rate.rate_search import Search
from basinscope.diagnosis.learning_rate.rounds import Round, rate_at
from basinscope.diagnosis.recovery import Recovery
from basinscope.linalg.sampling import Estimate
from basinscope.objective.landscape import Landscape, landscape_of
from basinscope.objective.measurement import Measurement
from basinscope.training.parts import Parts
from basinscope.training.runs import losses_of
from basinscope.training.trials import Candidate, Outcome, Trials
from basinscope.weights.points import NamedWeights, Point
from benchmarks.calibration.populations import Case, Data, friedman, images, mlp, regressor

POPULATION, SIZES, BATCH = 30_000, (128, 1024), 32
CHANGES, MOST_SEARCHES = 8, 40
# From a fresh sample to each interval on it, with the true gain.
Judge = Callable[[Landscape], list[tuple[Estimate, float]]]


@cache
def plain_images() -> Data:
    """The half of MNIST of which a trained network is surest. Its loss can come near zero."""
    whole = Case(mlp, lambda: images(2 * POPULATION), F.cross_entropy, 300)
    (inputs, labels), teacher = whole.data(), whole.trained(0, 0)
    kept = F.cross_entropy(teacher(inputs), labels, reduction="none").argsort()[:POPULATION]
    return inputs[kept], labels[kept]


CASES = {
    "MLP, early": Case(mlp, lambda: images(POPULATION), F.cross_entropy, 20),
    "MLP, late": Case(mlp, lambda: images(POPULATION), F.cross_entropy, 1000),
    "MLP, near zero": Case(mlp, plain_images, F.cross_entropy, 300),
    "regression, near zero": Case(regressor, lambda: friedman(0.0, POPULATION), F.mse_loss, 3000),
}


@dataclass
class Trained:
    """Two runs from the same initial weights."""

    case: Case
    model: nn.Module
    other: nn.Module

    @torch.no_grad()
    def true_loss(self, point: Point) -> float:
        inputs, targets = self.case.data()
        return self.case.loss(functional_call(self.model, point, inputs).double(), targets).item()

    def fresh(self, examples: int, count: int, seed: int) -> list[Landscape]:
        """So many samples of the population."""
        whole = landscape_of(bs.Objective(self.model, self.case.loss, self.case.data()))
        generator = torch.Generator().manual_seed(seed)
        rows = (torch.randperm(POPULATION, generator=generator)[:examples] for _ in range(count))
        return [whole.with_data(whole.data.take(each)) for each in rows]

    def confirmed(self, call: Callable[[], object]) -> Iterator[Judge]:
        """The changes that `call` confirms. A step of no length gains 0, and is left out."""
        confirm, ends = Trials.confirm, []

        def noting(trials: Trials, candidate: Candidate) -> object:
            ends.append((trials.point(Candidate("start")), trials.point(candidate)))
            return confirm(trials, candidate)

        with mock.patch.object(Trials, "confirm", noting):
            call()
        return (self._judge(start, end) for start, end in ends if start is not end)

    def _judge(self, start: Point, end: Point) -> Judge:
        truth, change = self.true_loss(start) - self.true_loss(end), Candidate("change", end)
        return lambda part: [(Trials(Parts(part, part, part), start).confirm(change).gain, truth)]


def steps(trained: Trained, examples: int, draw: int) -> Iterator[Judge]:
    """A step down the gradient, and a short run, as `inspect` tries them."""
    landscape = landscape_of(trained.case.sample(trained.model, 3 * examples, draw))
    recovery = Recovery(landscape, NamedWeights(landscape.point(), "model"), examples)
    return trained.confirmed(lambda: (recovery.try_gradient(6), recovery.try_short_runs(60)))


def merges(trained: Trained, examples: int, draw: int) -> Iterator[Judge]:
    """The final test, which gets 30% of the examples. Learning is cut short to save time."""
    sample = trained.case.sample(trained.model, round(examples / 0.3), draw)
    with mock.patch.object(search, "_STEPS", {"checkpoint": 3, "layer": 3}):
        return trained.confirmed(lambda: bs.best_merge(sample, None, trained.other, budget=1e6))


def rates(trained: Trained, examples: int, draw: int) -> Iterator[Judge]:
    """The best trial's lead over each other of the last round. Each sample picks its own best."""
    sample, train, models = trained.case.sample(trained.model, 2048, draw), Trials._trained, {}
    outcome, adam = Trials._outcome, torch.optim.Adam(trained.model.parameters())

    def noting(trials: Trials, candidate: Candidate) -> Outcome:
        found = train(trials, trials.point(Candidate("start")), candidate.run)
        models[candidate.name] = found[1]
        with mock.patch.object(Trials, "_trained", return_value=found):
            return outcome(trials, candidate)

    with (
        mock.patch.object(Trials, "_outcome", noting),
        mock.patch.object(Search, "advice", autospec=True, side_effect=Search.advice) as advice,
    ):
        bs.find_learning_rate(sample, adam, steps=400, batch_size=BATCH)
    last: Round = advice.call_args.args[0].rounds[-1]
    ends = {notch: models[f"{rate_at(notch)!r} {last.length}"] for notch in last.ranked}
    truths = {notch: trained.true_loss(model.parameters) for notch, model in ends.items()}

    def judge(part: Landscape) -> list[tuple[Estimate, float]]:
        batches = [(x, y, torch.arange(len(y))) for x, y in part.data.cut(BATCH)]
        shares = np.full(len(batches), 1 / len(batches))
        outcomes = {notch: Outcome(0, losses_of(model, batches)) for notch, model in ends.items()}
        again = replace(last, start=Measurement.of(0 * shares, shares), ends=outcomes)
        best, *others = again.ranked
        return [(again.lead_over(again.measured(n)), truths[n] - truths[best]) for n in others]

    yield judge


GAINS = {each.__name__: each for each in (steps, merges, rates)}


def coverage(gain: str, trained: Trained, samples: list[Landscape], seed: int) -> float:
    """Each change has its share of the samples."""
    searches = range(seed * MOST_SEARCHES, (seed + 1) * MOST_SEARCHES)
    found = chain.from_iterable(GAINS[gain](trained, samples[0].examples, n) for n in searches)
    held = [
        each.low <= truth <= each.high
        for number, judge in enumerate(islice(found, CHANGES))
        for sample in samples[number::CHANGES]
        for each, truth in judge(sample)
    ]
    return float(np.mean(held))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--draws", type=int, default=200)
    parser.add_argument("--seed", type=int, default=2, help="the method was set on others")
    parser.add_argument("--models", nargs="+", choices=CASES, default=list(CASES))
    parser.add_argument("--gains", nargs="+", choices=GAINS, default=list(GAINS))
    options = parser.parse_args()
    warnings.simplefilter("ignore", bs.BasinscopeWarning)
    seed, head = options.seed, ["Model", "Its loss", "Examples", *options.gains]
    print(f"| {' | '.join(head)} |\n{'|---' * len(head)}|")
    for name in options.models:
        case = CASES[name]
        trained = Trained(case, case.trained(seed, seed), case.trained(seed, seed + 1))
        for size in SIZES:
            cells = [name, f"{trained.true_loss({}):.2g}", f"{size:,}"]
            samples = trained.fresh(size, options.draws, seed)
            cells += [f"{100 * coverage(g, trained, samples, seed):.0f}" for g in options.gains]
            print(f"| {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
