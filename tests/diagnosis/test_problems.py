"""Planted problems are named with their module, and their healthy look-alikes are not."""

import json
from collections import OrderedDict

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import basinscope as bs
from basinscope.diagnosis import planning
from basinscope.diagnosis.problems.search import ProblemSearch
from basinscope.diagnosis.problems.signals import signals
from basinscope.diagnosis.trees import StageResults
from basinscope.findings.finding import Finding
from basinscope.findings.opening import Opening
from basinscope.findings.problem_rules import is_at_chance
from basinscope.findings.problems import problem_finding
from basinscope.objective.landscape import landscape_of
from basinscope.weights.points import NamedWeights
from tests.cases import CASES

X = torch.randn(96, 6, generator=torch.Generator().manual_seed(0))
Y = X[:, :3].argmax(1)


@pytest.fixture(autouse=True)
def seeded_and_small(monkeypatch):
    monkeypatch.setattr(planning, "grid_for", lambda _: {"points": 3})
    with torch.random.fork_rng():
        torch.manual_seed(0)
        yield


class Apply(nn.Module):
    """No hook on a module shows what this function is."""

    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x)


def net(first=torch.relu, second=torch.relu, end=None, **changes):
    """`changes` act in place on tensors, as in `b_bias=lambda bias: ...`."""
    layers = OrderedDict(a=nn.Linear(6, 16), f=Apply(first), b=nn.Linear(16, 16), g=Apply(second))
    model = nn.Sequential(layers | {"c": nn.Linear(16, 3), "end": end or nn.Identity()})
    for name, change in changes.items():
        change(model.state_dict()[name.replace("_", ".")])
    return model


def plain(depth, *between):
    blocks = (make() for _ in range(depth) for make in (lambda: nn.Linear(16, 16), *between))
    return nn.Sequential(nn.Linear(6, 16), *blocks, nn.Linear(16, 3))


def trained(model, data=(X, Y), steps=80):
    adam = torch.optim.Adam(model.parameters(), 0.03)
    for _ in range(steps):
        adam.zero_grad()
        F.cross_entropy(model(data[0]), data[1]).backward()
        adam.step()
    return model


def on(model, inputs=X, targets=Y, **options):
    return bs.Objective(model, F.cross_entropy, (inputs, targets), **options)


def problems_of(objective):
    landscape, left_out = landscape_of(objective), []
    point = NamedWeights(landscape.point(), "model")
    search = ProblemSearch(landscape, point, StageResults(landscape.job), left_out)
    search.run(64, 64)
    assert left_out == []
    return search.problems()


def with_norms(shift):
    model = trained(plain(2, lambda: nn.BatchNorm1d(16), nn.ReLU))
    model[5].running_mean += shift
    return on(model)


def memorised():
    labels = torch.randint(3, (96,))
    model = trained(net(), (X[:32], labels[:32]))
    return on(model, X[:32], labels[:32], held_out=(X[32:], labels[32:]))


def with_a_nan(row):
    inputs = X.clone()
    inputs[row, 2] = torch.nan
    return inputs


def zero(tensor):
    tensor.zero_()


# The kind, and the modules or the first of them.
BROKEN = {
    "a NaN weight": (lambda: on(net(b_weight=lambda w: w[0].fill_(torch.nan))), "not finite", "b"),
    "an infinite bias": (lambda: on(net(c_bias=lambda b: b.fill_(torch.inf))), "not finite", "c"),
    "a logarithm": (lambda: on(net(second=torch.log)), "not finite", "g"),
    "a root of zero": (lambda: on(net(lambda x: (x * (x > 0)).sqrt())), "not finite", "f"),
    "detach": (lambda: on(net(second=torch.detach)), "no gradient", ["a", "b"]),
    "NumPy": (lambda: on(net(lambda x: torch.tensor(x.detach().numpy()))), "no gradient", ["a"]),
    "rounding": (lambda: on(net(torch.round)), "no gradient", ["a"]),
    "all zero": (
        lambda: on(net(torch.tanh, torch.tanh, b_weight=zero, b_bias=zero, c_weight=zero)),
        "vanishing signal",
        "b",
    ),
    "dead": (lambda: on(net(b_bias=lambda b: b[1:].fill_(-9))), "dead units", ["b"]),
    "dead in place": (lambda: on(net(F.relu_, a_bias=lambda b: b.fill_(-9))), "dead units", ["a"]),
    "dead GELU": (lambda: on(net(F.gelu, a_bias=lambda b: b[1:].fill_(-9))), "dead units", ["a"]),
    "saturated": (
        lambda: on(net(second=torch.tanh, b_weight=lambda w: w.mul_(200))),
        "saturated units",
        ["b"],
    ),
    "large inputs": (lambda: on(net(), 255 * X), "unscaled inputs", ["a"]),
    "small inputs": (lambda: on(net(), X / 255), "unscaled inputs", ["a"]),
    "a large layer": (lambda: on(net(b_weight=lambda w: w.mul_(1e4))), "exploding signal", ["b"]),
    "a small layer": (lambda: on(net(b_weight=lambda w: w.mul_(1e-5))), "vanishing signal", ["b"]),
    "deep with norms": (
        lambda: on(plain(60, lambda: nn.BatchNorm1d(16), nn.ReLU)),
        "exploding signal",
        None,
    ),
    "deep and plain": (lambda: on(plain(20, nn.ReLU)), "vanishing signal", None),
    "softmax": (lambda: on(net(end=nn.Softmax(1))), "softmax twice", ["end"]),
    "stale": (lambda: with_norms(9), "stale statistics", ["5"]),
    "memorised": (memorised, "overfitting", []),
}


