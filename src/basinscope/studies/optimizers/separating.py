"""Contradicted claims, tried again with our choices undone: is it the paper, or our set-up?"""

from dataclasses import replace

from basinscope.reporting import style
from basinscope.studies import drawing
from basinscope.studies.claims import Claim
from basinscope.studies.definition import Outcome, Plot
from basinscope.studies.grids import Grid, Results, experiment, tables
from basinscope.studies.optimizers import batchnorm, runge_kutta
from basinscope.studies.optimizers.comparing import Comparison
from basinscope.studies.optimizers.minima import accuracy_claim
from basinscope.studies.optimizers.settings import Family, Rates, Settings

_PAPERS_DROPOUT = 0.5
_PAPERS_HIGHEST_RATES: Rates = {"sgd": (0.2,), "adam": (0.002,)}
# Of the paper's four, the best from the usual start. At its two highest the wide net dies at once.
_PAPERS_RATE_WITHOUT_BATCHNORM: Rates = {"adam": (0.0001,)}


def _as_in_the_paper(family: Family) -> Family:
    task = replace(family.task, net=replace(family.task.net, dropout=_PAPERS_DROPOUT))
    return replace(family, task=task, optimizers=("sgd", "adam"), rates=_PAPERS_HIGHEST_RATES)


def _with_dropout(settings: Settings) -> dict[str, Grid]:
    return {"ends": Comparison(_as_in_the_paper(settings.nin), settings).each()}


def conclude_dropout(settings: Settings, found: Results) -> Outcome:
    ends = found["ends"]
    checks = accuracy_claim("With dropout", ends, settings.rules).checks
    statement = "With the paper's dropout and rates, SGD fits less than Adam, and tests alike."

    figure, (training, errors) = style.new_figure(1, 2)
    drawing.curves(training, ends.loss, "optimizer")
    training.set(xlabel="epoch", ylabel="training loss, with dropout on")
    style.legend(training)
    drawing.dots(errors, drawing.rows_of(ends.train_error, "optimizer"), "final training error")
    reading = "Bands span the seeds, and each dot is one. The error is measured with dropout off."
    plot = Plot("dropout", "NIN with the paper's dropout and rates", figure, reading)
    numbers = tables(ends, "train_loss", "train_error", "test_error")
    return Outcome([Claim("3s", statement, checks)], [plot], found, numbers)


DROPOUT = experiment("dropout", _with_dropout, conclude_dropout)


def _at_full_width(settings: Settings) -> dict[str, Grid]:
    nin = _as_in_the_paper(settings.nin)
    task = replace(nin.task, net=replace(nin.task.net, width=settings.full_width))
    wide = replace(nin, task=task, rates=_PAPERS_RATE_WITHOUT_BATCHNORM, stored=())
    mildest = max(settings.bad_starts)
    papers = replace(
        settings,
        nin=wide,
        bad_starts=(mildest,),
        batchnorm_epochs=None,
        rates_without_batchnorm=1.0,
    )
    return batchnorm.from_each_start(papers, ("without",))


def conclude_full_width(settings: Settings, found: Results) -> Outcome:
    ends = found["ends"]
    # A plateau says nothing about the start if the net trains from none.
    trains = 1 - ends.train_error.sel(start="usual") > settings.rules.plateau_accuracy
    check = batchnorm.plateau_check(ends, settings).unless(
        not trains.all(), "the usual start did not train either"
    )
    statement = "At the paper's width and rate, a bad start without batch norm is a plateau."
    numbers = tables(ends, "train_loss", "train_error", "test_error")
    plots = [batchnorm.bad_starts_plot(ends)]
    return Outcome([Claim("7s", statement, [check])], plots, found, numbers)


FULL_WIDTH = experiment("full-width", _at_full_width, conclude_full_width)


def _heun_with_dropout(settings: Settings) -> dict[str, Grid]:
    papers = replace(settings, nin=_as_in_the_paper(settings.nin), tableaus=("heun",))
    return runge_kutta.at_equal_gradients(papers, ("sgd",))


def conclude_heun(settings: Settings, found: Results) -> Outcome:
    outcome = runge_kutta.conclude(settings, found)
    statement = "With the paper's dropout and rate, Heun's method improves on SGD."
    return replace(outcome, claims=[Claim("8s", statement, outcome.claims[0].checks)])


HEUN = experiment("heun-with-dropout", _heun_with_dropout, conclude_heun)
