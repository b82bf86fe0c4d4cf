"""The experiments, in the order of the claims and questions that they answer."""

from basinscope.studies.definition import Study
from basinscope.studies.shortcuts import (
    activations,
    conditioning,
    dynamics,
    escape,
    generalisation,
    lengths,
    norms,
    pooling,
    tanh,
    trainability,
)
from basinscope.studies.shortcuts.settings import SCALES

_CLAIMS = (conditioning, dynamics, trainability, lengths, norms)
_QUESTIONS = (activations, tanh, pooling, generalisation, escape)

STUDY = Study(
    "shortcuts",
    "Why shortcuts over two layers are special",
    SCALES,
    [module.EXPERIMENT for module in (*_CLAIMS, *_QUESTIONS)],
)
