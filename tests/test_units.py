"""Nothing that is decided depends on the units of the loss.

Each call runs on the loss times 2⁻²⁰ and times 2²⁰, which scale without rounding. Every word and
flag of the two results must agree, and every number must follow one power of the unit.
"""

import copy
import inspect
import json
import math
from functools import cache, partial

import numpy as np
import pytest
import torch
import torch.nn.functional as F
import xarray as xr
from torch import nn

import basinscope as bs
from basinscope.findings.overview import findings_of
from basinscope.training.loop import initialise

pytestmark = pytest.mark.usefixtures("small_pictures")

SMALL, LARGE = 2.0**-20, 2.0**20
AMPLE = 1e5  # Seconds, so that no plan depends on the clock.
X = torch.randn(96, 3, generator=torch.Generator().manual_seed(0), dtype=torch.float64)
Y = X[:, :1] * X[:, 1:2] + X[:, 2:].sin()


def network(seed=0):
    return initialise(lambda: nn.Sequential(nn.Linear(3, 6), nn.Tanh(), nn.Linear(6, 1)), seed)


@cache
def trained(seed, steps=150):
    model = network(seed).double()
    adam = torch.optim.Adam(model.parameters(), 0.05)
    for _ in range(steps):
        adam.zero_grad()
        F.mse_loss(model(X), Y).backward()
        adam.step()
    return model


def objective(unit, model=None, data=(X, Y), **options):
    def loss(output, target):
        return unit * F.mse_loss(output, target)

    return bs.Objective(model or trained(0), loss, data, batch_size=len(data[0]), **options)


def own_loss(unit):
    """The model's loss is all that can be seen. It is negative, and has a penalty."""
    return bs.Objective(
        trained(0),
        None,
        (X, Y),
        forward=lambda model, batch: unit * ((model(batch[0]) - batch[1]).square() - 0.1),
        penalty=lambda model: unit * 1e-3 * model[0].weight.square().sum(),
    )


def between(call, *seeds, **options):
    return lambda unit: call(objective(unit), *map(trained, seeds), **options)


def with_faults(unit):
    """Stale statistics, and held-out targets that are unlike the others."""
    model = nn.Sequential(nn.BatchNorm1d(3).double(), copy.deepcopy(trained(0)))
    stale = copy.deepcopy(model)
    stale[0].running_mean += 2
    faulty = objective(unit, model, held_out=(X[:48], 3 - Y[:48]))
    return bs.inspect(faulty, stale, budget=AMPLE)


def two_tasks(unit):
    """Only one of the losses changes its units, so no mean of the two follows a power of them."""
    tasks = {"product": objective(unit), "sum": objective(1, data=(X, X.sum(1, keepdim=True)))}
    tuned = copy.deepcopy(trained(0))
    tuned[0].weight.data += 0.3
    found = bs.best_merge(tasks, trained(0), tuned, base=trained(0, 20), budget=AMPLE).result
    return found[["chosen", "verdict", "coefficient", "finalist_name"]].drop_attrs()


def searched(build):
    def search(unit):
        unit = 10.0 ** round(math.log10(unit))  # The rates that are tried are round decimals.
        model = network()  # In float32, where a small step is lost to rounding.
        f = objective(unit, model, (X.float(), Y.float()))
        found = bs.find_learning_rate(f, build(model.parameters(), unit), steps=400, batch_size=16)
        found = found[["rate", "critical_rate", "outcome", "trial_rate"]].drop_attrs()
        return found.map(lambda v: v * unit if build is sgd and v.dtype == float else v)

    return search


def sgd(parameters, unit, rate=0.01):
    return torch.optim.SGD(parameters, rate / unit)


def adam(parameters, unit):
    return torch.optim.Adam(parameters, eps=1e-8 * unit)


def monitored(unit):
    model = network().double()
    optimizer = sgd(model.parameters(), unit, rate=0.7)
    monitor = bs.Monitor(objective(unit, model), optimizer, every=10)
    for _ in range(20):
        optimizer.zero_grad()
        (loss := unit * F.mse_loss(model(X), Y)).backward()
        optimizer.step()
        monitor.step(loss)
    assert json.loads(monitor.result.attrs["alarms"])
    return monitor.result


