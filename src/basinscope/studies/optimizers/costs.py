"""Rough times on one core, fitted to an AMD EPYC (Zen 3), for the plan that precedes a study."""

from itertools import pairwise

from basinscope.studies.optimizers.tasks import Task, perceptron_sizes, units

# Milliseconds for the gradient of one 16×16 image: a·width + b·width².
_CONVOLUTIONAL = {"nin": (1.9, 2.4), "vgg": (2.0, 10.0), "resnet": (0.11, 0.0)}
_SECONDS_A_MULTIPLICATION = 1.7e-10
_STEP_OVERHEAD = 1e-3


def gradient_seconds(task: Task, examples: int) -> float:
    """A forward and a backward pass over so many examples."""
    net, data = task.net, task.data
    if net.name in _CONVOLUTIONAL:
        linear, square = _CONVOLUTIONAL[net.name]
        layers = net.depth - 2 if net.name == "resnet" else 1
        each = (linear * net.width + square * net.width**2) * layers * (data.size / 16) ** 2 / 1e3
        return examples * each
    if net.name == "mlp":
        weights = sum(a * b for a, b in pairwise(perceptron_sizes(net, data)))
    else:
        size, square = (200 * net.width, 8) if net.name == "lstm" else (units(net), 24)
        weights = round(data.size * size * (square * size * net.depth + data.vocabulary))
    return examples * weights * _SECONDS_A_MULTIPLICATION


def forward_seconds(task: Task, examples: int) -> float:
    return gradient_seconds(task, examples) / 3


def epoch_seconds(task: Task) -> float:
    return gradient_seconds(task, task.data.train) + task.steps * _STEP_OVERHEAD


def scoring_seconds(task: Task) -> float:
    return forward_seconds(task, task.data.train + task.data.validation + task.data.test)