@pytest.mark.parametrize("name", BROKEN)
def test_a_planted_problem_comes_first_with_its_module(name):
    build, kind, where = BROKEN[name]
    worst, *_ = problems = problems_of(build())
    assert worst.kind == kind
    assert where is None or where == (worst.where[0] if isinstance(where, str) else worst.where)
    opening = Opening.of([problem_finding("checkpoint-1000.pt", each) for each in problems])
    assert worst.fix in opening.sentences
    assert len(opening.lines) <= 5


@pytest.mark.parametrize("row", [0, 1, 2, 3, 95])
def test_one_nan_in_the_data_is_found_in_or_out_of_the_subset(row):
    (problem,) = problems_of(on(net(), with_a_nan(row)))
    assert (problem.kind, problem.where) == ("not finite", ["a"])
    assert "data" in problem.evidence


class Adapted(nn.Module):
    """A frozen layer with a LoRA adapter, a head at zero, and a head that the loss ignores."""

    def __init__(self):
        super().__init__()
        self.base = nn.Linear(6, 16).requires_grad_(False)
        self.down, self.up = nn.Linear(6, 2, bias=False), nn.Linear(2, 16, bias=False)
        self.head, self.other_head = nn.Linear(16, 3), nn.Linear(16, 2)
        for layer in (self.up, self.head):
            nn.init.zeros_(layer.weight)

    def forward(self, x):
        hidden = (self.base(x) + self.up(self.down(x))).relu()
        self.other_head(hidden).relu()
        return self.head(hidden)


class Forces(nn.Sequential):
    @torch.enable_grad()
    def forward(self, x):
        energy = super().forward(x := x.detach().requires_grad_())
        return torch.autograd.grad(energy.sum(), x, create_graph=self.training)[0][:, :3]


HEALTHY = {
    **{name: lambda name=name: CASES[name]().objective() for name in CASES},
    "trained": lambda: on(trained(net())),
    "fresh statistics": lambda: with_norms(0),
    "adapted": lambda: on(Adapted()),
    "scaled within": lambda: on(nn.Sequential(Apply(lambda x: x / 255), net()), 255 * X),
    "normalised": lambda: on(nn.Sequential(nn.Linear(6, 6), nn.LayerNorm(6), net()), 255 * X),
    "log_softmax": lambda: on(net(end=nn.LogSoftmax(1))),
    "a graph only in training": lambda: on(Forces(nn.Linear(6, 8), nn.Tanh(), nn.Linear(8, 1))),
}


@pytest.mark.parametrize("name", HEALTHY)
def test_a_healthy_network_has_no_problem(name):
    assert problems_of(HEALTHY[name]()) == []


def test_the_table_by_depth_agrees_with_autograd():
    model = net(F.relu_, torch.tanh, b_weight=lambda w: w.mul_(10), a_bias=lambda b: b[:4].sub_(9))
    first = model.a(X)
    second = model.b(first.relu())
    outputs = first, second, model.c(second.tanh())
    gradients = torch.autograd.grad(F.cross_entropy(outputs[-1], Y), outputs)
    landscape = landscape_of(on(model))
    table = signals(landscape, NamedWeights(landscape.point(), "model"))
    assert list(table.layer) == ["a", "b", "c"]
    expected = {
        "output_size": [each.square().mean().sqrt() for each in outputs],
        "output_spread": [each.var(0, correction=0).mean().sqrt() for each in outputs],
        "gradient": [each.norm() for each in gradients],
    }
    for name, values in expected.items():
        assert table[name].values == pytest.approx(torch.stack(values).tolist(), rel=1e-5)
    assert table.dead[0] == 4 / 16
    assert float(table.saturated[1]) == pytest.approx(
        float((second.tanh().abs() > 0.99).sum() / 1536)
    )


@pytest.mark.parametrize("name", ["a NaN weight", "a root of zero", "detach", "dead in place"])
def test_a_broken_network_gets_a_report_without_good_news(name, tmp_path):
    build, kind, _ = BROKEN[name]
    tree = bs.inspect(build(), budget=1e5, out=tmp_path / "tree.nc")
    worst = json.loads(tree.attrs["problems"])[0]
    assert (list(worst), worst["kind"]) == (["kind", "where", "evidence", "fix", "tried"], kind)
    findings = [Finding(**each) for each in json.loads(tree.attrs["summary"])["findings"]]
    assert findings[0].action == worst["fix"]
    assert not any(each.tone == "good" or "training" in each.action for each in findings[1:])
    assert ("eigenvalues" in tree.children) == (kind != "not finite")
    bs.report(tmp_path / "tree.nc", tmp_path / "report.html")
    assert 'id="answer" class="card warning"' in (tmp_path / "report.html").read_text("utf-8")


def test_a_checkpoint_of_nan_is_a_problem_even_if_the_loss_refuses_it():
    model = net(end=nn.Sigmoid())
    objective = bs.Objective(model, nn.BCELoss(), (X, F.one_hot(Y).float()))
    diverged = {name: value * torch.nan for name, value in model.state_dict().items()}
    (problem,) = json.loads(bs.inspect(objective, diverged).attrs["problems"])
    assert problem["where"] == ["a", "b", "c"]
    assert objective.evaluate().loss < 1


def test_data_sorted_by_class_does_not_look_like_chance():
    model = trained(plain(1, lambda: nn.BatchNorm1d(16), nn.ReLU))
    landscape = landscape_of(on(model, X[Y.argsort()], Y.sort().values, batch_size=4))
    assert not is_at_chance(signals(landscape, NamedWeights(landscape.point(), "model")))


def test_a_few_examples_do_not_make_sparse_units_dead():
    model = net(a_bias=lambda bias: bias.fill_(-0.9))
    assert (model.a(X[:2]) > 0).any(0).float().mean() < 0.2
    for examples in (2, 64):
        assert problems_of(on(model, X[:examples], Y[:examples])) == []
