import json
from functools import partial

import numpy as np
import pytest
import torch
from torch import nn
from torch.optim import SGD, Adam, AdamW, RMSprop

import basinscope as bs
from basinscope.curvature.preconditioners import Preconditioner
from tests.cases import CASES
from tests.curvature.oracles import assert_same_matrix, descending
from tests.oracles import dense_hessian


def train(case, optimizer, steps=4):
    for _ in range(steps):
        optimizer.zero_grad()
        case.loss(case.model.eval()(case.inputs), case.targets).backward()
        optimizer.step()
    return optimizer


def flat(tensors):
    return torch.cat([tensor.detach().flatten() for tensor in tensors])


def assert_preconditioned_by_the_last_step(case, build, source=lambda optimizer: optimizer):
    """Without momentum a step is −rate·D·gradient, so the optimizer itself is the oracle for D."""
    case.model.double()
    case.inputs = case.inputs.double()
    optimizer = train(case, build(case.model))
    parameters = [p for p in case.model.parameters() if p.requires_grad]
    before = flat(parameters)
    train(case, optimizer, 1)
    gradient = flat(torch.ones_like(p) if p.grad is None else p.grad for p in parameters)
    rate = max(group["lr"] for group in optimizer.param_groups)
    root = ((before - flat(parameters)) / gradient / rate).abs().sqrt()
    found = bs.hessian(case.objective(), preconditioner=source(optimizer)).dense()
    assert_same_matrix(found, root[:, None] * dense_hessian(case) * root)


@pytest.mark.parametrize(
    "build",
    [
        partial(Adam, betas=(0.0, 0.99), eps=1e-3),
        partial(AdamW, betas=(0.0, 0.5), amsgrad=True, weight_decay=0),
        RMSprop,
        partial(RMSprop, centered=True, alpha=0.8),
    ],
)
def test_the_preconditioner_is_the_optimizers_own(build):
    case = CASES["frozen_and_unused"]()
    assert_preconditioned_by_the_last_step(case, lambda model: build(model.parameters(), lr=0.05))


def by_rank(model):
    ranks = [[p for p in model.parameters() if p.ndim == rank] for rank in (1, 2)]
    return RMSprop([{"params": ranks[0], "lr": 0.002}, {"params": ranks[1]}], lr=0.01)


BUILDERS = {
    "biases first": by_rank,
    "reversed": lambda model: RMSprop(list(model.parameters())[::-1]),
    "named": lambda model: RMSprop(list(model.named_parameters(prefix="module"))[::-1]),
    "last layer only": lambda model: RMSprop(model[3].parameters()),
}


@pytest.mark.parametrize("form", ["optimizer", "state dict", "file"])
@pytest.mark.parametrize("name", BUILDERS)
def test_groups_in_another_order_than_the_models(name, form, tmp_path):
    case = CASES["mlp"]()

    def source(optimizer):
        saved = {"model": case.model.state_dict(), "optimizer": optimizer.state_dict()}
        torch.save(saved, tmp_path / "run.pt")
        return {"optimizer": optimizer, "state dict": saved["optimizer"]}.get(
            form, tmp_path / "run.pt"
        )

    assert_preconditioned_by_the_last_step(case, BUILDERS[name], source)


def test_a_saved_state_with_frozen_and_unused_parameters():
    assert_preconditioned_by_the_last_step(
        CASES["frozen_and_unused"](), lambda m: RMSprop(m.parameters()), lambda o: o.state_dict()
    )


def test_states_that_cannot_be_used_say_why(tmp_path):
    case = CASES["mlp"]()
    case.model = nn.Sequential(nn.Linear(5, 5), nn.Linear(5, 5))
    objective = case.objective()
    swapped = Adam([{"params": layer.parameters()} for layer in case.model[::-1]])
    other = CASES["mlp"]()
    foreign = train(other, Adam(other.model.parameters()))
    torch.save(case.model.state_dict(), tmp_path / "weights.pt")
    for source, message in [
        (Adam(case.model.parameters()), "no second moments yet"),
        (train(case, swapped).state_dict(), "more than one way"),
        (foreign, "holds no parameter of the objective's model"),
        (foreign.state_dict(), "does not fit"),
        (tmp_path / "weights.pt", "holds no optimizer state"),
        (case.model.state_dict(), "without 'state'"),
        (train(case, torch.optim.Adagrad(case.model.parameters())), "Adagrad is not"),
    ]:
        with pytest.raises(bs.BasinscopeError, match=message):
            bs.hessian(objective, preconditioner=source)


@pytest.mark.parametrize(
    "build",
    [
        SGD,
        partial(SGD, dampening=0.5),
        partial(SGD, momentum=0.9),
        partial(SGD, momentum=0.8, dampening=0.3),
        partial(SGD, momentum=0.9, nesterov=True),
        # A large epsilon holds the preconditioner fixed, as the theory assumes.
        partial(Adam, betas=(0.8, 0.9), eps=1e3),
        partial(RMSprop, eps=1e3),
        partial(RMSprop, eps=1e3, momentum=0.5),
    ],
)
def test_real_optimizers_turn_unstable_at_the_limit(build):
    x = torch.randn(20, 3, generator=torch.Generator().manual_seed(0), dtype=torch.float64)
    case = CASES["regression"]()
    case.model, case.inputs, case.targets = nn.Linear(3, 1, bias=False).double(), x, 0 * x[:, :1]

    def growth(rate):
        nn.init.constant_(case.model.weight, 1e-12)
        optimizer = train(case, build(case.model.parameters(), lr=rate), 200)
        return optimizer, float(case.model.weight.detach().norm()) / 1e-12

    top = bs.eigenvalues(case.objective(), preconditioner=growth(1e-3)[0])
    largest_rate = float(top.stability_threshold / top.eigenvalue[0])
    assert top.stability_limit == pytest.approx(float(top.stability_threshold) / 1e-3)
    assert json.loads(top.options)["learning_rate"] == 1e-3
    # Adam's bias correction is unstable at first, so compare late with later.
    for factor, stable in ((0.97, True), (1.03, False)):
        optimizer, early = growth(factor * largest_rate)
        train(case, optimizer, 50)
        assert (float(case.model.weight.detach().norm()) / 1e-12 < early) == stable


def test_rules_of_unknown_optimizers_and_of_a_zero_rate():
    model = nn.Linear(2, 2)
    assert np.isnan(Preconditioner(torch.optim.Adagrad(model.parameters()), model).rule.limit)
    wrapped = bs.optim.RungeKutta(SGD(model.parameters(), lr=0.1, momentum=0.9))
    assert np.isnan(Preconditioner(wrapped, model).rule.limit)
    assert Preconditioner(SGD(model.parameters(), lr=0.0), model).rule.limit == np.inf


def test_every_measurement_takes_the_preconditioner():
    case = CASES["mlp"]()
    options = {"preconditioner": train(case, Adam(case.model.parameters()))}
    objective = case.objective()
    expected = descending(bs.hessian(objective, **options).dense())
    assert expected[0] > 5 * descending(dense_hessian(case))[0]
    assert bs.spectrum(objective, **options).eigenvalue[0] == pytest.approx(expected[0], rel=1e-4)
    assert bs.trace(objective, **options).trace == pytest.approx(expected.sum(), rel=1e-4)
    density = bs.density(objective, probes=1, steps=20, **options)
    assert density.max_eigenvalue == pytest.approx(expected[0], rel=1e-4)
