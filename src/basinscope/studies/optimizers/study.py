"""The study: its experiments in the order of the claims, then the readers' questions."""

from basinscope.studies.definition import Study
from basinscope.studies.optimizers import (
    advice,
    bad_starts,
    batchnorm,
    end_points,
    generalisation,
    minima,
    other_tasks,
    probes,
    runge_kutta,
    switching,
)
from basinscope.studies.optimizers.scales import CPU, PAPER, SMOKE

STUDY = Study(
    "optimizers",
    "Which minima do optimizers reach?",
    {"smoke": SMOKE, "cpu": CPU, "paper": PAPER},
    [
        *map(minima.experiment, ("nin", "vgg", "lstm")),
        switching.EXPERIMENT,
        batchnorm.EXPERIMENT,
        bad_starts.EXPERIMENT,
        runge_kutta.EXPERIMENT,
        probes.EXPERIMENT,
        generalisation.EXPERIMENT,
        other_tasks.EXPERIMENT,
        advice.EXPERIMENT,
        end_points.EXPERIMENT,
    ],
)