CALLS = {
    "Objective": lambda unit: objective(unit).evaluate(),
    "inspect early": lambda unit: bs.inspect(objective(unit), trained(0, 5), budget=AMPLE),
    "inspect a model's own loss": lambda unit: bs.inspect(own_loss(unit), budget=AMPLE),
    "inspect with faults": with_faults,
    "compare": between(bs.compare, 0, 1, budget=AMPLE, curve=False),
    "compare three": lambda unit: bs.compare(
        objective(unit),
        None,
        trained(0, 140),
        trained(0, 5),
        budget=AMPLE,
        align=False,
        curve=False,
    ),
    "line": between(bs.line, 0, 1, points=41, tolerance=0.02),
    "repaired_line": between(bs.repaired_line, 0, 1, points=3),
    "profile": between(bs.profile, 0, 1, points=5),
    "surface": between(bs.surface, points=15, tolerance=0.05),
    "plane": between(bs.plane, 0, 1, 2, points=3),
    "bilinear": between(bs.bilinear, 0, 1, 2, 0, points=3),
    "barycentric": between(bs.barycentric, 0, 1, 2, points=3),
    "trajectory": lambda unit: bs.trajectory(objective(unit), [*map(trained, range(3))], points=3),
    "connect": between(bs.connect, 0, 1, steps=20, points=5),
    "train_curve": lambda unit: between(bs.train_curve, 0, 1, steps=5)(unit).measure(points=3),
    "functional_distance": between(bs.functional_distance, 0, 1),
    "align": between(bs.align, 0, 1, method="loss", steps=20),
    "merge": between(bs.merge, 0, 1),
    "best_merge": between(bs.best_merge, 0, 1, budget=AMPLE),
    "best_merge of two tasks": two_tasks,
    "hessian": lambda unit: xr.Dataset({"H": (("a", "b"), bs.hessian(objective(unit)).dense())}),
    "eigenvalues": between(bs.eigenvalues, k=2, which="both"),
    "spectrum": between(bs.spectrum),
    "trace": between(bs.trace, products=12),
    "density": between(bs.density, probes=2, steps=10),
    "noise_scale": lambda unit: bs.noise_scale(objective(unit), trained(0, 5)),
    "find_learning_rate for SGD": searched(sgd),
    "find_learning_rate for Adam": searched(adam),
    "Monitor": monitored,
}


def datasets(result):
    result = getattr(result, "result", result)
    if isinstance(result, xr.DataTree):
        return {node.path: node.to_dataset() for node in result.subtree}
    return {"/": result}


def decisions(result):
    """What a result says in words, apart from the numbers in them."""
    result = getattr(result, "result", result)
    records = [json.loads(result.attrs.get(name, "[]")) for name in ("problems", "alarms")]
    return (
        [result.attrs.get(name) for name in ("verdict", "sharper")],
        [(each["kind"], each["where"], each.get("step")) for part in records for each in part],
        [(each.topic, each.tone, each.action) for each in findings_of([result])],
    )


def follows_the_unit(small, large):
    if small.dtype.kind != "f" or small.shape != large.shape:
        return np.array_equal(small, large)
    slack = 1e-6 * np.abs(small[np.isfinite(small)]).max(initial=0)
    scaled = np.multiply.outer((SMALL / LARGE) ** np.array([0, 1, -1, 2]), large)
    return np.isclose(scaled, small, 1e-3, slack, equal_nan=True).any(0).all()


@pytest.mark.filterwarnings("ignore::basinscope.BasinscopeWarning")
@pytest.mark.parametrize("call", CALLS)
def test_a_result_follows_the_units_of_the_loss(call):
    small, large = CALLS[call](SMALL), CALLS[call](LARGE)
    assert decisions(small) == decisions(large)
    small, large = datasets(small), datasets(large)
    assert small.keys() == large.keys()
    assert not [
        f"{path} {name}"
        for path, leaf in small.items()
        for name, values in leaf.variables.items()
        # A recipe has its coefficients as text, to the last digit.
        if name not in ("recipe", "mergekit")
        and not follows_the_unit(values.values, large[path][name].values)
    ]


def test_every_call_that_takes_an_objective_is_listed():
    public = {name: each for name in bs.__all__ if inspect.isroutine(each := getattr(bs, name))}
    takers = {name for name, each in public.items() if "objective" in each.__annotations__}
    assert takers and takers <= {call.split()[0] for call in CALLS}


@pytest.mark.parametrize("unit", [SMALL, LARGE])
def test_the_guard_sees_a_hidden_gradient_and_a_hidden_state(unit):
    def half_detached(model, batch):
        return unit * F.mse_loss(model[2](model[:2](batch[0]).detach()), batch[1])

    with pytest.raises(bs.BasinscopeError, match="does not move the loss as their gradient says"):
        bs.hessian(bs.Objective(trained(0), None, (X, Y), forward=half_detached))

    class Drift:
        calls = 0

    def drifting(model, batch):
        Drift.calls += 1
        return unit * (F.mse_loss(model(batch[0]), batch[1]) + 0.01 * Drift.calls)

    with pytest.raises(bs.BasinscopeError, match="no fixed function of its weights"):
        bs.Objective(trained(0), None, (X, Y), forward=drifting)


def test_a_small_loss_keeps_its_barrier():
    path = bs.line(objective(SMALL), None, trained(1), points=5)
    assert path.barrier > 3 * path.anchor_loss.max()
    assert findings_of([path])[0].headline.startswith("A barrier separates")


def test_a_stored_result_is_not_taken_for_that_of_another_small_loss(tmp_path):
    bs.line(objective(SMALL), None, trained(1), points=3, out=tmp_path / "line.nc")
    with pytest.raises(bs.BasinscopeError, match="the model or the loss differs"):
        bs.line(objective(2 * SMALL), None, trained(1), points=3, out=tmp_path / "line.nc")


def test_a_profile_that_was_stored_with_a_rise_of_a_tenth_is_taken_up(tmp_path):
    call = partial(bs.profile, objective(1), None, trained(1), points=3, out=tmp_path / "basin.nc")
    assert call(rise=0.1).width == call().width
