"""The gradient noise scale against a plain loop over the examples, and on a known population."""

import math

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import basinscope as bs
from benchmarks import noise_scale
from tests.cases import CASES
from tests.oracles import plain_model


def plain_scale(model, terms, scale=1.0, penalty=None):
    """`terms` are the losses of equally weighted, independent units. It is in those units."""

    def flat(value):
        parameters = [p for p in model.parameters() if p.requires_grad]
        parts = torch.autograd.grad(value, parameters, materialize_grads=True)
        return scale * torch.cat([part.flatten() for part in parts])

    gradients = torch.stack([flat(term) for term in terms])
    mean = gradients.mean(0) + (flat(penalty(model)) if penalty else 0)
    variance = gradients.var(0).sum()
    return float(variance), float(mean @ mean - variance / len(gradients))


def assert_agrees(found, variance, signal):
    assert signal > 0
    assert float(found.gradient_variance) == pytest.approx(variance, rel=1e-4)
    assert float(found.noise_scale) == pytest.approx(variance / signal, rel=1e-3)


def decay(model):
    return 0.01 * sum(parameter.square().sum() for parameter in model.parameters())


def each_example(case, model):
    inputs = case.inputs.double() if case.inputs.is_floating_point() else case.inputs
    return (case.loss(model(x[None]), y[None]) for x, y in zip(inputs, case.targets, strict=True))


@pytest.mark.parametrize("name", ["mlp", "batchnorm_cnn", "tied", "frozen_and_unused"])
def test_it_is_that_of_a_loop_over_the_examples(name):
    case = CASES[name]()
    model = plain_model(case, state := case.moved(1, 1.0))
    expected = plain_scale(model, each_example(case, model), penalty=decay)
    assert_agrees(bs.noise_scale(case.objective(penalty=decay), state), *expected)


def test_adam_weights_it_by_its_second_moments():
    case = CASES["mlp"]()
    case.model.load_state_dict(case.moved(1, 1.0))
    case.targets *= 0  # Random labels may leave no signal to measure.
    adam = torch.optim.Adam(case.model.parameters(), eps=1e-3)
    case.loss(case.model(case.inputs), case.targets).backward()
    adam.step()
    roots = torch.cat([(p.grad.abs() + 1e-3).rsqrt().flatten() for p in case.model.parameters()])
    model = plain_model(case)
    expected = plain_scale(model, each_example(case, model), roots)
    assert_agrees(bs.noise_scale(case.objective(), optimizer=adam), *expected)


def test_under_batch_statistics_the_batches_are_the_units():
    case = CASES["batchnorm_cnn"]()
    case.inputs, case.targets, case.batch_size = case.inputs[:16], case.targets[:16] * 0, 4
    model = plain_model(case).train()
    terms = (case.loss(model(x.double()), y) for x, y in case.loader())
    variance, signal = plain_scale(model, terms)
    assert_agrees(bs.noise_scale(case.objective(batchnorm="batch")), 4 * variance, signal)


def test_neither_sorting_nor_a_summed_loss_changes_it():
    objective, truth = noise_scale.regression(2000, offset=1.0, seed=0, by_target=True)
    found = bs.noise_scale(objective)
    assert float(found.noise_scale) == pytest.approx(truth, rel=0.3)
    summed = noise_scale.regression(2000, offset=1.0, seed=0, by_target=True, reduction="sum")[0]
    assert float(bs.noise_scale(summed).noise_scale) == pytest.approx(found.noise_scale)


def test_the_interval_holds_the_populations_value():
    draws = [noise_scale.regression(256, offset=1.0, seed=seed) for seed in range(20)]
    found = [(bs.noise_scale(objective, groups=16), truth) for objective, truth in draws]
    assert sum(bool(f.noise_scale_low < truth < f.noise_scale_high) for f, truth in found) >= 17
    assert sum(bool(f.noise_scale_high < 4 * f.noise_scale_low) for f, _ in found) >= 14


def test_at_a_minimum_it_is_infinite_and_says_so():
    model, targets = nn.Linear(1, 1), torch.tensor([[1.0], [-1.0]] * 8)
    objective = bs.Objective(model, F.mse_loss, (torch.zeros(16, 1), targets + model.bias.detach()))
    found = bs.noise_scale(objective)
    assert found.noise_scale == found.noise_scale_high == math.inf
    assert "cannot be told from zero" in bs.plot(found).get_supxlabel()


def test_what_cannot_be_measured_is_named():
    case = CASES["batchnorm_cnn"]()
    with pytest.raises(bs.BasinscopeError, match="at least 4 groups"):
        bs.noise_scale(case.objective(batchnorm="batch", batch_size=64))
    with pytest.raises(bs.BasinscopeError, match="How Adagrad scales"):
        bs.noise_scale(case.objective(), optimizer=torch.optim.Adagrad(case.model.parameters()))
    broken = {
        name: value * math.nan if value.ndim > 1 else value for name, value in case.moved(0).items()
    }
    with pytest.raises(bs.BasinscopeError, match="holds NaN"):
        bs.noise_scale(case.objective(), broken)
